#include <c10/util/ScopeExit.h>
#include <gesso/error.h>
#include <gesso/runtime/fast_path_log.h>
#include <gesso/runtime/gpu_faults.h>
#include <gesso/runtime/op_table.h>

#include <utility>

#include "kernel_call.h"

namespace gesso {
namespace {

std::vector<std::shared_ptr<ActiveKernel>> active;
bool awaits_all = false;
std::string culprit;
thread_local const KernelCall* in_forward = nullptr;

/// Whether another kernel could succeed where one has failed with this error, on a device that still works.
bool is_the_kernels_own(const std::exception& error) {
  return dynamic_cast<const Error*>(&error) == nullptr && dynamic_cast<const Repeat*>(&error) == nullptr &&
         !is_out_of_memory(error) && !is_about_capture(error);
}

/// Returns the kernel's error if it has failed, and is therefore given up for this signature.
template <class Run>
std::optional<std::string> attempt(const KernelCall& call, const Run& run) {
  const bool awaited = call.first || awaits_all || !watches_a_gpu();
  if (awaited) wait_for_gpu();  // a fault of earlier work is not this kernel's
  try {
    run();
    if (awaited) wait_for_gpu();
    return std::nullopt;
  } catch (const std::exception& error) {
    const std::string name = name_of(call.active->kernel);
    if (ends_the_device(error)) {
      if (awaited && culprit.empty()) culprit = name;
      throw;
    }
    if (!is_the_kernels_own(error)) throw;
    call.active->works[call.signature] = false;
    fast_path::failed(name, concat("The ", name, " failed with \"", first_line(error),
                                   "\". The next version runs wherever it fails."));
    return first_line(error);
  }
}

void note_use(ActiveKernel& used) {
  if (fast_path::Unnoted::active()) return;
  used.trained |= at::GradMode::is_enabled();
  if (!std::exchange(used.taken, true)) fast_path::taken(used.kernel.label + " kernel", used.kernel.op);
}

void note_plain(std::string_view op, const Shape& signature) {
  if (fast_path::Unnoted::active()) return;
  const std::string reason = concat("none takes its arguments ", at::IntArrayRef(signature), ", so plain ATen runs");
  fast_path::forbid_fallback(concat("of the kernels for ", op, ", ", reason));
  fast_path::unsuited(concat("kernels for ", op), reason);
}

}  // namespace

ActiveKernels::ActiveKernels(std::vector<Kernel> kernels) : previous_(std::exchange(active, {})) {
  for (Kernel& kernel : kernels)
    active.push_back(std::make_shared<ActiveKernel>(ActiveKernel{.kernel = std::move(kernel)}));
}

ActiveKernels::~ActiveKernels() { active = std::move(previous_); }

std::string name_of(const Kernel& kernel) { return concat(kernel.label, " kernel for ", kernel.op); }

void await_every_kernel(bool every) { awaits_all = every; }
bool awaits_every_kernel() { return awaits_all; }
std::string faulty_kernel() { return culprit; }

std::string set_kernel_aside(std::string_view op) {
  const auto usable = [&](const auto& one) { return one->kernel.op == op && !one->set_aside; };
  const auto used = std::ranges::find_if(active, [&](const auto& one) { return usable(one) && one->trained; });
  if (used == active.end() || std::none_of(used + 1, active.end(), usable)) return "";
  (*used)->set_aside = true;
  return name_of((*used)->kernel);
}

void take_kernel_back(const std::string& name) {
  for (const auto& one : active) one->set_aside &= name_of(one->kernel) != name;
}

std::vector<std::string> idle_kernels() {
  std::vector<std::string> names;
  std::set<std::string> served;
  for (const auto& one : active) {
    if (one->taken) served.insert(one->kernel.op);
    if (!one->works.empty() && !served.contains(one->kernel.op)) names.push_back(name_of(one->kernel));
  }
  return names;
}

bool has_kernels_for(std::string_view op) {
  return std::ranges::any_of(active, [&](const auto& one) { return one->kernel.op == op; });
}

KernelCall KernelCall::current() { return in_forward != nullptr ? *in_forward : KernelCall(); }

Tensors KernelCall::backward(const std::function<Tensors()>& run) const {
  if (!active) return run();
  Tensors gradients;
  if (const auto error = attempt(*this, [&] { gradients = run(); })) throw Repeat(*error);
  return gradients;
}

Tensor ops::run_kernel(std::string_view name, const void* op) {
  std::optional<Shape> declined;
  for (const auto& candidate : active) {
    if (candidate->kernel.op != name || candidate->set_aside) continue;
    KernelCall call{.active = candidate, .signature = candidate->kernel.signature(op)};
    call.signature.push_back(at::GradMode::is_enabled() ? 1 : 0);
    const auto [entry, first] = candidate->works.try_emplace(call.signature, true);
    if (!entry->second) continue;
    call.first = first;
    const auto leave = c10::make_scope_exit([outer = std::exchange(in_forward, &call)] { in_forward = outer; });
    Tensor result;
    if (attempt(call, [&] { result = candidate->kernel.fast(op); })) continue;
    if (result.defined()) {
      note_use(*candidate);
      return result;
    }
    if (first) declined = std::move(call.signature);
  }
  if (declined) note_plain(name, *declined);
  return {};
}

}  // namespace gesso
