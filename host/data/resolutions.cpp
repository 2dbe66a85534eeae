#include "data/resolutions.h"

#include <algorithm>
#include <span>

#include "data/buckets.h"

namespace gesso {

Size bucket_beside(Size target, const Partner& partner, int64_t resolution, int64_t multiple) {
  return partner.aligned ? target : choose_bucket(partner.original, resolution, multiple, true).value_or(target);
}

bool fit_to_resolution(Image& image, int64_t resolution, int64_t multiple) {
  const Dataset& dataset = *image.dataset;
  const auto bucket =
      (dataset.buckets ? choose_bucket : choose_square)(image.original, resolution, multiple, dataset.upscale);
  if (!bucket) return false;
  image.bucket = *bucket;
  const auto fit = [&](Partner& partner) { partner.bucket = bucket_beside(*bucket, partner, resolution, multiple); };
  std::ranges::for_each(image.inputs, fit);
  if (image.inpaint_mask) fit(*image.inpaint_mask);
  if (image.rejected) fit(*image.rejected);
  return true;
}

void add_lower_resolutions(Manifest& manifest, int64_t multiple) {
  std::vector<Image> all;
  for (auto first = manifest.images.begin(), end = first; first != manifest.images.end(); first = end) {
    const auto dataset = first->dataset;
    end = std::find_if(first, manifest.images.end(), [&](const Image& image) { return image.dataset != dataset; });
    for (size_t i = 0; i + 1 < dataset->resolutions.size(); ++i) {
      for (Image image : std::span(first, end)) {
        image.lower_resolution = true;
        if (image.repeats > 0 && fit_to_resolution(image, dataset->resolutions[i], multiple))
          all.push_back(std::move(image));
      }
    }
    std::move(first, end, std::back_inserter(all));
  }
  manifest.images = std::move(all);
}

}  // namespace gesso
