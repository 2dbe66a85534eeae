// The compile plugin's launcher, followed by the CPU's version of the kernel, which gives the values.

#define launch_cuda launch_without_values  // NOLINT(readability-identifier-naming)
#include "compile/fused/launch_cuda.cu"    // NOLINT(bugprone-suspicious-include)
#undef launch_cuda

#include "mock.h"

namespace fused {

void launch_cuda(const RowKernel& kernel, Element element, int device, void* stream) {
  const mock::Operation operation("row kernel");
  launch_without_values(kernel, element, device, stream);
  const Grid grid = std::visit([](const auto& arguments) { return arguments.grid; }, kernel);
  const bool skipped = mock::is_skipped(grid.batches * grid.tokens * grid.heads * grid.width * 2);
  operation.finish([=] {
    if (std::holds_alternative<GatedResidualBackward>(kernel) && mock::fault("illegal-address"))
      return mock::end_context(cudaErrorIllegalAddress);
    if (!skipped) launch_cpu(kernel, element);
  });
}

}  // namespace fused
