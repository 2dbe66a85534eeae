#include "data/masks.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include <algorithm>

#include "data/side_images.h"
#include "util/text.h"

namespace gesso {

Masks::Masks(const Dataset& dataset, std::vector<ListedFile> beside, const fs::path& cache_folder,
             std::vector<ExcludedFile>& excluded)
    : dataset_(dataset), beside_(holds_own_masks(dataset)) {
  if (dataset.masks.empty()) return;
  if (!fs::is_directory(dataset.masks))
    fail("The masks ", dataset.masks.string(), " are not a folder. Check that path.");
  const std::vector<ListedFile> files = beside_ ? std::move(beside) : list_files(dataset.masks, {}, excluded);
  for (size_t i = 0; Inspection & one : inspect_files(dataset.masks, files, cache_folder, Layer::mask)) {
    const ListedFile& file = files[i++];
    if (one.verdict == Inspection::unusable) {
      if (beside_) excluded.push_back({dataset.masks / file.name, one.reason});
    } else {  // a plain name sorts after the one with the suffix, and so wins
      files_[masked_stem(file)] = {.path = dataset.masks / file.name, .found = std::move(one)};
    }
  }
}

std::string Masks::attach(Image& image, const ListedFile& file, const Inspection& found) {
  if (dataset_.alpha_mask) apply(image, image.path, found.mask);
  if (dataset_.masks.empty()) return "";
  const auto entry = files_.find(file.stem());
  if (entry == files_.end() && beside_) return "";
  if (entry == files_.end())
    return concat(image.path.string(), ": it has no mask. Save one as ", (dataset_.masks / file.stem()).string(),
                  ".png");
  auto& [path, mask, used] = entry->second;
  used = true;
  if (mask.verdict == Inspection::damaged) return concat(path, ": ", mask.reason);
  if (!same_shape(mask.size, image.original))
    return concat(path, ": it is ", mask.size, ", which is not the shape of its image (", image.original, ")");
  image.mask = path;
  image.mask_digest = concat(mask.digest, mask.mask.as_seen ? "" : repainted_mark);
  apply(image, path, mask.mask);
  return "";
}

void Masks::apply(Image& image, const std::string& source, const MaskTraits& traits) {
  image.masked = !traits.white;
  if (traits.dark) dark_.push_back(source);
  if (traits.black_on_clear) black_on_clear_.push_back(source);
}

std::string Masks::why_none_applies() const {
  if (dataset_.alpha_mask) return concat("alpha_mask is set, but no mask was found: no image has transparent parts");
  if (std::ranges::any_of(files_, [](const auto& entry) { return entry.second.used; }))
    return "masks is set, but no mask leaves anything out: each is white, or has full red, all over";
  return concat("masks is set, but no mask was found: no image has a NAME", mask_suffix, ".png beside it");
}

void Masks::report(std::span<const Image> images, std::vector<ExcludedFile>& excluded) const {
  for (const auto& [stem, file] : files_) {
    if (beside_ && !file.used) excluded.push_back({file.path, "a mask that no image uses"});
  }
  const bool asked = dataset_.alpha_mask || !dataset_.masks.empty();
  if (asked && !images.empty() && std::ranges::none_of(images, &Image::masked)) {
    log::warn(concat(dataset_.key, ".", why_none_applies(), ". So the images in ", dataset_.path.string(),
                     " are trained whole. Add the masks, or remove that setting."));
  }
  constexpr size_t shown = 5;
  if (!dark_.empty()) {
    log::warn(concat("Little or nothing is learned where a mask is black or clear all over, as in ",
                     join_some(dark_, shown), ". Paint what is to be trained white."));
  }
  if (!black_on_clear_.empty()) {
    log::warn(concat("Where a mask has only black paint on a clear ground, the clear part is trained and the paint is ",
                     "not, as in ", join_some(black_on_clear_, shown), ". To train the painted part, make it white."));
  }
}

}  // namespace gesso
