#include "data/caption_warnings.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>
#include <unordered_set>

#include "data/inspection.h"
#include "data/markers.h"
#include "files/text_file.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr size_t shown = 5;

/// In lower case. Empty if the file is not text, as the latents that trainers keep beside their images are not.
std::string start_of_text(const fs::path& file) {
  std::array<char, 4096> start{};
  std::ifstream input(file, std::ios::binary);
  input.read(start.data(), start.size());
  try {
    return ascii_lowercase(
        decode_text({start.data(), static_cast<size_t>(input.gcount())}, "", {.encoding = "latin1"}));
  } catch (const Error&) {
    return "";
  }
}

std::string short_stem(const ListedFile& file) { return ascii_lowercase(fs::path(file.stem()).filename()); }

/// Whether it may have the captions of many images, or of one whose name it does not quite have.
bool may_hold_captions(const fs::path& folder, const ListedFile& file, const std::set<std::string>& image_extensions) {
  static const std::set<std::string> extensions{".txt", ".caption", ".json",    ".jsonl", ".ndjson",
                                                ".csv", ".tsv",     ".parquet", ".xlsx"};
  const std::string stem = short_stem(file);
  if (stem == "readme" || stem == "license") return false;
  if (extensions.contains(file.extension())) return true;
  const std::string text = start_of_text(folder / file.name);
  const auto is_in = [](const std::string& whole) {
    return [&whole](std::string_view part) { return !part.empty() && whole.find(part) != std::string::npos; };
  };
  return !text.empty() &&
         (std::ranges::any_of(image_extensions, is_in(text)) ||
          std::ranges::any_of(std::array{"caption", "prompt", "tags"}, is_in(ascii_lowercase(file.name))));
}

/// kohya's separators and wildcards.
bool has_kohya_markup(const std::string& caption) {
  if (caption.find("|||") != std::string::npos || caption.find(";;;") != std::string::npos) return true;
  const size_t bar = caption.find('|', caption.find('{'));
  return caption.find('}', bar) != std::string::npos;
}

}  // namespace

void warn_of_unread_captions(const Dataset& dataset, const std::vector<ListedFile>& bare,
                             const std::vector<ListedFile>& unread, bool any_was_read) {
  if (bare.empty()) return;
  std::unordered_set<std::string> names;
  std::set<std::string> extensions;
  for (const ListedFile& image : bare) {
    names.insert({short_stem(image), short_stem(image) + image.extension()});
    if (is_named_as_image(image)) extensions.insert(image.extension());
  }
  std::vector<std::string> found;
  for (const ListedFile& file : unread) {
    if (is_named_as_image(file)) continue;
    if ((names.contains(short_stem(file)) && !start_of_text(dataset.path / file.name).empty()) ||
        (!any_was_read && may_hold_captions(dataset.path, file, extensions)))
      found.push_back(file.name);
    note_progress();
  }
  if (found.empty()) return;
  log::warn(concat("In ", dataset.path.string(), ", no caption was read for ", counted(std::ssize(bare), "image"),
                   ", yet these files look like captions: ", join_some(found, shown), ". For plain text beside each ",
                   "image and under its name, set ", dataset.key, ".captions.extension. For a CSV or JSON Lines ",
                   "table, set ", dataset.key, ".captions.table. Convert other forms to one of those."));
}

void warn_of_markup(std::span<const Image> images) {
  if (images.empty()) return;
  const Dataset& dataset = *images.front().dataset;
  std::vector<std::string> marked;
  std::vector<std::string> for_kohya;
  for (const Image& image : images) {
    if (dataset.captions.trigger.empty() && count_markers(image.caption) > 0) marked.push_back(image.path);
    if (has_kohya_markup(image.caption)) for_kohya.push_back(image.path);
  }
  if (!marked.empty()) {
    log::warn(concat(dataset.key, ".trigger is not set, so [trigger] and [name] are dropped from the captions of ",
                     join_some(marked, shown), ". Set it to the word that they stand for."));
  }
  if (!for_kohya.empty()) {
    log::warn(concat("kohya's |||, ;;; or {a|b} is trained as text in the captions of ", join_some(for_kohya, shown),
                     ". Use commas with ", dataset.key, R"(.captions.keep, or captions.lines = "alternatives".)"));
  }
}

}  // namespace gesso
