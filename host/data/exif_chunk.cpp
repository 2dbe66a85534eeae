#include "data/exif_chunk.h"

#include <boost/endian/conversion.hpp>
#include <libexif/exif-data.h>

#include <memory>
#include <string>

namespace gesso {
namespace {

using namespace std::string_view_literals;

const unsigned char* as_bytes(std::string_view text) { return reinterpret_cast<const unsigned char*>(text.data()); }

/// A chunk starts with its length and name in PNG, and with its name and length in WebP.
std::string_view exif_chunk(std::string_view bytes) {
  const bool png = bytes.starts_with("\x89PNG");
  if (!png && !(bytes.starts_with("RIFF") && bytes.substr(0, 12).ends_with("WEBP"))) return {};
  for (size_t at = png ? 8 : 12; at + 8 <= bytes.size();) {
    const std::string_view name = bytes.substr(png ? at + 4 : at, 4);
    const size_t size = png ? boost::endian::load_big_u32(as_bytes(bytes) + at)
                            : boost::endian::load_little_u32(as_bytes(bytes) + at + 4);
    if (name == (png ? "eXIf" : "EXIF")) return bytes.substr(at + 8, size);
    if (name == "IDAT") break;
    at += 8 + size + (png ? 4 : size % 2);
  }
  return {};
}

}  // namespace

std::optional<int> orientation_in_chunk(std::string_view bytes) {
  constexpr std::string_view header = "Exif\0\0"sv;
  constexpr size_t largest = 1 << 16;
  const std::string_view chunk = exif_chunk(bytes).substr(0, largest);
  if (chunk.empty()) return std::nullopt;
  const std::string block = std::string(chunk.starts_with(header) ? "" : header).append(chunk);
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(
      exif_data_new_from_data(as_bytes(block), block.size()), &exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return std::nullopt;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return orientation >= 1 && orientation <= 8 ? std::optional(orientation) : std::nullopt;
}

}  // namespace gesso
