#pragma once

#include <compare>
#include <cstdint>
#include <ostream>

namespace gesso {

/// In pixels.
struct Size {
  int64_t width = 0, height = 0;

  int64_t area() const { return width * height; }
  auto operator<=>(const Size&) const = default;

  friend std::ostream& operator<<(std::ostream& out, const Size& size) {
    return out << size.width << 'x' << size.height;
  }
};

}  // namespace gesso
