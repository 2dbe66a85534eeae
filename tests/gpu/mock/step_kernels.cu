// The optimizers' launcher, followed by the CPU's version of the kernel, which gives the values.

#define launch_cuda launch_without_values  // NOLINT(readability-identifier-naming)
#include "optimizers/launch_cuda.cu"       // NOLINT(bugprone-suspicious-include)
#undef launch_cuda

#include "mock.h"

namespace optimizers {

void launch_cuda(const StepKernel& kernel, const Pass& pass, int device, void* stream) {
  const mock::Operation operation("step kernel");
  launch_without_values(kernel, pass, device, stream);
  if (mock::fault("wrong-step") || mock::is_skipped(pass.blocks * block_size * 2)) return;
  operation.finish([=] { launch_cpu(kernel, pass); });
  mock::count_optimizer_launch();
}

}  // namespace optimizers
