#include "data/buckets.h"

#include <algorithm>
#include <cmath>

namespace gesso {
namespace {

constexpr int64_t widest_bucket = 4;

double ratio(int64_t over, int64_t under) { return static_cast<double>(over) / static_cast<double>(under); }

int64_t coarse_step(int64_t resolution, int64_t multiple) {
  int64_t step = multiple;
  while (step < 64 && 2 * step * 16 <= resolution) step *= 2;
  return step;
}

}  // namespace

std::optional<Size> choose_bucket(Size image, int64_t resolution, int64_t multiple, bool upscale) {
  const int64_t step = coarse_step(resolution, multiple);
  const auto rounded_down = [&](int64_t side) { return side / step * step; };

  // Found for the image lying on its long side.
  const double aspect = ratio(std::max(image.width, image.height), std::min(image.width, image.height));
  const auto mismatch = [&](Size size) { return std::fabs(std::log(ratio(size.width, size.height) / aspect)); };
  Size best{.width = rounded_down(resolution), .height = rounded_down(resolution)};
  for (int64_t height = best.height; height > 0; height -= step) {
    const Size candidate{.width = rounded_down(resolution * resolution / height), .height = height};
    if (candidate.width > widest_bucket * height) break;
    if (mismatch(candidate) < mismatch(best)) best = candidate;
  }
  if (image.height > image.width) std::swap(best.width, best.height);

  if (!upscale) {
    best = {.width = std::min(best.width, rounded_down(image.width)),
            .height = std::min(best.height, rounded_down(image.height))};
  }
  return best.area() > 0 ? std::optional(best) : std::nullopt;
}

std::optional<Size> choose_square(Size image, int64_t resolution, int64_t multiple, bool upscale) {
  int64_t side = resolution / multiple * multiple;
  if (const int64_t shorter = std::min(image.width, image.height); !upscale && shorter < side)
    side = shorter - shorter % coarse_step(resolution, multiple);
  return side > 0 ? std::optional(Size{.width = side, .height = side}) : std::nullopt;
}

bool same_shape(Size first, Size second) {
  return std::fabs(std::log(ratio(first.width * second.height, first.height * second.width))) <= 0.03;
}

Framing frame(Size image, Size bucket, double place, bool mirrored) {
  const double scale = std::max(ratio(bucket.width, image.width), ratio(bucket.height, image.height));
  const Size scaled{.width = std::llround(scale * static_cast<double>(image.width)),
                    .height = std::llround(scale * static_cast<double>(image.height))};
  const auto cut = [&](int64_t margin) {
    return std::min(margin, static_cast<int64_t>(place * static_cast<double>(margin + 1) - 1e-9));
  };
  return {.scaled = scaled,
          .bucket = bucket,
          .cut = {.width = cut(scaled.width - bucket.width), .height = cut(scaled.height - bucket.height)},
          .mirrored = mirrored};
}

}  // namespace gesso
