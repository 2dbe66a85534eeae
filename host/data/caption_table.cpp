#include "data/caption_table.h"

#include <boost/algorithm/string/replace.hpp>
#include <gesso/error.h>

#include <optional>

#include "util/json.h"
#include "util/text.h"

namespace gesso {
namespace {

using Fields = std::vector<std::string>;

constexpr size_t most_columns = 10'000;
constexpr size_t most_problems = 100;
constexpr size_t longest_line = 1 << 20;
constexpr int64_t most_title_lines = 20;

/// "File Name" and "file_name" are one name.
std::string plain_name(const std::string& name) { return join(split(ascii_lowercase(name), " _-\xc2\xa0\n"), ""); }

std::vector<size_t> columns_called(const Fields& header, const std::vector<std::string>& names) {
  std::vector<size_t> found;
  for (const std::string& name : names) {
    for (size_t i = 0; i < header.size(); ++i) {
      if (plain_name(header[i]) == name) found.push_back(i);
    }
  }
  return found;
}

std::optional<size_t> file_column(const Fields& header) {
  const auto found =
      columns_called(header, {"filename", "imagepath", "imagefile", "imagename", "filepath", "file", "image", "path"});
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

size_t caption_column(const Fields& header, const std::string& chosen) {
  const auto found = chosen.empty()
                         ? columns_called(header, {"text", "caption", "captions", "prompt", "tags", "description"})
                         : columns_called(header, {plain_name(chosen)});
  if (found.size() == 1) return found[0];
  fail(found.empty() ? "no column" : "more than one column", " is called ",
       chosen.empty() ? "text, caption, prompt, tags or description" : chosen,
       ". Set captions.column to one of: ", join_some(header, 20));
}

/// RFC 4180. As in spreadsheets, a quote counts only at the start of a field.
class CsvReader {
 public:
  CsvReader(std::string_view text, char separator) : text_(text), ends_{separator, '\n'} {}

  bool done() const { return text_.empty(); }
  /// On which the next record starts.
  int64_t line() const { return line_; }
  char separator() const { return ends_[0]; }
  /// All fields of the last record, as they are written.
  const std::vector<std::string_view>& written() const { return written_; }

  /// Without its last empty fields. Nothing can be read after an `Error`.
  Fields record() {
    Fields fields;
    written_.clear();
    for (bool more = true; more;) {
      text_.remove_prefix(std::min(text_.find_first_not_of(' '), text_.size()));
      const char* start = text_.data();
      fields.push_back(text_.starts_with('"') ? quoted() : std::string(trim(take(text_.find_first_of(ends_)))));
      written_.emplace_back(start, text_.data());
      if (fields.size() > most_columns) fail("it has more than ", most_columns, " columns");
      more = take(1) == ends_.substr(0, 1);
    }
    while (!fields.empty() && fields.back().empty()) fields.pop_back();
    return fields;
  }

 private:
  std::string_view take(size_t count) {
    const std::string_view taken = text_.substr(0, count);
    if (taken.size() > longest_line) fail("a field is larger than 1 MiB");
    text_.remove_prefix(taken.size());
    line_ += std::ranges::count(taken, '\n');
    return taken;
  }

  std::string quoted() {
    std::string field;
    for (bool first = true; text_.starts_with('"'); first = false) {
      take(1);
      if (text_.find('"') == std::string_view::npos) fail("a quote is never closed. Close it");
      field.append(first ? "" : "\"").append(take(text_.find('"')));
      take(1);
    }
    if (!trim(take(text_.find_first_of(ends_))).empty())
      fail("text follows a closing quote. Quote the whole field, and write each quote inside it twice");
    return std::string(trim(field));
  }

  std::string_view text_;
  std::string ends_;
  int64_t line_ = 1;
  std::vector<std::string_view> written_;
};

struct Header {
  CsvReader rest;
  Fields names;
  int64_t line = 0;
};

/// The first line that names a column of files and another, under any separator.
std::optional<Header> find_header(std::string_view text) {
  std::optional<Header> best;
  for (const char separator : {',', ';', '\t', '|'}) {
    CsvReader reader(text, separator);
    try {
      while (!reader.done() && reader.line() <= (best ? best->line - 1 : most_title_lines)) {
        const int64_t line = reader.line();
        Fields names = reader.record();
        if (names.size() > 1 && file_column(names)) best = {.rest = reader, .names = std::move(names), .line = line};
      }
    } catch (const Error&) {
      continue;  // under the wrong separator, quotes make no sense
    }
  }
  return best;
}

std::string caption_text(const Json& value) {
  if (value.is_string()) return value;
  if (value.is_number()) return to_text(value);
  if (!value.is_array() || !std::ranges::all_of(value, &Json::is_string))
    fail("its caption should be a text in quotes, or a list of them");
  return join(value, "\n");
}

Fields keys_of(const Json& object) {
  Fields keys;
  for (const auto& entry : object.items()) keys.push_back(entry.key());
  return keys;
}

std::optional<CaptionTable::Row> parse_json_row(std::string_view line, const std::string& column) {
  if (line.size() > longest_line) fail("it is larger than 1 MiB");
  const Json object = parse_json(line, "it", {.discard_invalid = true});
  if (!object.is_object()) fail(R"(it is not one JSON object, as in {"file_name": "cat.jpg", "text": "a cat"})");
  const Fields keys = keys_of(object);
  const auto file = file_column(keys);
  if (!file || !object[keys[*file]].is_string()) fail("it has no file_name");
  const Json& caption = object[keys[caption_column(keys, column)]];
  if (caption.is_null()) return std::nullopt;
  return CaptionTable::Row{.file = object[keys[*file]], .caption = caption_text(caption)};
}

/// Where the value of a member is written in an object, which is valid JSON. The library does not tell.
std::string_view value_of(std::string_view object, const std::string& key) {
  std::string_view found;
  size_t member = object.find('{') + 1;
  size_t colon = 0;
  int64_t depth = 0;
  bool in_text = false;
  for (size_t i = member; i < object.size(); ++i) {
    const char letter = object[i];
    if (in_text) {
      in_text = letter != '"';
      if (letter == '\\') ++i;
    } else if (depth == 0 && letter == ':') {
      colon = i;
    } else if (depth == 0 && (letter == ',' || letter == '}')) {
      if (parse_json(object.substr(member, colon - member), "A key") == key)
        found = trim(object.substr(colon + 1, i - colon - 1));
      member = i + 1;
    } else {
      in_text = letter == '"';
      if (letter == '{' || letter == '[') ++depth;
      if (letter == '}' || letter == ']') --depth;
    }
  }
  return found;
}

}  // namespace

bool is_json_table(const fs::path& file) { return ascii_lowercase(file.extension()).starts_with(".json"); }

CaptionTable parse_csv_captions(std::string_view text, const std::string& name, const std::string& column) {
  auto header = find_header(text);
  if (!header) return {.problems = {name + ": it has no header. Start it with the line: file_name,text"}};
  CaptionTable table{.separator = header->rest.separator()};
  int64_t line = header->line;
  const auto add_problem = [&](const auto&... what) {
    table.problems.push_back(concat(name, ":", line, ": ", what...));
  };
  try {
    const size_t file = *file_column(header->names);
    const size_t caption = caption_column(header->names, column);
    while (!header->rest.done() && table.problems.size() < most_problems) {
      line = header->rest.line();
      Fields fields = header->rest.record();
      if (fields.size() > header->names.size()) {
        add_problem("it has ", fields.size(), " fields, and the header ", header->names.size(),
                    ". Put the caption in double quotes");
      } else if (file < fields.size() && !fields[file].empty() && fields != header->names) {
        const std::vector<std::string_view>& written = header->rest.written();
        const size_t last = std::min(caption, written.size() - 1);
        const size_t end = written[last].data() + written[last].size() - text.data();
        table.rows.push_back({.line = line,
                              .file = fields[file],
                              .caption = caption < fields.size() ? fields[caption] : "",
                              .start = last == caption ? end - written[last].size() : end,
                              .end = end,
                              .missing_fields = caption - last});
      }
    }
  } catch (const Error& error) {
    add_problem(error.what());
  }
  return table;
}

CaptionTable parse_jsonl_captions(std::string_view text, const std::string& name, const std::string& column) {
  CaptionTable table;
  size_t next = 0;
  for (int64_t number = 1; next < text.size() && table.problems.size() < most_problems; ++number) {
    const size_t start = next;
    const std::string_view line = text.substr(start, text.find('\n', start) - start);
    next += line.size() + 1;
    try {
      if (const auto row = trim(line).empty() ? std::nullopt : parse_json_row(line, column)) {
        table.rows.push_back(
            {.line = number, .file = row->file, .caption = row->caption, .start = start, .end = start + line.size()});
      }
    } catch (const Error& error) {
      table.problems.push_back(concat(name, ":", number, ": ", error.what()));
      if (table.rows.empty()) break;  // the fault is in the file's form, and every line would have it
    }
  }
  return table;
}

Splice csv_splice(std::string_view text, const CaptionTable::Row& row, char separator, const std::string& caption) {
  const bool quoted = text.substr(row.start, row.end - row.start).starts_with('"') ||
                      caption.find_first_of({separator, '"', '\n'}) != std::string::npos;
  return {.start = row.start,
          .end = row.end,
          .text = std::string(row.missing_fields, separator) +
                  (quoted ? concat('"', boost::replace_all_copy(caption, "\"", "\"\""), '"') : caption)};
}

Splice jsonl_splice(std::string_view text, const CaptionTable::Row& row, const std::string& column,
                    const std::string& caption) {
  const std::string_view object = text.substr(row.start, row.end - row.start);
  const Fields keys = keys_of(parse_json(object, "A row"));
  const std::string_view old = value_of(object, keys[caption_column(keys, column)]);
  const size_t start = old.data() - text.data();
  return {.start = start,
          .end = start + old.size(),
          .text = to_text(old.starts_with('[') ? Json(split(caption, "\n")) : Json(caption))};
}

}  // namespace gesso
