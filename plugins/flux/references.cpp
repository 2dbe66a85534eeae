#include "references.h"

#include <cmath>

namespace flux {

using namespace gesso;

namespace {

constexpr int64_t most_references = 10;

/// The widths that Kontext was trained at. In reverse, they are the heights.
constexpr std::array kontext_sides{672,  688,  720,  752,  800,  832,  880,  944, 1024,
                                   1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568};

int64_t area(Extent size) { return size.width * size.height; }
double aspect(Extent size) { return static_cast<double>(size.width) / static_cast<double>(size.height); }

Extent at_area(Extent size, int64_t wanted) {
  const double scale = std::sqrt(static_cast<double>(wanted) / static_cast<double>(area(size)));
  const auto scaled = [&](int64_t side) { return static_cast<int64_t>(static_cast<double>(side) * scale); };
  return {scaled(size.width), scaled(size.height)};
}

Extent rounded_down(Extent size, int64_t multiple) {
  const auto rounded = [&](int64_t side) { return std::max(multiple, side / multiple * multiple); };
  return {rounded(size.width), rounded(size.height)};
}

Extent nearest_kontext_size(Extent image) {
  std::vector<Extent> sizes;
  sizes.reserve(kontext_sides.size());
  for (auto height = kontext_sides.rbegin(); const int64_t width : kontext_sides) sizes.push_back({width, *height++});
  return std::ranges::min(sizes, {}, [&](Extent size) { return std::abs(aspect(size) - aspect(image)); });
}

/// Beside a small output, a reference of a megapixel would be nearly all of the work, and unlike those of training.
Extent kontext_size(Extent image, Extent output, int64_t multiple) {
  if (area(output) >= 750'000) return nearest_kontext_size(rounded_down(image, multiple));
  const auto [width, height] = at_area(image, area(output));
  if (std::abs(width - output.width) < multiple && std::abs(height - output.height) < multiple) return output;
  return rounded_down({width + multiple / 2, height + multiple / 2}, multiple);
}

Extent flux2_size(Extent image, int64_t multiple) {
  constexpr int64_t largest = int64_t{1024} * 1024;
  return rounded_down(area(image) > largest ? at_area(image, largest) : image, multiple);
}

}  // namespace

ImageInputs kontext_references(int64_t multiple) {
  return {.least = 0, .most = most_references, .reference_size = [=](Extent image, Extent output) {
            return kontext_size(image, output, multiple);
          }};
}

ImageInputs flux2_references(int64_t multiple) {
  return {.least = 0, .most = most_references, .reference_size = [=](Extent image, Extent /*output*/) {
            return flux2_size(image, multiple);
          }};
}

}  // namespace flux
