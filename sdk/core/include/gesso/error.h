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

/// Thrown out of a micro-batch by code that has failed and has switched to another way. The host repeats the step.
class GESSO_API Repeat : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Without the advice and the stack trace that LibTorch adds.
GESSO_API std::string first_line(const std::exception& error);

/// Whether nothing can run on the GPU any more in this process. It may wait for the GPU to find out. Never catch such
/// an error for good.
GESSO_API bool ends_the_device(const std::exception& error);

/// Whether LibTorch's allocator, the CUDA runtime or one of its libraries lacks memory. Let such an error through: the
/// host plans again. Since SDK 1.1.
GESSO_API bool is_out_of_memory(const std::exception& error);

/// Throws an `Error`.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace gesso
