// The module pictures.so.

#include <gesso/error.h>
#include <vips/vips.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "data/exif_chunk.h"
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
std::optional<std::string_view> format_of(std::string_view bytes) {
  static constexpr std::array formats{"Jpeg", "Png", "Spng", "Webp", "Tiff", "Heif", "Jxl", "Nsgif"};
  const char* found = bytes.empty() ? nullptr : vips_foreign_find_load_buffer(bytes.data(), bytes.size());
  vips_error_clear();
  const std::string_view loader = found != nullptr ? found : "";
  for (const char* format : formats) {
    if (loader.starts_with(concat("VipsForeignLoad", format))) return format;
  }
  if (bytes.starts_with("\xff\x0a") || bytes.substr(0, 8).ends_with("JXL "))
    fail("it is JPEG XL, which this system's libvips cannot read; convert it, or use Gesso's package");
  return std::nullopt;
}

Image open(std::string_view bytes, const std::string& options = "fail_on=error") {
  Image image = produce([&](VipsImage** out) {
    *out = vips_image_new_from_buffer(bytes.data(), bytes.size(), options.c_str(), nullptr);
    return 0;
  });
  if (const auto orientation = orientation_in_chunk(bytes)) {
    image = produce([&](VipsImage** out) { return vips_copy(image.get(), out, nullptr); });  // to own its metadata
    vips_image_set_int(image.get(), VIPS_META_ORIENTATION, *orientation);
  }
  return image;
}

Size upright_size(const Image& image) {
  const Size stored{.width = vips_image_get_width(image.get()), .height = vips_image_get_height(image.get())};
  return vips_image_get_orientation_swap(image.get()) != 0 ? Size{.width = stored.height, .height = stored.width}
                                                           : stored;
}

void read_all(std::string_view bytes, const std::string& options) {
  const Image image = open(bytes, "access=sequential," + options);
  if (vips_image_get_bands(image.get()) >
      (vips_image_get_interpretation(image.get()) == VIPS_INTERPRETATION_CMYK ? 5 : 4))
    fail("it has channels other than colour and transparency");
  double mean = 0;
  if (vips_avg(image.get(), &mean, nullptr) != 0) fail_with_reason();
  if (!std::isfinite(mean)) fail("it has pixels that are not finite");
}

/// libjpeg only warns of data that is cut or corrupt, and goes on with grey. It also warns of quirks that lose nothing.
void verify_jpeg(std::string_view bytes) {
  try {
    read_all(bytes, "shrink=8,fail_on=warning");
  } catch (const Error& error) {
    const std::string_view reason = error.what();
    if (std::ranges::none_of(std::array{"extraneous bytes", "Invalid SOS parameters", "unknown JFIF", "Unknown Adobe"},
                             [&](const char* quirk) { return reason.find(quirk) != std::string::npos; }))
      throw;
    read_all(bytes, "shrink=8,fail_on=error");
  }
}

double most_alpha(const Image& image) {
  switch (vips_image_get_interpretation(image.get())) {
    case VIPS_INTERPRETATION_GREY16:
    case VIPS_INTERPRETATION_RGB16: return 65535;
    case VIPS_INTERPRETATION_scRGB: return 1;
    default: return 255;
  }
}

/// Scaling multiplies by alpha, which would blacken the transparent parts, so the layer is chosen first.
Image opaque(Image image, Layer layer) {
  if (vips_image_hasalpha(image.get()) == 0) return image;
  const int colours = vips_image_get_bands(image.get()) - 1;
  if (layer == Layer::on_white) {
    const double most = most_alpha(image);
    const bool inks = vips_image_get_interpretation(image.get()) == VIPS_INTERPRETATION_CMYK;
    const std::unique_ptr<VipsArea, decltype(&vips_area_unref)> white(
        VIPS_AREA(vips_array_double_newv(1, inks ? 0.0 : most)), &vips_area_unref);
    return produce([&](VipsImage** out) {
      return vips_flatten(image.get(), out, "background", white.get(), "max_alpha", most, nullptr);
    });
  }
  image = produce([&](VipsImage** out) {
    return vips_extract_band(image.get(), out, layer == Layer::alpha ? colours : 0, "n",
                             layer == Layer::alpha ? 1 : colours, nullptr);
  });
  return produce([&](VipsImage** out) {
    return vips_copy(image.get(), out, "interpretation", vips_image_guess_interpretation(image.get()), nullptr);
  });
}

