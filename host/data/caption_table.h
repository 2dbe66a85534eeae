#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "files/text_file.h"

namespace gesso {

struct CaptionTable {
  struct Row {
    int64_t line = 0;
    std::string file, caption;
    size_t start = 0, end = 0;  ///< in the text: of a CSV's caption, or of a JSON object
    size_t missing_fields = 0;  ///< if a CSV's row ends before its caption
  };

  std::vector<Row> rows;
  std::vector<std::string> problems;  ///< a line each, which starts with the table's name
  char separator = ',';               ///< of a CSV
};

bool is_json_table(const fs::path& file);

/// These take decoded text. Without `column`, the captions are in the one column that has a usual name for them.
///
/// A CSV may be separated by commas, semicolons, tabs or bars, and have titles above its header.
CaptionTable parse_csv_captions(std::string_view text, const std::string& name, const std::string& column);
/// Each line is an object. A list of texts becomes the lines of one caption.
CaptionTable parse_jsonl_captions(std::string_view text, const std::string& name, const std::string& column);

/// These give a row of the table in `text` a new caption, and leave all else as it is written.
Splice csv_splice(std::string_view text, const CaptionTable::Row& row, char separator, const std::string& caption);
Splice jsonl_splice(std::string_view text, const CaptionTable::Row& row, const std::string& column,
                    const std::string& caption);

}  // namespace gesso
