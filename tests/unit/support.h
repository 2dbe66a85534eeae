#pragma once

#include <gesso/strategy.h>

#include "config/components.h"
#include "config/schema.h"
#include "memory/device.h"
#include "plugins/catalog.h"

// LibTorch has a CHECK of its own.
#undef CHECK
#include <doctest/doctest.h>

namespace gesso::test {

/// GESSO_TEST_DEVICE, or the CPU.
inline Device device() {
  const char* name = std::getenv("GESSO_TEST_DEVICE");
  const Device chosen(name != nullptr ? name : "cpu");
  chosen.activate();
  return chosen;
}

inline const Strategy& strategy(const std::string& name) {
  static Catalog catalog({}, {}, host_options);
  return dynamic_cast<const Strategy&>(catalog.get(kind::compile, name));
}

/// With `tensor_cores` a CPU passes for a GPU that has them, and so runs its versions of those kernels.
inline std::vector<Kernel> kernels_of(const std::string& name, const std::map<std::string, Value>& changes = {},
                                      at::ScalarType type = at::kFloat, bool tensor_cores = false) {
  Options options = default_options(strategy(name));
  for (const auto& [key, value] : changes) options.set(key, value);
  Platform platform = device().platform(type, {});
  if (tensor_cores && platform.device.is_cpu()) platform.capability = 80;
  return strategy(name).kernels(platform, options);
}

inline double relative_error(const Tensor& actual, const Tensor& expected) {
  return ((actual - expected).norm() / expected.norm()).item<double>();
}

}  // namespace gesso::test
