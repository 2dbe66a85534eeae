#include "data/views.h"

#include <gesso/error.h>

#include <algorithm>

#include "data/variants.h"

namespace gesso {
namespace {

InputImage framed(const Partner& partner, const Framing& target) {
  return {.path = partner.path,
          .digest = partner.digest,
          .framing = partner.aligned ? target : frame(partner.original, partner.bucket, 0.5, target.mirrored)};
}

InputImage with_hole(const Image& image, const Framing& framing, int64_t variant) {
  InputImage input{.path = image.path, .digest = image.digest, .framing = framing, .opaque = image.dataset->alpha_mask};
  if (image.inpaint_mask) {
    input.mask = image.inpaint_mask->path;
    input.mask_digest = image.inpaint_mask->digest;
  } else {
    input.mask_seed = std::stoll(image.digest.substr(0, 15), nullptr, 16) + variant;
  }
  return input;
}

}  // namespace

std::string InputImage::key() const {
  return concat(digest, ' ', framing.scaled, ' ', framing.bucket, ' ', framing.cut, ' ', framing.mirrored, opaque,
                as_pixels, ' ', mask_digest, ' ', mask_seed.value_or(-1));
}

std::vector<Size> sizes_of(const std::vector<InputImage>& images) {
  std::vector<Size> sizes;
  std::ranges::transform(images, std::back_inserter(sizes), [](const InputImage& one) { return one.framing.bucket; });
  return sizes;
}

std::vector<View> views_of(const Image& image, InputRules::Use use, int64_t variants) {
  const std::vector<Framing> framings = framings_of(image, variants);
  const bool random_masks = use == InputRules::inpainting && !image.inpaint_mask && image.repeats > 0;
  std::vector<View> views;
  do {
    for (const Framing& framing : framings) {
      View view{.framing = framing};
      if (use == InputRules::inpainting) view.inputs = {with_hole(image, framing, std::ssize(views))};
      for (const Partner& input : image.inputs)
        view.inputs.emplace_back(framed(input, framing)).as_pixels = use == InputRules::pixels;
      if (image.rejected) view.rejected.emplace(framed(*image.rejected, framing)).opaque = image.dataset->alpha_mask;
      views.push_back(std::move(view));
    }
  } while (random_masks && std::ssize(views) < variants);
  return views;
}

std::string Text::images_key() const {
  std::string all;
  for (const InputImage& image : images) all += image.key() + '\n';
  return all;
}

bool Text::operator<(const Text& other) const {
  return words != other.words ? words < other.words : images_key() < other.images_key();
}

}  // namespace gesso
