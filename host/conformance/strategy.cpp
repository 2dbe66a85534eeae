#include "config/components.h"
#include "conformance/checks.h"
#include "conformance/miniature.h"
#include "conformance/rehearsal.h"

namespace gesso::conformance {
namespace {

constexpr uint64_t trials = 12;

void require_agreement(const std::vector<Kernel>& kernels, at::TensorOptions compute) {
  std::string faults;
  for (const Kernel& kernel : kernels) {
    if (const auto fault = try_kernel(kernel, compute, trials).fault)
      faults += concat("The ", name_of(kernel), ": ", *fault, ".\n");
  }
  if (!faults.empty()) fail(faults);
}

}  // namespace

void check_strategy(Suite& suite, const std::string& name) {
  const auto& strategy = dynamic_cast<const Strategy&>(suite.catalog().get(kind::compile, name));
  const Options options = default_options(strategy);
  const Device& device = suite.device();
  const auto platform = [&](at::ScalarType type) { return device.platform(type, suite.folder() / "cache"); };
  if (const std::string obstacle = strategy.traits(platform(at::kFloat), options).obstacle; !obstacle.empty())
    return Suite::skip("the other checks", obstacle);

  for (const at::ScalarType type : {at::kFloat, device.get().is_cpu() ? at::kBFloat16 : device.compute_type({})}) {
    suite.check(concat("its kernels agree with the plain ops in ", name_of(type)), [&] {
      require_agreement(strategy.kernels(platform(type), options), at::device(device.get()).dtype(type));
    });
  }
  on_any_miniature(suite, [&](Miniature& miniature) {
    const auto gradients = [&](const Json& settings) {
      return joined(Rehearsal(miniature.config(settings)).disturb().gradients());
    };
    suite.check("it trains that as plain ATen does", [&] {
      const Tensor plain = gradients(miniature.plain());
      require_close("The gradients", gradients({{"compile.name", name}}), plain, rounding);
    });
  });
}

}  // namespace gesso::conformance
