#include "optimizers/launch_cuda.cu"  // NOLINT(bugprone-suspicious-include)

void optimizers::launch_cpu(const StepKernel& kernel, const Pass& pass) { launch_cuda(kernel, pass, 0, nullptr); }