/// A JPEG is shrunk as it is decoded, for as long as half as many pixels again as are wanted remain for the filter.
std::string load_options(std::string_view bytes, Size wanted) {
  int64_t shrink = 1;
  const int64_t width = format_of(bytes) == "Jpeg" ? upright_size(open(bytes)).width : 0;
  while (shrink < 8 && width >= 3 * shrink * wanted.width) shrink *= 2;
  return concat("access=sequential,fail_on=error", shrink > 1 ? concat(",shrink=", shrink) : "");
}

Image scaled(Image image, Size size, Layer layer) {
  image = opaque(std::move(image), layer);
  // Without a profile, the null ends the list of options early.
  const bool has_profile = layer != Layer::alpha && vips_image_get_typeof(image.get(), VIPS_META_ICC_NAME) != 0;
  image = produce([&](VipsImage** out) {
    return vips_thumbnail_image(image.get(), out, static_cast<int>(size.width), "height", static_cast<int>(size.height),
                                "size", VIPS_SIZE_FORCE, has_profile ? "export_profile" : nullptr, "srgb", nullptr);
  });
  image =
      produce([&](VipsImage** out) { return vips_colourspace(image.get(), out, VIPS_INTERPRETATION_sRGB, nullptr); });
  image = produce([&](VipsImage** out) { return vips_cast_uchar(image.get(), out, nullptr); });
  return produce([&](VipsImage** out) {  // from here on it may be read in any order
    *out = vips_image_copy_memory(image.get());
    return 0;
  });
}

std::vector<uint8_t> framed_pixels(std::string_view bytes, const Framing& framing, Layer layer) {
  Image image = open(bytes, load_options(bytes, framing.scaled));
  if (layer == Layer::alpha && vips_image_hasalpha(image.get()) == 0)
    return std::vector<uint8_t>(3 * framing.bucket.area(), 255);
  image = scaled(std::move(image), framing.scaled, layer);
  // Rounding can leave a thumbnail one pixel short, so the edge is repeated.
  image = produce([&](VipsImage** out) {
    return vips_embed(image.get(), out, static_cast<int>(-framing.cut.width), static_cast<int>(-framing.cut.height),
                      static_cast<int>(framing.bucket.width), static_cast<int>(framing.bucket.height), "extend",
                      VIPS_EXTEND_COPY, nullptr);
  });
  if (framing.mirrored)
    image = produce([&](VipsImage** out) { return vips_flip(image.get(), out, VIPS_DIRECTION_HORIZONTAL, nullptr); });
  if (vips_image_get_bands(image.get()) != 3) fail("it has channels other than colour and transparency");

  size_t length = 0;
  const std::unique_ptr<uint8_t, decltype(&g_free)> pixels(
      static_cast<uint8_t*>(vips_image_write_to_memory(image.get(), &length)), &g_free);
  if (!pixels) fail_with_reason();
  return {pixels.get(), pixels.get() + length};
}

class VipsCodec final : public PictureCodec {
  /// All threads share libvips' error text, so what fails runs again, alone, for its reason. Some decoders hold the
  /// whole picture, so a large one runs alone from the start.
  template <class Work>
  auto guarded(std::string_view bytes, const Work& work) const {
    constexpr int64_t most_pixels_in_company = 30'000'000;
    try {
      const std::shared_lock company(mutex_);
      if (bytes.empty() || upright_size(open(bytes)).area() <= most_pixels_in_company) return work();
    } catch (const Error&) {
      std::this_thread::yield();
    }
    const std::unique_lock alone(mutex_);
    vips_error_clear();
    return work();
  }

 public:
  VipsCodec() {
    g_log_set_handler("VIPS", G_LOG_LEVEL_WARNING, [](const char*, GLogLevelFlags, const char*, void*) {}, nullptr);
    if (VIPS_INIT("gesso") != 0) fail_with_reason();
    vips_cache_set_max(0);  // its cache goes by a buffer's address, and would outlive the buffer
  }

  std::optional<Size> measure(std::string_view bytes) const override {
    return guarded({}, [&] { return format_of(bytes) ? std::optional(upright_size(open(bytes))) : std::nullopt; });
  }

  void verify(std::string_view bytes) const override {
    guarded(bytes, [&] { format_of(bytes) == "Jpeg" ? verify_jpeg(bytes) : read_all(bytes, "fail_on=error"); });
  }

  std::vector<uint8_t> decode(std::string_view bytes, const Framing& framing, Layer layer) const override {
    return guarded(bytes, [&] { return framed_pixels(bytes, framing, layer); });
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

 private:
  mutable std::shared_mutex mutex_;
};

}  // namespace
}  // namespace gesso

extern "C" GESSO_API const gesso::PictureCodec* gesso_picture_codec() {
  static const gesso::VipsCodec codec;
  return &codec;
}
