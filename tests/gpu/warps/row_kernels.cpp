#include "compile/fused/launch_cuda.cu"  // NOLINT(bugprone-suspicious-include)

void fused::launch_cpu(const RowKernel& kernel, Element element) { launch_cuda(kernel, element, 0, nullptr); }
