#include "import/image_lists.h"

#include "files/text_file.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr int64_t largest_list = 256;  // MiB, as for any table of captions

/// NAME, or NAME_0 and so on.
bool is_named_after(const std::string& input, const std::string& image) {
  return input == image || (input.starts_with(image + "_") && input.size() > image.size() + 1 &&
                            input.find_first_not_of("0123456789", image.size() + 1) == std::string::npos);
}

}  // namespace

void for_each_row(const fs::path& list, const std::function<void(const Json&, const std::string&)>& visit) {
  std::istringstream lines(read_text(list, {.most_mebibytes = largest_list}));
  int64_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    const std::string where = concat(list.string(), ":", ++number, ": ");
    if (!trim(line).empty()) visit(parse_json(line, list.string(), {.discard_invalid = true}), where);
  }
}

void PairedFolders::add(const fs::path& image, const std::vector<fs::path>& inputs) {
  const auto folder_of = [](const fs::path& file) { return file.lexically_normal().parent_path(); };
  std::vector<fs::path> folders{folder_of(image)};
  for (const fs::path& input : inputs) {
    match_ = match_ && folder_of(input) != folders[0] && is_named_after(input.stem(), image.stem());
    if (folder_of(input) != folders.back()) folders.push_back(folder_of(input));
  }
  has_inputs_ = has_inputs_ || !inputs.empty();
  if (folders_.empty()) folders_ = folders;
  match_ = match_ && folders == folders_;
}

}  // namespace gesso::import
