#pragma once

#include <gesso/api.h>

namespace gesso {

/// Where the device is a CPU or a trace, its memory and the host's are one kind of tensor, counted apart. While this
/// lives, what its thread allocates is the host's.
class GESSO_API OnHost {
 public:
  OnHost();
  ~OnHost();
  OnHost(const OnHost&) = delete;
  OnHost& operator=(const OnHost&) = delete;

  static bool active();
};

}  // namespace gesso
