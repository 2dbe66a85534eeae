#include "files/text_file.h"

#include <boost/algorithm/string/replace.hpp>
#include <boost/locale/utf.hpp>
#include <gesso/error.h>

#include <algorithm>
#include <array>
#include <optional>

#include "files/mapped_file.h"

namespace gesso {
namespace {

namespace utf = boost::locale::utf;

constexpr size_t largest_text = size_t{1} << 20;

template <class Unit>
std::string to_utf8(std::basic_string_view<Unit> units, const fs::path& file) {
  std::string text;
  for (auto next = units.begin(); next != units.end();) {
    const auto offset = (next - units.begin()) * sizeof(Unit);
    const utf::code_point point = utf::utf_traits<Unit>::decode(next, units.end());
    if (point == utf::illegal || point == utf::incomplete || point == 0) {
      fail(file.string(), " is not ", sizeof(Unit) == 1 ? "UTF-8" : "UTF-16", " text at byte ", offset,
           ". Save it as UTF-8.");
    }
    if (point != 0xfeff) utf::utf_traits<char>::encode(point, std::back_inserter(text));
  }
  return text;
}

/// For UTF-16, which byte of each pair is the high one. Without a mark, the zeros in spaces and Latin letters tell.
std::optional<size_t> high_byte(std::string_view bytes) {
  if (bytes.size() % 2 != 0) return std::nullopt;
  if (bytes.starts_with("\xff\xfe")) return 1;
  if (bytes.starts_with("\xfe\xff")) return 0;
  std::array<size_t, 2> zeros{};
  for (size_t i = 0; i < bytes.size(); ++i) zeros[i % 2] += bytes[i] == 0 ? 1 : 0;
  if (8 * std::ranges::max(zeros) <= bytes.size()) return std::nullopt;
  return zeros[1] > zeros[0] ? 1 : 0;
}

}  // namespace

std::string read_text(const fs::path& file) {
  const MappedFile mapped(file);
  const std::string_view bytes = mapped.bytes();
  if (bytes.size() > largest_text)
    fail(file.string(), " is larger than 1 MiB, so it is not a caption or a config. Check the path.");

  std::string text;
  if (const auto high = high_byte(bytes)) {
    std::u16string units;
    for (size_t i = 0; i < bytes.size(); i += 2) {
      units += static_cast<char16_t>(static_cast<uint8_t>(bytes[i + *high]) << 8 |
                                     static_cast<uint8_t>(bytes[i + 1 - *high]));
    }
    text = to_utf8(std::u16string_view(units), file);
  } else {
    text = to_utf8(bytes, file);
  }
  boost::replace_all(text, "\r\n", "\n");
  std::ranges::replace(text, '\r', '\n');
  return text;
}

}  // namespace gesso
