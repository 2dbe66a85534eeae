// The module pictures.so.

#include <gesso/error.h>
#include <vips/vips.h>

#include <algorithm>
#include <array>
#include <memory>

#include "data/picture_codec.h"

namespace gesso {
namespace {

using Image = std::unique_ptr<VipsImage, decltype(&g_object_unref)>;

[[noreturn]] void fail_with_reason() {
  const std::string reason = vips_error_buffer();
  vips_error_clear();
  fail("it is damaged (", reason.substr(0, reason.find('\n')), ")");
}

/// Runs an operation that takes its output's address, and returns non-zero on failure.
template <class Operation>
Image produce(const Operation& operation) {
  VipsImage* output = nullptr;
  if (operation(&output) != 0 || output == nullptr) fail_with_reason();
  return {output, &g_object_unref};
}

/// libvips also reads PDF, SVG and whatever ImageMagick does, which are not photographs.
void require_known_format(std::string_view bytes) {
  static constexpr std::array formats{"Jpeg", "Png", "Spng", "Webp", "Tiff", "Heif", "Jxl", "Nsgif"};
  if (bytes.empty()) fail("the file is empty");
  const char* found = vips_foreign_find_load_buffer(bytes.data(), bytes.size());
  vips_error_clear();
  const std::string_view loader = found != nullptr ? found : "";
  if (std::ranges::none_of(formats,
                           [&](const char* format) { return loader.starts_with(concat("VipsForeignLoad", format)); })) {
    fail("it is not a JPEG, PNG, WebP, TIFF, AVIF, HEIC, JPEG XL or GIF picture");
  }
}

Image open(std::string_view bytes) {
  require_known_format(bytes);
  return produce([&](VipsImage** out) {
    *out = vips_image_new_from_buffer(bytes.data(), bytes.size(), "", "fail_on", VIPS_FAIL_ON_ERROR, nullptr);
    return 0;
  });
}

Image scaled(std::string_view bytes, Size size, Layer layer) {
  Image image = open(bytes);
  const auto width = static_cast<int>(size.width);
  const auto height = static_cast<int>(size.height);
  // Without a profile, the null ends the list of options early.
  const bool has_profile = layer != Layer::alpha && vips_image_get_typeof(image.get(), VIPS_META_ICC_NAME) != 0;
  const char* profile = has_profile ? "export_profile" : nullptr;
  if (layer == Layer::on_white || vips_image_hasalpha(image.get()) == 0) {
    return produce([&](VipsImage** out) {
      return vips_thumbnail_buffer(const_cast<char*>(bytes.data()), bytes.size(), out, width, "height", height, "crop",
                                   VIPS_INTERESTING_CENTRE, "option_string", "fail_on=error", profile, "srgb", nullptr);
    });
  }
  // Scaling multiplies by alpha, which would blacken the transparent parts, so the layers are taken apart first.
  const int colours = vips_image_get_bands(image.get()) - 1;
  image = produce([&](VipsImage** out) {
    return vips_extract_band(image.get(), out, layer == Layer::alpha ? colours : 0, "n",
                             layer == Layer::alpha ? 1 : colours, nullptr);
  });
  image = produce([&](VipsImage** out) {
    return vips_copy(image.get(), out, "interpretation", vips_image_guess_interpretation(image.get()), nullptr);
  });
  return produce([&](VipsImage** out) {
    return vips_thumbnail_image(image.get(), out, width, "height", height, "crop", VIPS_INTERESTING_CENTRE, profile,
                                "srgb", nullptr);
  });
}

class VipsCodec final : public PictureCodec {
 public:
  VipsCodec() {
    g_log_set_handler("VIPS", G_LOG_LEVEL_WARNING, [](const char*, GLogLevelFlags, const char*, void*) {}, nullptr);
    if (VIPS_INIT("gesso") != 0) fail_with_reason();
    vips_cache_set_max(0);  // its cache goes by a buffer's address, and would outlive the buffer
  }

  Size measure(std::string_view bytes) const override {
    const Image image = open(bytes);
    const Size stored{.width = vips_image_get_width(image.get()), .height = vips_image_get_height(image.get())};
    return vips_image_get_orientation_swap(image.get()) != 0 ? Size{.width = stored.height, .height = stored.width}
                                                             : stored;
  }

  std::vector<uint8_t> decode(std::string_view bytes, Size size, Layer layer) const override {
    if (layer == Layer::alpha && vips_image_hasalpha(open(bytes).get()) == 0)
      return std::vector<uint8_t>(3 * size.area(), 255);
    Image image = scaled(bytes, size, layer);
    image =
        produce([&](VipsImage** out) { return vips_colourspace(image.get(), out, VIPS_INTERPRETATION_sRGB, nullptr); });
    if (vips_image_hasalpha(image.get()) != 0) {
      const std::unique_ptr<VipsArea, decltype(&vips_area_unref)> white(VIPS_AREA(vips_array_double_newv(1, 255.0)),
                                                                        &vips_area_unref);
      image =
          produce([&](VipsImage** out) { return vips_flatten(image.get(), out, "background", white.get(), nullptr); });
    }
    image = produce([&](VipsImage** out) { return vips_cast_uchar(image.get(), out, nullptr); });
    // Rounding can leave a thumbnail one pixel short.
    image = produce([&](VipsImage** out) {
      return vips_gravity(image.get(), out, VIPS_COMPASS_DIRECTION_CENTRE, static_cast<int>(size.width),
                          static_cast<int>(size.height), "extend", VIPS_EXTEND_COPY, nullptr);
    });
    if (vips_image_get_bands(image.get()) != 3) fail("it has channels other than colour and transparency");

    size_t length = 0;
    const std::unique_ptr<uint8_t, decltype(&g_free)> pixels(
        static_cast<uint8_t*>(vips_image_write_to_memory(image.get(), &length)), &g_free);
    if (!pixels) fail_with_reason();
    return {pixels.get(), pixels.get() + length};
  }

  std::string encode_png(const uint8_t* rgb, Size size) const override {
    const Image image = produce([&](VipsImage** out) {
      *out = vips_image_new_from_memory(rgb, 3 * size.area(), static_cast<int>(size.width),
                                        static_cast<int>(size.height), 3, VIPS_FORMAT_UCHAR);
      return 0;
    });
    void* buffer = nullptr;
    size_t length = 0;
    if (vips_pngsave_buffer(image.get(), &buffer, &length, nullptr) != 0) fail_with_reason();
    const std::unique_ptr<char, decltype(&g_free)> owner(static_cast<char*>(buffer), &g_free);
    return {owner.get(), length};
  }
};

}  // namespace
}  // namespace gesso

extern "C" GESSO_API const gesso::PictureCodec* gesso_picture_codec() {
  static const gesso::VipsCodec codec;
  return &codec;
}
