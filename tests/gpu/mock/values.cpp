// Gives ATen's CUDA ops their values. Each first runs its real host code, whose launches do nothing. Then the CPU's
// version is queued on the same stream, with views that hold only addresses, as a kernel's arguments do.

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <set>

#include "costs.h"

namespace mock {
namespace {

using c10::IValue;
using gesso::Tensor;
using gesso::Tensors;
using Stack = std::vector<IValue>;

/// These launch nothing themselves.
const std::set<std::string> only_host_code{"_local_scalar_dense", "_fused_sdp_choice", "empty",   "empty_strided",
                                           "is_set_to",           "record_stream",     "resize_", "set_"};

/// A GPU does these in fp32, which a CPU does not, or only slowly.
const std::set<std::string> in_fp32{"addmm",
                                    "addmm_",
                                    "bmm",
                                    "convolution_backward",
                                    "mm",
                                    "native_group_norm",
                                    "native_group_norm_backward",
                                    "native_layer_norm",
                                    "native_layer_norm_backward"};

Stack with_tensors(c10::ArrayRef<IValue> values, const std::function<Tensor(const Tensor&)>& change) {
  Stack changed;
  for (const IValue& value : values) {
    if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const IValue& item : with_tensors(value.toListRef(), change)) list.push_back(item);
      changed.emplace_back(list);
    } else {
      changed.push_back(value.isTensor() && value.toTensor().defined() ? change(value.toTensor()) : value);
    }
  }
  return changed;
}

/// Undefined ones included, so that two calls' results line up.
Tensors tensors_in(c10::ArrayRef<IValue> values) {
  Tensors found;
  for (const IValue& value : values) {
    if (value.isTensor()) found.push_back(value.toTensor());
    if (value.isList()) std::ranges::copy(tensors_in(value.toListRef()), std::back_inserter(found));
  }
  return found;
}

