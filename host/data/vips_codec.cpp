// The module pictures.so.

#include <fontconfig/fontconfig.h>
#include <gesso/error.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "data/image_codec.h"
#include "data/vips_image.h"
#include "data/vips_masks.h"

namespace gesso {
namespace {

/// Returns whether it is grey or RGB in 8 or 16 bits, with or without alpha.
bool read_all(std::string_view bytes, const std::string& options) {
  const VipsPointer image = open_image(bytes, "access=sequential," + options);
  if (vips_image_get_bands(image.get()) >
      (vips_image_get_interpretation(image.get()) == VIPS_INTERPRETATION_CMYK ? 5 : 4))
    fail("it has channels other than colour and transparency");
  double mean = 0;
  if (vips_avg(image.get(), &mean, nullptr) != 0) fail_with_reason();
  if (!std::isfinite(mean)) fail("it has pixels that are not finite");
  const VipsInterpretation space = vips_image_get_interpretation(image.get());
  const bool in_colour = vips_image_get_bands(image.get()) > 2;
  if (vips_image_get_format(image.get()) == VIPS_FORMAT_USHORT)
    return space == (in_colour ? VIPS_INTERPRETATION_RGB16 : VIPS_INTERPRETATION_GREY16);
  return vips_image_get_format(image.get()) == VIPS_FORMAT_UCHAR &&
         space == (in_colour ? VIPS_INTERPRETATION_sRGB : VIPS_INTERPRETATION_B_W);
}

/// libjpeg only warns of data that is cut or corrupt, and goes on with grey. It also warns of quirks that lose nothing.
bool read_jpeg(std::string_view bytes) {
  const Size size = upright_size(bytes);
  const std::string shrink = std::min(size.width, size.height) < 8 ? "" : "shrink=8,";  // libvips aborts at no pixels
  try {
    return read_all(bytes, shrink + "fail_on=warning");
  } catch (const Error& error) {
    const std::string_view reason = error.what();
    if (std::ranges::none_of(std::array{"extraneous bytes", "Invalid SOS parameters", "unknown JFIF", "Unknown Adobe"},
                             [&](const char* quirk) { return reason.find(quirk) != std::string::npos; }))
      throw;
    return read_all(bytes, shrink + "fail_on=error");
  }
}

/// A converter that changes the pixels' kind may leave the old profile, whose header says what it is for.
bool suits_its_profile(const VipsPointer& image) {
  const void* profile = nullptr;
  size_t length = 0;
  if (vips_image_get_blob(image.get(), VIPS_META_ICC_NAME, &profile, &length) != 0 || length < 20) return false;
  const std::string_view kind(static_cast<const char*>(profile) + 16, 4);
  if (vips_image_get_interpretation(image.get()) == VIPS_INTERPRETATION_CMYK) return kind == "CMYK";
  return vips_image_get_bands(image.get()) < 3 ? kind == "GRAY" : kind != "GRAY" && kind != "CMYK";
}

bool has_profile(const VipsPointer& image) { return vips_image_get_typeof(image.get(), VIPS_META_ICC_NAME) != 0; }

VipsPointer without_profile(const VipsPointer& image) {
  VipsPointer bare = with_own_metadata(image);
  vips_image_remove(bare.get(), VIPS_META_ICC_NAME);
  return bare;
}

/// Scaling multiplies by alpha, which would blacken the transparent parts, so the layer is chosen first.
VipsPointer opaque(VipsPointer image, Layer layer) {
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
  const int64_t width = format_of(bytes) == "Jpeg" ? upright_size(bytes).width : 0;
  while (shrink < 8 && width >= 3 * shrink * wanted.width) shrink *= 2;
  return concat("access=sequential,fail_on=error", shrink > 1 ? concat(",shrink=", shrink) : "");
}

VipsPointer scaled(VipsPointer image, Size size, Layer layer) {
  image = opaque(std::move(image), layer);
  // Without a profile, the null ends the list of options early.
  const bool converts = layer != Layer::alpha && has_profile(image);
  image = produce([&](VipsImage** out) {
    return vips_thumbnail_image(image.get(), out, static_cast<int>(size.width), "height", static_cast<int>(size.height),
                                "size", VIPS_SIZE_FORCE, converts ? "export_profile" : nullptr, "srgb", nullptr);
  });
  image =
      produce([&](VipsImage** out) { return vips_colourspace(image.get(), out, VIPS_INTERPRETATION_sRGB, nullptr); });
  image = produce([&](VipsImage** out) { return vips_cast_uchar(image.get(), out, nullptr); });
  return produce([&](VipsImage** out) {  // from here on it may be read in any order
    *out = vips_image_copy_memory(image.get());
    return 0;
  });
}

/// Viewers pass over a profile that does not suit the pixels, or cannot be applied.
VipsPointer scaled_layer(std::string_view bytes, Size size, Layer layer) {
  if (layer == Layer::mask) return scaled(open_mask(bytes), size, layer);
  const std::string options = load_options(bytes, size);
  VipsPointer image = open_image(bytes, options);
  if (!has_profile(image)) return scaled(std::move(image), size, layer);
  try {
    if (suits_its_profile(image)) return scaled(std::move(image), size, layer);
  } catch (const Error&) {
    vips_error_clear();  // if the fault is in the pixels, it comes again
  }
  return scaled(without_profile(open_image(bytes, options)), size, layer);
}

std::vector<uint8_t> bytes_of(const VipsPointer& image) {
  size_t length = 0;
  const std::unique_ptr<uint8_t, decltype(&g_free)> pixels(
      static_cast<uint8_t*>(vips_image_write_to_memory(image.get(), &length)), &g_free);
  if (!pixels) fail_with_reason();
  return {pixels.get(), pixels.get() + length};
}

std::vector<uint8_t> framed_pixels(std::string_view bytes, const Framing& framing, Layer layer) {
  if (layer == Layer::alpha && vips_image_hasalpha(open_image(bytes).get()) == 0)
    return std::vector<uint8_t>(3 * framing.bucket.area(), 255);
  VipsPointer image = scaled_layer(bytes, framing.scaled, layer);
  // Rounding can leave a thumbnail one pixel short, so the edge is repeated.
  image = produce([&](VipsImage** out) {
    return vips_embed(image.get(), out, static_cast<int>(-framing.cut.width), static_cast<int>(-framing.cut.height),
                      static_cast<int>(framing.bucket.width), static_cast<int>(framing.bucket.height), "extend",
                      VIPS_EXTEND_COPY, nullptr);
  });
  if (framing.mirrored)
    image = produce([&](VipsImage** out) { return vips_flip(image.get(), out, VIPS_DIRECTION_HORIZONTAL, nullptr); });
  if (vips_image_get_bands(image.get()) != 3) fail("it has channels other than colour and transparency");
  return bytes_of(image);
}

/// libvips reads Pango's markup, which must be UTF-8 without control characters.
std::string as_markup(std::string text) {
  std::ranges::replace_if(text, [](unsigned char letter) { return letter != '\n' && std::iscntrl(letter) != 0; }, ' ');
  using Owned = std::unique_ptr<char, decltype(&g_free)>;
  const Owned valid(g_utf8_make_valid(text.c_str(), -1), &g_free);
  return Owned(g_markup_escape_text(valid.get(), -1), &g_free).get();
}

VipsPointer lettering(const std::string& text, int64_t height, int64_t width) {
  // Without a font, Pango gives boxes of any size.
  if (const FcFontSet* fonts = FcConfigGetFonts(nullptr, FcSetSystem); fonts == nullptr || fonts->nfont == 0) {
    fail(
        "This machine has no font for the labels. Install one, as with `apt install fonts-dejavu-core`, or put a "
        ".ttf file into ~/.local/share/fonts.");
  }
  const VipsPointer image = produce([&](VipsImage** out) {
    return vips_text(out, as_markup(text).c_str(), "font", concat("sans ", height).c_str(), "dpi", 72, "width",
                     static_cast<int>(width),
#if VIPS_MINOR_VERSION >= 14
                     "wrap", VIPS_TEXT_WRAP_WORD_CHAR,
#endif
                     nullptr);
  });
  return produce([&](VipsImage** out) {  // a word that cannot be broken may be wider
    return vips_crop(image.get(), out, 0, 0, std::min(image->Xsize, static_cast<int>(width)), image->Ysize, nullptr);
  });
}

class VipsCodec final : public ImageCodec {
  /// All threads share libvips' error text, so what fails runs again, alone, for its reason. Some decoders hold the
  /// whole image, so a large one runs alone from the start.
  template <class Work>
  auto guarded(std::string_view bytes, const Work& work) const {
    constexpr int64_t most_pixels_in_company = 30'000'000;
    try {
      const std::shared_lock company(mutex_);
      if (bytes.empty() || upright_size(bytes).area() <= most_pixels_in_company) return work();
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
    return guarded({}, [&] { return format_of(bytes) ? std::optional(upright_size(bytes)) : std::nullopt; });
  }

  void verify(std::string_view bytes) const override {
    guarded(bytes, [&] {
      const bool usual = format_of(bytes) == "Jpeg" ? read_jpeg(bytes) : read_all(bytes, "fail_on=error");
      constexpr Size trial{.width = 32, .height = 32};
      if (!usual) framed_pixels(bytes, {.scaled = trial, .bucket = trial}, Layer::on_white);
    });
  }

  MaskTraits survey(std::string_view bytes, Layer layer) const override {
    return guarded(bytes, [&] { return survey_mask(bytes, layer); });
  }

  std::vector<uint8_t> decode(std::string_view bytes, const Framing& framing, Layer layer) const override {
    return guarded(bytes, [&] { return framed_pixels(bytes, framing, layer); });
  }

  std::string encode_png(const uint8_t* rgb, Size size) const override {
    const VipsPointer image = produce([&](VipsImage** out) {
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

  Lettering letter(const std::string& text, int64_t height, int64_t width) const override {
    return guarded({}, [&] {
      const VipsPointer image = lettering(text, height, width);
      return Lettering{{image->Xsize, image->Ysize}, bytes_of(image)};
    });
  }

 private:
  mutable std::shared_mutex mutex_;
};

}  // namespace
}  // namespace gesso

extern "C" GESSO_API const gesso::ImageCodec* gesso_picture_codec() {
  static const gesso::VipsCodec codec;
  return &codec;
}
