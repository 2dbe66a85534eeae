#include "resize.h"

#include <cmath>
#include <numbers>
#include <numeric>

namespace qwen_image {

using namespace gesso;

namespace {

constexpr int64_t side_multiple = 32;

struct Filter {
  double (*weight)(double distance);
  double reach;
  int weight_bits;  ///< without the sign
};

double sinc(double x) { return x == 0 ? 1 : std::sin(std::numbers::pi * x) / (std::numbers::pi * x); }

double lanczos_weight(double x) { return x < 3 ? sinc(x) * sinc(x / 3) : 0; }

double cubic_weight(double x) {
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

/// Each new row is a weighted sum of old ones. Both lists are [new rows, count].
struct Taps {
  Taps(int64_t from, int64_t to, const Filter& filter) {
    const double step = static_cast<double>(from) / static_cast<double>(to);
    const double spread = std::max(step, 1.0);
    count = 2 * static_cast<int64_t>(std::ceil(filter.reach * spread)) + 1;
    for (int64_t row = 0; row < to; ++row) {
      const double centre = (static_cast<double>(row) + 0.5) * step;
      const int64_t first = std::max<int64_t>(std::llround(centre - filter.reach * spread), 0);
      for (int64_t old = first; old < first + count; ++old) {
        rows.push_back(std::min(old, from - 1));
        weights.push_back(old < from ? filter.weight(std::abs(static_cast<double>(old) + 0.5 - centre) / spread) : 0);
      }
      const double sum = std::accumulate(weights.end() - count, weights.end(), 0.0);
      std::for_each(weights.end() - count, weights.end(), [&](double& weight) { weight /= sum; });
    }
  }

  int64_t count;
  Shape rows;
  std::vector<double> weights;
};

/// What stands for 1 in fixed point: as much as the largest weight leaves room for, up to 22 bits.
int64_t unit_of(const Taps& taps, const Filter& filter) {
  const double largest = std::ranges::max(taps.weights);
  int places = 22;
  while (std::llround(std::ldexp(largest, places)) >= int64_t{1} << filter.weight_bits) --places;
  return int64_t{1} << places;
}

Tensor with_height(const Tensor& pixels, int64_t height, const Filter& filter) {
  if (pixels.size(2) == height) return pixels;
  const Taps taps(pixels.size(2), height, filter);
  const int64_t unit = unit_of(taps, filter);
  Shape fixed;
  for (const double weight : taps.weights) fixed.push_back(std::llround(weight * static_cast<double>(unit)));
  const Tensor weights = at::tensor(fixed).to(pixels.options()).view({height, -1});
  const Tensor rows = at::tensor(taps.rows).to(pixels.device()).view({height, -1});

  const Tensor old = pixels.contiguous();
  Tensor sum = at::full({1, 3, height, old.size(3)}, unit / 2, old.options());
  for (int64_t tap = 0; tap < taps.count; ++tap)
    sum.addcmul_(old.index_select(2, rows.select(1, tap)), weights.narrow(1, tap, 1));
  return sum.div_(unit, "floor").clamp_(0, 255);
}

Tensor resized(const Tensor& pixels, Extent size, const Filter& filter) {
  return with_height(with_height(pixels.mT(), size.width, filter).mT(), size.height, filter);
}

/// Halves go to the even side, as in Python.
int64_t nearest(int64_t multiple, double side) { return std::llrint(side / static_cast<double>(multiple)) * multiple; }

}  // namespace

Extent with_area_of(int64_t side, Extent image) {
  constexpr double most = 200;  // the processor takes no narrower image
  const double ratio = std::clamp(static_cast<double>(image.width) / static_cast<double>(image.height), 1 / most, most);
  const double width = std::sqrt(static_cast<double>(side * side) * ratio);
  return {nearest(side_multiple, width), nearest(side_multiple, width / ratio)};
}

bool has_area_of(int64_t side, Extent image) {
  const auto area = [&](int64_t more) { return (image.width + more) * (image.height + more); };
  return image.width % side_multiple == 0 && image.height % side_multiple == 0 &&
         area(-side_multiple / 2) <= side * side && side * side <= area(side_multiple / 2);
}

Extent rounded_to(int64_t multiple, Extent image) {
  const auto rounded = [&](int64_t side) { return std::max(nearest(multiple, static_cast<double>(side)), multiple); };
  return {rounded(image.width), rounded(image.height)};
}

Tensor lanczos(const Tensor& pixels, Extent size) { return resized(pixels, size, {lanczos_weight, 3, 31}); }

Tensor bicubic(const Tensor& pixels, Extent size) { return resized(pixels, size, {cubic_weight, 2, 15}); }

}  // namespace qwen_image
