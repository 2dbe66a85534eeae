#include "data/bitmaps.h"

#include <gesso/error.h>
#include <stb/stb_image.h>

#include <algorithm>
#include <cstdlib>

namespace gesso {
namespace {

/// They are decoded whole, so the limit is lower than for other formats.
constexpr int64_t most_bitmap_pixels = 100'000'000;
/// TGA's longest run.
constexpr int64_t most_pixels_a_byte = 64;

/// stb_image goes on with zeros past a file's end, so that is noticed here.
struct Input {
  std::string_view rest;
  const char* buffer = nullptr;  ///< its own, which need not be filled; any other is for a row that it needs whole
  bool ran_out = false;
};

constexpr stbi_io_callbacks callbacks{.read =
                                          [](void* own, char* target, int wanted) {
                                            Input& input = *static_cast<Input*>(own);
                                            if (input.buffer == nullptr) input.buffer = target;
                                            const auto count = static_cast<int>(input.rest.copy(target, wanted));
                                            input.rest.remove_prefix(count);
                                            input.ran_out |= count < (target == input.buffer ? 1 : wanted);
                                            return count;
                                          },
                                      .skip =
                                          [](void* own, int count) {
                                            std::string_view& rest = static_cast<Input*>(own)->rest;
                                            rest.remove_prefix(std::min<size_t>(count, rest.size()));
                                          },
                                      .eof = [](void* own) { return static_cast<Input*>(own)->rest.empty() ? 1 : 0; }};

bool is_bmp(std::string_view bytes) {
  return bytes.size() > 18 && bytes.starts_with("BM") && bytes.substr(15, 3) == std::string_view("\0\0\0", 3);
}

/// TGA has no mark. This keeps all other formats from stb_image, which then checks the rest of the header.
bool may_be_tga(std::string_view bytes) {
  return bytes.size() > 18 && (bytes[1] == 0 || bytes[1] == 1) &&
         std::string_view("\1\2\3\11\12\13").find(bytes[2]) != std::string_view::npos;
}

[[noreturn]] void fail_as_unread() {
  fail("it is damaged, or a rare kind of BMP or TGA, such as a compressed BMP; save it as PNG");
}

}  // namespace

std::optional<Size> bitmap_size(std::string_view bytes) {
  if (!is_bmp(bytes) && !may_be_tga(bytes)) return std::nullopt;
  Input input{.rest = bytes};
  int width = 0;
  int height = 0;  // negative if the top row comes first
  if (stbi_info_from_callbacks(&callbacks, &input, &width, &height, nullptr) != 0 && width > 0 && height != 0)
    return Size{.width = width, .height = std::abs(int64_t{height})};
  if (is_bmp(bytes)) fail_as_unread();
  return std::nullopt;
}

Bitmap read_bitmap(std::string_view bytes) {
  const Size size = bitmap_size(bytes).value();
  if (size.area() > most_pixels_a_byte * std::ssize(bytes)) fail("it is damaged (cut short)");
  if (size.area() > most_bitmap_pixels)
    fail("the limit for BMP and TGA is ", most_bitmap_pixels / 1'000'000, " megapixels; save it as PNG");
  Input input{.rest = bytes};
  int width = 0;
  int height = 0;
  Bitmap bitmap{.size = size, .rows = {nullptr, &stbi_image_free}};
  bitmap.rows.reset(stbi_load_from_callbacks(&callbacks, &input, &width, &height, &bitmap.bands, 0));
  if (input.ran_out) fail("it is damaged (cut short)");
  if (!bitmap.rows || width != size.width || height != size.height) fail_as_unread();
  return bitmap;
}

}  // namespace gesso
