#include "data/caption_table.h"

#include "files/text_file.h"
#include "fuzz.h"

void fuzz(std::string_view input) {
  const std::string text = gesso::decode_text(input, "input", {.encoding = input.size() % 3 == 0 ? "cp1252" : ""});
  require(text.find_first_of(std::string_view("\r\0", 2)) == std::string::npos);
  for (const auto parse : {gesso::parse_csv_captions, gesso::parse_jsonl_captions}) {
    for (const auto& row : parse(text, "input", input.size() % 5 == 0 ? "note" : "").rows) require(row.line > 0);
  }
}
