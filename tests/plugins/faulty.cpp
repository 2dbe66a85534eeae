// A compile strategy whose kernels are all wrong, each in another way.

#include <gesso/ops.h>
#include <gesso/plugin.h>
#include <gesso/strategy.h>

namespace {

using namespace gesso;

Tensor wrong_value(const ops::NormModulate& op) { return op.plain() * 1.001; }

Tensor wrong_gradient(const ops::GatedResidual& op) {
  const Tensor y = op.plain();
  return 2 * y - y.detach();
}

Tensor no_plan(const ops::Attention& /*op*/) { throw std::runtime_error("No execution plans support the graph"); }

class Faulty final : public Strategy {
 public:
  std::string summary() const override { return "Kernels that must never be used"; }
  int priority() const override { return 0; }

  std::vector<Kernel> kernels(at::DeviceType /*device*/, const Options& /*options*/) const override {
    return {make_kernel("faulty", wrong_value), make_kernel("faulty", wrong_gradient), make_kernel("faulty", no_plan)};
  }
};

}  // namespace

GESSO_PLUGIN("faulty", "1.0.0", "compile:faulty") { registry.add("faulty", std::make_unique<Faulty>()); }
