#include "ptx.h"
// In this order.
#include "compile/fused/tiles_cuda.cu"  // NOLINT(bugprone-suspicious-include)

void fused::tiles::launch_cpu(const Kernel& kernel, Element element) { launch_cuda(kernel, element, 0, nullptr); }
