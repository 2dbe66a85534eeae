#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gesso {

struct CaptionTable {
  struct Row {
    int64_t line = 0;
    std::string file, caption;
  };

  std::vector<Row> rows;
  std::vector<std::string> problems;  ///< a line each, which starts with the table's name
};

/// These take decoded text. Without `column`, the captions are in the one column that has a usual name for them.
///
/// A CSV may be separated by commas, semicolons, tabs or bars, and have titles above its header.
CaptionTable parse_csv_captions(std::string_view text, const std::string& name, const std::string& column);
/// Each line is an object. A list of texts becomes the lines of one caption.
CaptionTable parse_jsonl_captions(std::string_view text, const std::string& name, const std::string& column);

}  // namespace gesso
