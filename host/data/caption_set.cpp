#include "data/caption_set.h"

#include <gesso/error.h>

#include <algorithm>

#include "data/caption_warnings.h"
#include "data/inspection.h"
#include "data/numbered_folders.h"
#include "data/reach.h"
#include "data/side_images.h"
#include "files/stamp.h"
#include "util/text.h"

namespace gesso {
namespace {

std::string stamp_now(const fs::path& file) {
  struct stat status = {};
  return stat(file.c_str(), &status) == 0 ? stamp_of(status) : "";
}

/// The config's, or else the one that the dataset has.
std::string extension_for(const Dataset& dataset, const std::vector<ListedFile>& sources) {
  if (!dataset.caption_files.extension.empty()) return dataset.caption_files.extension;
  const auto has = [&](const char* extension) {
    return std::ranges::count(sources, extension, &ListedFile::extension) > 0;
  };
  return has(".caption") && !has(".txt") ? ".caption" : ".txt";
}

}  // namespace

CaptionSet::CaptionSet(const Dataset& dataset, const std::vector<Dataset>& all) : dataset_(as_laid_out(dataset)) {
  std::vector<ListedFile> sources;
  std::unordered_set<std::string> twins;
  const std::vector<ListedFile> images = sort_files(all, sources, twins);
  extension_ = extension_for(dataset_, sources);
  if (const std::string& table = dataset_.caption_files.table; table.starts_with('/'))
    tables_[table] = stamp_now(table);
  for (const ListedFile& file : sources) {
    if (is_table(dataset_, file)) tables_[dataset_.path / file.name] = stamp_now(dataset_.path / file.name);
  }

  FoundCaptions found = find_captions(dataset_, images, sources);
  if (!found.problems.empty())
    fail("A table of captions cannot be read. Mend it first:\n  ", join_some(found.problems, 10, "\n  "));
  std::ranges::move(found.unread, std::back_inserter(unread_));
  for (size_t i = 0; const ListedFile& image : images) {
    FoundCaption& caption = found.by_image[i++];
    if (is_missing(caption) && twins.contains(image.name)) continue;
    is_missing(caption) ? bare_.push_back(image) : void(captioned_stems_[dataset_.path / image.stem()] = image.name);
    captions_[dataset_.path / image.name] = std::move(caption);
  }
}

std::vector<ListedFile> CaptionSet::sort_files(const std::vector<Dataset>& all, std::vector<ListedFile>& sources,
                                               std::unordered_set<std::string>& twins) {
  SideImages sides(dataset_, all);
  std::vector<ExcludedFile> excluded;
  std::vector<ListedFile> images;
  const auto list = dataset_.only_numbered ? list_with_numbered_folders : list_files;
  for (ListedFile& file : list(dataset_.path, {}, excluded)) {
    const fs::path path = dataset_.path / file.name;
    known_.insert(path);
    if (sides.is_partner(file) || !out_of_reach(dataset_, file).empty()) continue;
    if (holds_captions(dataset_, file)) {
      sources.push_back(std::move(file));
    } else if (sides.by_name(file).empty() && !is_named_as_mask(file)) {
      sides.add_image(file);
      const bool is_image = is_named_as_image(file) || inspect_file(path).verdict == Inspection::image;
      (is_image ? images : unread_).push_back(std::move(file));
    }
  }
  std::erase_if(images, [&](const ListedFile& file) {
    return !sides.by_extension(file).empty() || (dataset_.only_numbered && !has_kohya_extension(file));
  });
  for (const ListedFile& file : images) {
    if (!sides.by_twin(file).empty()) twins.insert(file.name);
  }
  return images;
}

fs::path CaptionSet::new_file(const fs::path& image) const {
  if (extension_.find('/') != std::string::npos)
    fail(dataset_.key, ".captions.extension is \"", extension_, "\", but should be one such as \".txt\".");
  const std::string stem = ListedFile{.name = image}.stem();
  if (const auto other = captioned_stems_.find(stem); other != captioned_stems_.end()) {
    fail(stem, extension_, " would also be a second caption of ", other->second,
         ". Rename one of the images, or add a row to the table.");
  }
  return stem + extension_;
}

bool CaptionSet::is_outdated(const fs::path& image) const {
  if (std::ranges::any_of(tables_, [](const auto& table) { return stamp_now(table.first) != table.second; }))
    return true;
  for (fs::path folder = image; folder != dataset_.path && folder.has_relative_path();) {
    folder = folder.parent_path();
    for (const fs::path& file : fs::directory_iterator(folder)) {
      if (!known_.contains(file.native()) && !file.filename().native().starts_with('.') &&
          holds_captions(dataset_, {.name = file.lexically_relative(dataset_.path)}))
        return true;
    }
  }
  return false;
}

void CaptionSet::warn_of_unread() const {
  warn_of_unread_captions(dataset_, bare_, unread_, !captioned_stems_.empty());
}

}  // namespace gesso
