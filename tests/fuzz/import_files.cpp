// The text parsers of host/import. Each gets the whole input, so that one's refusal does not hide the others.

#include "config/document.h"
#include "files/text_file.h"
#include "fuzz.h"
#include "import/reading.h"
#include "import/shell_words.h"

namespace {

template <class Parse>
void attempt(const Parse& parse) {
  try {
    parse();
  } catch (const gesso::Error& error) {
    require(error.what()[0] != '\0');
  }
}

}  // namespace

/// In the place of toml++, which is not ours, and which in 3.3 stops UBSan at an accented letter outside quotes.
gesso::Json gesso::parse_toml(const std::string& /*text*/, const std::string& name) { fail(name, " is left unread."); }

void fuzz(std::string_view input) {
  using namespace gesso::import;
  const std::string text = gesso::decode_text(input, "input");
  looks_like_settings(text);
  attempt([&] { gesso::to_text(parse_settings(text, input.size() % 2 == 0 ? "input.yaml" : "input")); });
  attempt([&] { require(parse_assignments(text).is_object()); });
  for (const std::vector<std::string>& words : split_commands(text)) {
    require(!words.empty());
    const gesso::Json flags = parse_flags(words);
    for (const gesso::Json& value : flags) {
      if (value.is_string()) portable_path(value);
      attempt([&] { require(parse_assignments(value).is_object()); });
    }
  }
}
