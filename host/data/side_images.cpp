#include "data/side_images.h"

#include <gesso/error.h>

#include <algorithm>
#include <set>

#include "data/inspection.h"
#include "util/text.h"

namespace gesso {
namespace {

bool names_a_side(const std::string& word) {
  static const std::set<std::string> words{"mask",
                                           "masks",
                                           "depth",
                                           "canny",
                                           "control",
                                           "controls",
                                           "cond",
                                           "conditioning",
                                           "inpaint",
                                           "openpose",
                                           "conditioning_images",
                                           "conditioning_data"};
  return words.contains(ascii_lowercase(word));
}

}  // namespace

bool is_named_as_mask(const ListedFile& file) { return ascii_lowercase(file.stem()).ends_with(mask_suffix); }

std::string masked_stem(const ListedFile& mask) {
  std::string stem = mask.stem();
  if (is_named_as_mask(mask)) stem.resize(stem.size() - mask_suffix.size());
  return stem;
}

bool is_own_folder(const Dataset& dataset, const fs::path& folder) {
  std::error_code absent;
  return !folder.empty() && fs::equivalent(folder, dataset.path, absent);
}

SideImages::SideImages(const Dataset& dataset, const std::vector<Dataset>& all) : path_(dataset.path) {
  for (const Dataset& other : all) {
    for (const auto& [key, folder] : other.side_folders()) {
      if (is_within(other.path, folder) || is_within(path_, folder)) continue;
      side_folders_.emplace_back(folder,
                                 concat("among the ", key, key == "rejected" ? " images of " : " of ", other.key));
      if (other.key == dataset.key) own_folders_.push_back(folder.lexically_relative(path_).string() + "/");
    }
  }
}

bool SideImages::is_partner(const ListedFile& file) const {
  return std::ranges::any_of(own_folders_, [&](const std::string& start) { return file.name.starts_with(start); });
}

std::string SideImages::by_name(const ListedFile& file) {
  if (ascii_lowercase(file.stem()).ends_with("-condlabel")) return "a conditioning image of OneTrainer's";
  if (file.extension() == ".mask") return "a mask, by its extension";
  const auto [entry, is_new] = folders_.try_emplace(file.name.substr(0, file.name.rfind('/') + 1));
  if (is_new) entry->second = by_folder(entry->first);
  return entry->second;
}

std::string SideImages::by_folder(const fs::path& folder) const {
  for (const fs::path& part : folder) {
    if (part == "_controls") return "among the control images that ai-toolkit generates";
  }
  for (const auto& [side, reason] : side_folders_) {
    if (is_within(path_ / folder, side)) return reason;
  }
  return "";
}

void SideImages::add_image(const ListedFile& file) {
  if (is_named_as_image(file)) images_.insert({file.name, file.stem()});
}

std::string SideImages::by_extension(const ListedFile& file) const {
  if (is_named_as_image(file) || !images_.contains(file.stem())) return "";
  return "a side file of the image with its name; give it an image's extension to train it";
}

std::string SideImages::by_twin(const ListedFile& file) const {
  const std::string stem = file.stem();
  bool found = false;
  if (const size_t last = stem.find_last_of("._-"); last != std::string::npos)
    found = names_a_side(stem.substr(last + 1)) && images_.contains(stem.substr(0, last));
  for (size_t start = 0, end = stem.find('/'); end != std::string::npos; start = end + 1, end = stem.find('/', start)) {
    if (!names_a_side(stem.substr(start, end - start))) continue;
    for (const char* instead : {"", "images/", "image/", "img/", "targets/", "target/"})
      found |= images_.contains(concat(stem.substr(0, start), instead, stem.substr(end + 1)));
  }
  return found ? "another image's mask or control image, by its name; give it a caption to train it" : "";
}

}  // namespace gesso
