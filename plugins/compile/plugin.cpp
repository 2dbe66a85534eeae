#include <gesso/log.h>
#include <gesso/plugin.h>
#include <gesso/strategy.h>

#include "fused/fused.h"

namespace {

using namespace gesso;

class Eager final : public Strategy {
 public:
  std::string summary() const override { return "Plain ATen: the definition of every op"; }
  int priority() const override { return 0; }
  std::vector<Kernel> kernels(at::DeviceType /*device*/, const Options& /*options*/) const override { return {}; }
};

class Fused final : public Strategy {
 public:
  std::string summary() const override { return "Hand-written kernels that read each tensor once and save little"; }
  int priority() const override { return 10; }

  std::vector<Kernel> kernels(at::DeviceType device, const Options& /*options*/) const override {
    if (device == at::kCUDA && !fused::has_cuda_kernels) {
      log::warn("This Gesso was built without nvcc, so norms, rotations and gates run as plain ATen on the GPU.");
      return {make_kernel("fused", fused::linear)};
    }
    return {make_kernel("fused", fused::linear), make_kernel("fused", fused::norm_modulate),
            make_kernel("fused", fused::norm_rope), make_kernel("fused", fused::gated_residual)};
  }
};

}  // namespace

GESSO_PLUGIN("compile", GESSO_VERSION, "compile:eager compile:fused") {
  registry.add("eager", std::make_unique<Eager>());
  registry.add("fused", std::make_unique<Fused>());
}
