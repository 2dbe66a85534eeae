#pragma once

#include <gesso/api.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace gesso {

/// Prints the arguments one after another.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return std::move(text).str();
}

/// A message for the user. It names the thing, what was expected, what came, and the way out.
/// Before training starts the program answers it with exit status 2.
class GESSO_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace gesso
