// The optimizers' launcher, followed by the CPU's version of the kernel, which gives the values.

#define launch_cuda launch_without_values  // NOLINT(readability-identifier-naming)
#include "optimizers/launch_cuda.cu"       // NOLINT(bugprone-suspicious-include)
#undef launch_cuda

#include "mock.h"

namespace optimizers {
namespace {

/// At most: the gradient is read, and the value and each state are read and written in fp32.
int64_t bytes_for_a_value(const StepKernel& kernel) {
  int64_t bytes = 12;
  for (const char* name : std::visit([](const auto& one) { return one.state_names; }, kernel))
    bytes += name != nullptr ? 8 : 0;
  return bytes;
}

}  // namespace

void launch_cuda(const StepKernel& kernel, const Pass& pass, int device, void* stream) {
  mock::Operation operation("step kernel");
  operation.costs = {{"optimizer", bytes_for_a_value(kernel) * pass.blocks * block_size}};
  launch_without_values(kernel, pass, device, stream);
  if (mock::fault("wrong-step")) return;
  if (mock::is_skipped(pass.blocks * block_size * 2)) return operation.finish([] {});
  operation.finish([=] {
    launch_cpu(kernel, pass);
    mock::count_optimizer_work();
  });
  mock::count_optimizer_launch();
}

}  // namespace optimizers
