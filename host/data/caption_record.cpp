#include "data/caption_record.h"

#include <gesso/error.h>

#include <algorithm>
#include <charconv>

#include "files/mapped_file.h"

namespace gesso {
namespace {

std::string field(const char* name, const std::string& bytes) {
  return concat(name, ' ', bytes.size(), '\n', bytes, '\n');
}

/// Removes that field from the front, if it is there and whole.
std::optional<std::string> take(std::string_view& rest, const std::string& name) {
  if (!rest.starts_with(name + ' ')) return std::nullopt;
  size_t size = 0;
  const auto [end, error] = std::from_chars(rest.data() + name.size() + 1, rest.data() + rest.size(), size);
  const std::string_view after = rest.substr(end - rest.data());
  if (error != std::errc() || after.size() < 2 || size > after.size() - 2 || after[size + 1] != '\n')
    return std::nullopt;
  rest = after.substr(size + 2);
  return std::string(after.substr(1, size));
}

}  // namespace

std::string record_head(const std::string& what) { return field("change", what); }

std::string record_entry(const FileChange& change, const fs::path& folder) {
  const fs::path inside = change.file.lexically_relative(folder);
  return field("file", *inside.begin() == ".." ? change.file : inside) +
         (change.before ? field("before", *change.before) : "") + field("after", change.after.value());
}

std::string read_record_head(const fs::path& record) {
  const MappedFile mapped(record);
  std::string_view rest = mapped.bytes();
  return take(rest, "change").value_or("");
}

std::vector<FileChange> read_record_entries(const fs::path& record) {
  const MappedFile mapped(record);
  std::string_view rest = mapped.bytes();
  std::vector<FileChange> changes;
  bool whole = take(rest, "change").has_value();
  while (whole && !rest.empty()) {
    const auto file = take(rest, "file");
    FileChange change{.file = file.value_or(""), .before = take(rest, "before"), .after = take(rest, "after")};
    whole = file && change.after;
    if (whole) changes.push_back(std::move(change));
  }
  // New captions are appended, so a crash may have cut the last of those.
  if (!whole && (changes.empty() || changes.back().before))
    fail(record.string(), " is damaged, so that change cannot be undone. Delete it to undo the earlier ones.");
  return changes;
}

}  // namespace gesso
