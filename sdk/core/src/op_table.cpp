#include <gesso/runtime/op_table.h>

#include <utility>

namespace gesso {
namespace {

std::vector<Kernel>& active() {
  static std::vector<Kernel> kernels;
  return kernels;
}

}  // namespace

ActiveKernels::ActiveKernels(std::vector<Kernel> kernels) : previous_(std::exchange(active(), std::move(kernels))) {}

ActiveKernels::~ActiveKernels() { active() = std::move(previous_); }

Tensor ops::run_kernel(std::string_view name, const void* op) {
  for (const Kernel& kernel : active()) {
    if (kernel.op != name) continue;
    if (Tensor result = kernel.fast(op); result.defined()) return result;
  }
  return {};
}

}  // namespace gesso
