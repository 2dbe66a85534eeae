#include <gesso/error.h>

#include <algorithm>
#include <array>

namespace gesso {

std::string first_line(const std::exception& error) {
  const std::string what = error.what();
  return what.substr(0, what.find('\n'));
}

bool ends_the_device(const std::exception& error) {
  const std::string what = first_line(error);
  return std::ranges::any_of(std::array{"illegal memory access", "illegal instruction", "misaligned address",
                                        "launch failure", "device-side assert", "launch timed out"},
                             [&](const char* words) { return what.find(words) != std::string::npos; });
}

}  // namespace gesso
