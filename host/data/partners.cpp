#include "data/partners.h"

#include <gesso/error.h>

#include <algorithm>
#include <array>
#include <functional>

#include "data/buckets.h"
#include "data/resolutions.h"
#include "data/side_images.h"
#include "util/text.h"

namespace gesso {

Partners::Partners(const Dataset& dataset, const std::vector<ListedFile>& images, const ScanSettings& settings,
                   std::vector<ExcludedFile>& excluded)
    : dataset_(dataset), settings_(settings) {
  for (const fs::path& path : dataset.inputs) add_folder(Folder::inputs, "inputs", path, excluded);
  if (!dataset.inpaint_masks.empty()) add_folder(Folder::masks, "inpaint_masks", dataset.inpaint_masks, excluded);
  if (!dataset.rejected.empty()) add_folder(Folder::rejected, "rejected", dataset.rejected, excluded);
  if (folders_.empty()) return;
  for (const ListedFile& image : images) {
    const std::string stem = image.stem();
    stems_by_name_[stem].insert(stem);
    stems_by_name_[fs::path(stem).filename()].insert(stem);
  }
}

void Partners::add_folder(Folder::Holds holds, const char* key, const fs::path& path,
                          std::vector<ExcludedFile>& excluded) {
  if (!fs::is_directory(path))
    fail(dataset_.key, ".", key, " has ", path.string(), ", which is not a folder. Check it.");
  Folder& folder = folders_.emplace_back(Folder{holds, path, is_own_folder(dataset_, path)});
  if (folder.is_own && holds == Folder::rejected)
    fail(dataset_.key, ".rejected is the dataset's own path. Set it to the folder of the less liked images.");
  std::vector<ExcludedFile> known;
  std::vector<ListedFile> files =
      list_files(path, folder.is_own ? "" : dataset_.path, folder.is_own ? known : excluded);
  if (folder.is_own && holds == Folder::masks) std::erase_if(files, std::not_fn(is_named_as_mask));
  for (size_t i = 0; Inspection & found : inspect_files(path, files, settings_.cache_folder, std::nullopt)) {
    const ListedFile& file = files[i++];
    const std::string stem = holds == Folder::masks ? masked_stem(file) : file.stem();
    if (found.verdict != Inspection::unusable) folder.by_stem.emplace(stem, File{path / file.name, std::move(found)});
  }
}

std::vector<const Partners::File*> Partners::take(Folder& folder, const std::string& stem) const {
  std::multimap<int64_t, File*> found;
  for (auto [entry, end] = folder.by_stem.equal_range(stem); entry != end; ++entry) found.emplace(0, &entry->second);
  if (found.empty() && folder.holds == Folder::inputs && settings_.inputs.use == InputRules::references) {
    // A colon follows the digits.
    const std::string start = stem + "_";
    for (auto entry = folder.by_stem.lower_bound(start + '0'), end = folder.by_stem.lower_bound(start + ':');
         entry != end; ++entry) {
      const std::string number = entry->first.substr(start.size());
      const bool is_number = number.size() <= 4 && number.find_first_not_of("0123456789") == std::string::npos;
      if (is_number && !stems_by_name_.contains(entry->first)) found.emplace(std::stoll(number), &entry->second);
    }
  }
  for (const auto& [number, file] : found) file->used = true;
  std::vector<const File*> all;
  for (const auto& [number, file] : found) {
    if (const File* first = found.lower_bound(number)->second; first != file)
      fail(file->path.string(), ": ", first->path.filename().string(), " has the same name. Keep one");
    all.push_back(file);
  }
  return all;
}

void Partners::attach_from(Folder& folder, Image& image, const std::string& stem) const {
  std::vector<const File*> files = take(folder, stem);
  // kohya's control images lie in one folder, whichever their targets are in.
  const std::string name = fs::path(stem).filename();
  if (files.empty() && stems_by_name_.at(name).size() == 1) files = take(folder, name);
  if (files.empty() && (!folder.is_own || folder.holds != Folder::masks)) {
    constexpr std::array names{"input image", "inpainting mask", "rejected image"};
    fail(image.path.string(), ": it has no ", names.at(folder.holds), ". Save one as ", (folder.path / stem).string(),
         ".png");
  }
  for (const File* file : files) {
    const Inspection& found = file->found;
    if (found.verdict == Inspection::damaged) fail(file->path.string(), ": ", found.reason);
    Partner partner{file->path, found.digest, found.size, {}, same_shape(found.size, image.original)};
    if (!partner.aligned && (folder.holds != Folder::inputs || settings_.inputs.use != InputRules::references)) {
      fail(file->path.string(), ": it is ", found.size, ", which is not the shape of its image (", image.original,
           "). Crop or scale one of them");
    }
    partner.bucket = bucket_beside(image.bucket, partner, dataset_.largest_resolution(settings_.default_resolution),
                                   settings_.size_multiple);
    if (folder.holds == Folder::inputs) {
      image.inputs.push_back(partner);
    } else {
      (folder.holds == Folder::masks ? image.inpaint_mask : image.rejected) = partner;
    }
  }
}

std::string Partners::attach(Image& image, const ListedFile& file) {
  std::vector<std::string> faults;
  for (Folder& folder : folders_) {
    try {
      attach_from(folder, image, file.stem());
    } catch (const Error& error) {
      faults.emplace_back(error.what());
    }
  }
  const InputRules& rules = settings_.inputs;
  const int64_t count = std::ssize(image.inputs);
  if (faults.empty() && rules.use == InputRules::references && (count < rules.least || count > rules.most))
    faults.push_back(
        concat(image.path.string(), ": it has ", counted(count, "input image"), ", but ", rules.describe()));
  return join(faults, "\n  ");
}

void Partners::report(std::vector<ExcludedFile>& excluded) const {
  for (const Folder& folder : folders_) {
    for (const auto& [stem, file] : folder.by_stem) {
      if (!file.used && !folder.is_own)
        excluded.push_back({file.path, concat("no image of ", dataset_.key, " has its name")});
    }
  }
}

}  // namespace gesso
