#include <ATen/DeviceAccelerator.h>
#include <c10/util/ScopeExit.h>
#include <gesso/error.h>
#include <gesso/log.h>
#include <gesso/runtime/op_table.h>

#include <utility>

#include "kernel_call.h"

namespace gesso {
namespace {

std::vector<std::shared_ptr<ActiveKernel>> active;
std::shared_ptr<ActiveKernel> last_entered;
thread_local const KernelCall* in_forward = nullptr;

/// A GPU reports a fault some time after the launch. Waiting once for each signature finds the kernel that caused it.
void wait_for(const Tensors& results) {
  for (const Tensor& result : results) {
    if (result.defined() && result.is_cuda()) return at::accelerator::synchronizeDevice(result.device().index());
  }
}

/// Call it in a handler. It throws the error on unless another kernel could succeed where this one failed.
void give_up(const KernelCall& call, const std::exception& error) {
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr || dynamic_cast<const Error*>(&error) != nullptr ||
      dynamic_cast<const Repeat*>(&error) != nullptr || ends_the_device(error)) {
    throw;
  }
  call.active->works[call.signature] = false;
  if (std::exchange(call.active->reported, true)) return;
  log::warn(concat("The ", name_of(call.active->kernel), " failed with \"", first_line(error),
                   "\". The next version runs wherever it fails."));
}

}  // namespace

ActiveKernels::ActiveKernels(std::vector<Kernel> kernels) : previous_(std::exchange(active, {})) {
  for (Kernel& kernel : kernels)
    active.push_back(std::make_shared<ActiveKernel>(ActiveKernel{.kernel = std::move(kernel)}));
}

ActiveKernels::~ActiveKernels() {
  active = std::move(previous_);
  last_entered.reset();
}

std::string name_of(const Kernel& kernel) { return concat(kernel.label, " kernel for ", kernel.op); }

std::string last_kernel() { return last_entered ? name_of(last_entered->kernel) : ""; }

KernelCall KernelCall::current() { return in_forward != nullptr ? *in_forward : KernelCall(); }

Tensors KernelCall::backward(const std::function<Tensors()>& run) const {
  if (!active) return run();
  try {
    last_entered = active;
    Tensors gradients = run();
    if (first) wait_for(gradients);
    return gradients;
  } catch (const std::exception& error) {
    give_up(*this, error);
    throw Repeat(first_line(error));
  }
}

Tensor ops::run_kernel(std::string_view name, const void* op) {
  for (const auto& candidate : active) {
    if (candidate->kernel.op != name) continue;
    KernelCall call{.active = candidate, .signature = candidate->kernel.signature(op)};
    call.signature.push_back(at::GradMode::is_enabled() ? 1 : 0);
    const auto [entry, first] = candidate->works.try_emplace(call.signature, true);
    if (!entry->second) continue;
    call.first = first;
    const auto leave = c10::make_scope_exit([outer = std::exchange(in_forward, &call)] { in_forward = outer; });
    try {
      last_entered = candidate;
      Tensor result = candidate->kernel.fast(op);
      if (first) wait_for({result});
      if (result.defined()) return result;
    } catch (const std::exception& error) {
      give_up(call, error);
    }
  }
  return {};
}

}  // namespace gesso
