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

inline std::vector<Kernel> kernels_of(const std::string& name, const std::map<std::string, Value>& changes = {}) {
  static Catalog catalog({}, {}, host_options);
  const auto& strategy = dynamic_cast<const Strategy&>(catalog.get(kind::compile, name));
  Options options = default_options(strategy);
  for (const auto& [key, value] : changes) options.set(key, value);
  return strategy.kernels(device().platform(at::kFloat, {}), options);
}

inline double relative_error(const Tensor& actual, const Tensor& expected) {
  return ((actual - expected).norm() / expected.norm()).item<double>();
}

}  // namespace gesso::test
