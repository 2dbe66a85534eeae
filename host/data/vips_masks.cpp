#include "data/vips_masks.h"

#include <gesso/error.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace gesso {
namespace {

/// Shares of full weight. They leave room for a lossy format, and for a brush that is not quite black.
constexpr float nearly_white = 0.98F;
constexpr float nearly_black = 0.15F;

using Colour = std::array<float, 3>;

/// Visits the stored pixels in order, each with its colour on black, in the file's own units, and its alpha up to 1.
/// Values are weights, so no profile applies.
template <class Visit>
void for_each_pixel(const VipsPointer& file, const Visit& visit) {
  const VipsInterpretation space = vips_image_get_interpretation(file.get());
  const VipsPointer values = produce([&](VipsImage** out) {
    return space == VIPS_INTERPRETATION_LAB || space == VIPS_INTERPRETATION_LABQ || space == VIPS_INTERPRETATION_LABS
               ? vips_colourspace(file.get(), out, VIPS_INTERPRETATION_sRGB, nullptr)
               : vips_copy(file.get(), out, nullptr);
  });
  const VipsPointer image = produce([&](VipsImage** out) { return vips_cast_float(values.get(), out, nullptr); });
  const int bands = vips_image_get_bands(image.get());
  const int colours = bands - vips_image_hasalpha(values.get());
  const bool inks = space == VIPS_INTERPRETATION_CMYK && colours == 4;
  const auto full =
      static_cast<float>(vips_image_get_format(values.get()) == VIPS_FORMAT_USHORT ? 65535 : most_alpha(values));
  auto visit_row = [&](const float* pixel) {
    for (int x = vips_image_get_width(image.get()); x > 0; --x, pixel += bands) {
      const float alpha = colours < bands ? pixel[colours] / full : 1;
      Colour colour = colours < 3 ? Colour{pixel[0], pixel[0], pixel[0]} : Colour{pixel[0], pixel[1], pixel[2]};
      for (float& value : colour) value = alpha * (inks ? (full - value) * (1 - pixel[3] / full) : value);
      visit(colour, alpha);
    }
  };
  const auto visit_rows = [](VipsRegion* region, VipsRect* area, void* row_visitor) {
    for (int y = area->top; y < area->top + area->height; ++y)
      (*static_cast<decltype(visit_row)*>(row_visitor))(reinterpret_cast<float*>(VIPS_REGION_ADDR(region, 0, y)));
    return 0;
  };
  if (vips_sink_disc(image.get(), visit_rows, &visit_row) != 0) fail_with_reason();
}

struct Range {
  float least = std::numeric_limits<float>::max(), most = 0;

  void add(float value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
};

struct Survey {
  explicit Survey(const VipsPointer& image) {
    for_each_pixel(image, [&](const Colour& colour, float opacity) {
      for (size_t i = 0; i < colour.size(); ++i) channels[i].add(colour[i]);
      alpha.add(opacity);
      grey &= colour[0] == colour[1] && colour[0] == colour[2];
    });
    // kohya reads red alone. Paint of another colour has a brighter channel.
    for (size_t i = 1; i < channels.size(); ++i) {
      if (nearly_white * channels[i].most > channels[channel].most) channel = i;
    }
    // Programs save 0 and 1 in a byte, and bytes in 16 bits.
    const float most = channels[channel].most;
    white = most > 255.5F ? 65535.0F : (most > 1.5F ? 255.0F : 1.0F);
  }

  std::array<Range, 3> channels;
  Range alpha;
  bool grey = true;
  size_t channel = 0;  ///< that has the weights
  float white = 0;     ///< its value for full weight
};

}  // namespace

MaskTraits survey_mask(std::string_view bytes, Layer layer) {
  const VipsPointer image = open_image(bytes);
  if (layer == Layer::alpha && vips_image_hasalpha(image.get()) == 0) return {.white = true};
  if (vips_image_get_format(image.get()) == VIPS_FORMAT_CHAR) fail("its bytes are signed; save it as PNG");
  const Survey found(image);
  if (layer == Layer::alpha)
    return {.white = found.alpha.least > nearly_white, .dark = found.alpha.most < nearly_black};
  const Range& weights = found.channels[found.channel];
  const bool dark = weights.most < nearly_black * found.white;
  if (dark && found.alpha.least < 0.5 && found.alpha.most > 0.5) return {.black_on_clear = true, .as_seen = true};
  return {.white = weights.least > nearly_white * found.white,
          .dark = dark,
          .as_seen = found.grey && found.alpha.least >= 1 && (found.white == most_alpha(image) || weights.most == 0) &&
                     vips_band_format_isuint(vips_image_get_format(image.get())) != 0 &&
                     vips_image_get_interpretation(image.get()) != VIPS_INTERPRETATION_CMYK &&
                     vips_image_get_typeof(image.get(), VIPS_META_ICC_NAME) == 0};
}

VipsPointer open_mask(std::string_view bytes) {
  const Survey found(open_image(bytes));
  const VipsPointer file = open_image(bytes);
  VipsPointer mask = produce([](VipsImage** out) {
    *out = vips_image_new_memory();
    return 0;
  });
  vips_image_init_fields(mask.get(), vips_image_get_width(file.get()), vips_image_get_height(file.get()), 1,
                         VIPS_FORMAT_UCHAR, VIPS_CODING_NONE, VIPS_INTERPRETATION_B_W, 1, 1);
  vips_image_set_int(mask.get(), VIPS_META_ORIENTATION, vips_image_get_orientation(file.get()));
  if (vips_image_write_prepare(mask.get()) != 0) fail_with_reason();
  VipsPel* next = VIPS_IMAGE_ADDR(mask.get(), 0, 0);
  for_each_pixel(file, [&](const Colour& colour, float) {
    *next++ = static_cast<VipsPel>(std::lround(255 * std::clamp(colour[found.channel] / found.white, 0.0F, 1.0F)));
  });
  return mask;
}

}  // namespace gesso
