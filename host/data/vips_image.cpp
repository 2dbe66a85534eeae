#include "data/vips_image.h"

#include <gesso/error.h>

#include <array>
#include <sstream>

#include "data/bitmaps.h"
#include "data/exif_chunk.h"

namespace gesso {
namespace {

bool is_netpbm(std::string_view bytes) {
  return bytes.size() > 2 && bytes[0] == 'P' && (bytes[1] == '5' || bytes[1] == '6') && g_ascii_isspace(bytes[2]);
}

VipsPointer as_grey_or_rgb(const VipsPointer& image) {
  const bool deep = vips_image_get_format(image.get()) == VIPS_FORMAT_USHORT;
  const VipsInterpretation grey = deep ? VIPS_INTERPRETATION_GREY16 : VIPS_INTERPRETATION_B_W;
  const VipsInterpretation rgb = deep ? VIPS_INTERPRETATION_RGB16 : VIPS_INTERPRETATION_sRGB;
  return produce([&](VipsImage** out) {
    return vips_copy(image.get(), out, "interpretation", vips_image_get_bands(image.get()) < 3 ? grey : rgb, nullptr);
  });
}

/// libvips takes the inks, or the luma and chroma, of a JPEG 2000 file for red, green and blue.
void check_jp2_colours(std::string_view bytes) {
  constexpr std::string_view named_space("colr\1\0\0\0\0\0", 10);
  constexpr char srgb = 16;
  constexpr char grey = 17;
  const std::string_view start = bytes.substr(0, 512);
  const size_t at = start.find(named_space);
  const std::string_view space = at == std::string_view::npos ? "" : start.substr(at + named_space.size(), 1);
  if (!space.empty() && space[0] != srgb && space[0] != grey)
    fail("it is JPEG 2000 in neither RGB nor grey; save it as PNG");
}

VipsPointer open_bitmap(std::string_view bytes) {
  Bitmap bitmap = read_bitmap(bytes);
  const VipsPointer image = produce([&](VipsImage** out) {
    *out = vips_image_new_from_memory(bitmap.rows.get(), bitmap.size.area() * bitmap.bands,
                                      static_cast<int>(bitmap.size.width), static_cast<int>(bitmap.size.height),
                                      bitmap.bands, VIPS_FORMAT_UCHAR);
    return 0;
  });
  g_object_set_data_full(G_OBJECT(image.get()), "rows", bitmap.rows.release(), bitmap.rows.get_deleter());
  return as_grey_or_rgb(image);
}

/// libvips' own loader takes a broken header for an image of one pixel, and does not scale to the header's white.
VipsPointer open_netpbm(std::string_view bytes) {
  std::istringstream header{std::string(bytes.substr(2, 4096))};
  std::array<int, 3> numbers{};
  for (int& number : numbers) {
    while ((header >> std::ws).peek() == '#') header.ignore(std::ssize(bytes), '\n');
    if (!(header >> number) || number < 1 || number > 65535) fail("it is damaged (in its header)");
  }
  const int width = numbers[0];
  const int height = numbers[1];
  const int white = numbers[2];
  if (!g_ascii_isspace(header.get())) fail("it is damaged (in its header)");
  const std::string_view rows = bytes.substr(2 + header.tellg());
  const int bands = bytes[1] == '5' ? 1 : 3;
  VipsPointer image = produce([&](VipsImage** out) {
    *out = vips_image_new_from_memory(rows.data(), rows.size(), width, height, bands,
                                      white > 255 ? VIPS_FORMAT_USHORT : VIPS_FORMAT_UCHAR);
    return 0;
  });
  image = as_grey_or_rgb(image);
  if (white > 255) image = produce([&](VipsImage** out) { return vips_byteswap(image.get(), out, nullptr); });
  if (white == most_alpha(image)) return image;
  const VipsPointer full =
      produce([&](VipsImage** out) { return vips_linear1(image.get(), out, most_alpha(image) / white, 0.5, nullptr); });
  return produce(
      [&](VipsImage** out) { return vips_cast(full.get(), out, vips_image_get_format(image.get()), nullptr); });
}

}  // namespace

void fail_with_reason() {
  const std::string reason = vips_error_buffer();
  vips_error_clear();
  fail("it is damaged (", reason.substr(0, reason.find('\n')), ")");
}

// libvips also reads PDF, SVG and whatever ImageMagick does, which are not photographs.
std::optional<std::string_view> format_of(std::string_view bytes) {
  static constexpr std::array formats{"Jpeg", "Png", "Spng", "Webp", "Tiff", "Heif", "Jxl", "Nsgif", "Jp2k"};
  if (bitmap_size(bytes)) return "Bitmap";
  if (is_netpbm(bytes)) return "Ppm";
  const char* found = bytes.empty() ? nullptr : vips_foreign_find_load_buffer(bytes.data(), bytes.size());
  vips_error_clear();
  const std::string_view loader = found != nullptr ? found : "";
  if (loader.starts_with("VipsForeignLoadJp2k")) check_jp2_colours(bytes);
  for (const char* format : formats) {
    if (loader.starts_with(concat("VipsForeignLoad", format))) return format;
  }
  if (bytes.starts_with("\xff\x0a") || bytes.substr(0, 8).ends_with("JXL "))
    fail("it is JPEG XL, which this system's libvips cannot read; convert it, or use Gesso's package");
  return std::nullopt;
}

Size upright_size(std::string_view bytes) {
  if (const auto size = bitmap_size(bytes)) return *size;
  const VipsPointer image = open_image(bytes, "fail_on=error");
  const Size stored{.width = vips_image_get_width(image.get()), .height = vips_image_get_height(image.get())};
  return vips_image_get_orientation_swap(image.get()) != 0 ? Size{.width = stored.height, .height = stored.width}
                                                           : stored;
}

VipsPointer open_image(std::string_view bytes, const std::string& options) {
  if (bitmap_size(bytes)) return open_bitmap(bytes);
  if (is_netpbm(bytes)) return open_netpbm(bytes);
  VipsPointer image = produce([&](VipsImage** out) {
    *out = vips_image_new_from_buffer(bytes.data(), bytes.size(), options.c_str(), nullptr);
    return 0;
  });
  if (const auto orientation = orientation_in_chunk(bytes)) {
    image = with_own_metadata(image);
    vips_image_set_int(image.get(), VIPS_META_ORIENTATION, *orientation);
  }
  return image;
}

VipsPointer with_own_metadata(const VipsPointer& image) {
  return produce([&](VipsImage** out) { return vips_copy(image.get(), out, nullptr); });
}

double most_alpha(const VipsPointer& image) {
  switch (vips_image_get_interpretation(image.get())) {
    case VIPS_INTERPRETATION_GREY16:
    case VIPS_INTERPRETATION_RGB16: return 65535;
    case VIPS_INTERPRETATION_scRGB: return 1;
    default: return 255;
  }
}

}  // namespace gesso