/// A tensor of the host's is a number that the kernel gets by value.
Tensor host_view(const Tensor& x) {
  if (x.is_cuda() && x.numel() == 0) return at::empty(x.sizes(), x.scalar_type());
  if (x.is_cuda()) return at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.scalar_type());
  Tensor copy = x.clone();
  if (x.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

bool is_large(const Tensor& x) { return x.defined() && is_skipped(x.numel() * x.element_size()); }

bool is_in_capture() {
  return is_capturing(
      static_cast<Stream>(at::accelerator::getCurrentStream(at::accelerator::getDeviceIndex()).native_handle()));
}

/// Queued work runs on whichever thread waits for it, in whatever mode that is in.
struct BelowAutograd {
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set,
                                        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::NoGradGuard no_grad;
  at::DisableRecordFunctionGuard unobserved;
};

class WithValues final : public c10::OperatorKernel {
 public:
  WithValues(const c10::OperatorHandle& op, std::string name)
      : op_(op),
        host_code_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        name_(std::move(name)),
        definition_(definition_of(name_)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const auto first = std::ssize(*stack) - std::ssize(op.schema().arguments());
    const bool crosses_the_bus =
        name_ == "copy_" && (*stack)[first].toTensor().device() != (*stack)[first + 1].toTensor().device();
    if (Operation::current() != nullptr || crosses_the_bus) return host_code_.callBoxed(op, keys, stack);

    const Call given{op.schema(), {stack->begin() + first, stack->end()}};
    if (name_ == "mean" && is_in_capture() && fault("read-in-capture")) given["self"].toTensor().flatten()[0].item();
    Operation operation(name_);
    operation.workspace_bytes = workspace_bytes(name_, given);
    host_code_.callBoxed(op, keys, stack);
    if (operation.stream == nullptr) return;

    const BelowAutograd plainly;
    const Tensors results = tensors_in(c10::ArrayRef(*stack).slice(first));
    operation.costs = costs_of(name_, given, tensors_in(given.arguments), results);
    operation.finish([this, call = Call{op.schema(), with_tensors(given.arguments, host_view)},
                      views = tensors_in(with_tensors(c10::ArrayRef(*stack).slice(first), host_view))] {
      try {
        compute(call, views);
      } catch (const c10::Error& error) {
        complain("the CPU cannot compute " + name_ + ": " + error.msg());
      }
    });
  }

 private:
  Tensors on_cpu(const Call& call) const {
    if (definition_ != nullptr) return definition_(call);
    const bool widens = in_fp32.contains(name_);
    Stack stack = with_tensors(call.arguments, [&](const Tensor& x) { return widens ? x.to(at::kFloat) : x; });
    op_.callBoxed(stack);
    return tensors_in(stack);
  }

  void compute(const Call& call, const Tensors& results) const {
    const BelowAutograd plainly;
    if (std::ranges::any_of(results, is_large) || std::ranges::any_of(tensors_in(call.arguments), is_large)) {
      for (const Tensor& result : results) {
        if (result.defined() && !is_large(result)) result.zero_();
      }
      return;
    }
    const Tensors values = on_cpu(call);
    for (size_t i = 0; i < values.size(); ++i) {
      if (!results[i].defined() || results[i].numel() == 0 || !values[i].defined()) continue;
      if (results[i].data_ptr() != values[i].data_ptr()) results[i].copy_(values[i].reshape(results[i].sizes()));
    }
  }

  c10::OperatorHandle op_;
  c10::SafeKernelFunction host_code_;
  std::string name_;
  Definition definition_;
};

/// In a hollow run, large pinned buffers stay untouched too.
class SkippingCopy final : public c10::OperatorKernel {
 public:
  explicit SkippingCopy(const c10::OperatorHandle& op)
      : copy_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const Tensor& to = (*stack)[stack->size() - 3].toTensor();
    is_large(to) && is_pinned(to.data_ptr()) ? stack->resize(stack->size() - 2) : copy_.callBoxed(op, keys, stack);
  }

 private:
  c10::SafeKernelFunction copy_;
};

/// CUDA's version reads the result of a kernel that it calls past the dispatcher.
struct Equal final : c10::OperatorKernel {
  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/, Stack* stack) const {
    const Tensor other = torch::jit::pop(*stack).toTensor();
    const Tensor self = torch::jit::pop(*stack).toTensor();
    stack->emplace_back(self.sizes() == other.sizes() && self.eq(other).all().item<bool>());
  }
};

struct Quiet final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

bool returns_a_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
}

/// This library depends on LibTorch's, whose kernels are therefore registered by now.
bool wrap_every_op() {
  Quiet quiet;
  const c10::WarningUtils::WarningHandlerGuard about_overriding(&quiet);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static auto* const kept = new std::vector<c10::RegistrationHandleRAII>();
  const auto replace = [&](const c10::OperatorName& name, c10::DispatchKey key, auto kernel) {
    kept->push_back(dispatcher.registerImpl(name, key, c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)),
                                            std::nullopt, nullptr, "the mock GPU"));
  };
  for (const c10::OperatorName& full : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(full);
    const std::string name = full.name.substr(full.name.find("::") + 2);
    if (!op || !full.name.starts_with("aten::") || only_host_code.contains(name) || returns_a_view(op->schema()))
      continue;
    const bool is_copy = name == "copy_" && full.overload_name.empty();
    if (name == "equal") {
      replace(full, c10::DispatchKey::CUDA, std::make_unique<Equal>());
    } else if (is_copy || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      replace(full, c10::DispatchKey::CUDA, std::make_unique<WithValues>(*op, name));
    }
    if (is_copy && settings().hollow) replace(full, c10::DispatchKey::CPU, std::make_unique<SkippingCopy>(*op));
  }
  return true;
}

[[maybe_unused]] const bool wrapped = wrap_every_op();

}  // namespace
}  // namespace mock
