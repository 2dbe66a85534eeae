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

/// Thrown out of a pass by code that has failed and has switched to another way. The host repeats the update.
class GESSO_API Repeat : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Without the advice and the stack trace that LibTorch adds.
GESSO_API std::string first_line(const std::exception& error);

/// Whether it is one of the CUDA errors after which nothing can run in this process. Never catch one for good.
GESSO_API bool ends_the_device(const std::exception& error);

/// Throws an `Error`.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace gesso
