#pragma once

#include <gesso/tensor.h>

#include "memory/device.h"
#include "plugins/catalog.h"

/// `gesso check-plugin`: whether components keep the promises that the SDK's headers ask of them.
namespace gesso::conformance {

/// Runs checks, and prints a line for each.
class Suite {
 public:
  Suite(Catalog& catalog, std::string device_name);
  /// Deletes the folder, unless a check has failed.
  ~Suite();
  Suite(const Suite&) = delete;
  Suite& operator=(const Suite&) = delete;

  Catalog& catalog() const { return catalog_; }
  const std::string& device_name() const { return device_name_; }
  const Device& device() const { return device_; }
  /// For the checks' files.
  const fs::path& folder() const { return folder_; }

  /// `test` throws if the claim does not hold. Returns whether it does.
  bool check(const std::string& claim, const std::function<void()>& test);
  static void skip(const std::string& claim, const std::string& reason);

  int64_t checks() const { return checks_; }
  int64_t failures() const { return failures_; }

 private:
  Catalog& catalog_;
  std::string device_name_;
  Device device_;
  fs::path folder_;
  int64_t checks_ = 0, failures_ = 0;
};

/// The difference that another order of fp32 sums may make, as a relative L2 error.
inline constexpr double rounding = 1e-4;

/// Throws unless the two have one shape, and a relative L2 error of at most `limit`. `what` names them.
void require_close(const std::string& what, const Tensor& actual, const Tensor& expected, double limit);

/// All values in a row, in fp32.
Tensor joined(const TensorMap& tensors);

}  // namespace gesso::conformance
