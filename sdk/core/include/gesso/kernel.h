#pragma once

#include <gesso/weight.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>

/// The op table. An op is a struct of arguments with four more members:
///
///     static constexpr std::string_view name;   // unique; a new set of arguments needs a new name
///     Tensor plain() const;                     // the definition, in ATen
///     static Op example(Trial&);                // small arguments, to try a kernel on
///     Shape signature() const;                  // the sizes and flags that a kernel's success may depend on
///
/// Any plugin may define one. `ops::run` calls the active strategy's kernel for that name, or else `plain`.
/// A kernel that throws, in forward or in a backward made by `with_backward`, is not called for that signature again.
namespace gesso {

/// Makes up small arguments for an op, during `example`. The host varies sizes, strides and what is trainable between
/// trials.
class GESSO_API Trial {
 public:
  virtual ~Trial() = default;
  /// A whole number from `low` to `high`, both included.
  virtual int64_t between(int64_t low, int64_t high) = 0;
  /// Random values in the compute type, whose gradient is checked.
  virtual Tensor input(const Shape& shape) = 0;
  /// Random fp32 values, whose gradient is checked.
  virtual Tensor parameter(const Shape& shape) = 0;
  /// Random fp32 values that take no gradient.
  virtual Tensor constant(const Shape& shape) = 0;
  virtual Weight weight(const Shape& shape) = 0;
};

/// A faster version of an op, with its types erased. Make one with `make_kernel`. The host keeps a copy, and with
/// it what its functions capture, for as long as the strategy is in use.
struct Kernel {
  std::string op;
  std::string label;
  std::function<Tensor(const void*)> fast;
  std::function<Tensor(const void*)> plain;
  std::function<std::shared_ptr<const void>(Trial&)> example;
  std::function<Shape(const void*)> signature;
  /// Whether it checks each class of shapes when it first meets it, in place of the host's trials at the start.
  bool probes_itself = false;
};

/// `fast` may return an undefined tensor to pass arguments that it does not handle on to the next kernel.
template <class Op>
Kernel make_kernel(const std::string& label, std::function<Tensor(const Op&)> fast) {
  return {.op = std::string(Op::name),
          .label = label,
          .fast = [fast = std::move(fast)](const void* op) { return fast(*static_cast<const Op*>(op)); },
          .plain = [](const void* op) { return static_cast<const Op*>(op)->plain(); },
          .example = [](Trial& trial) { return std::make_shared<const Op>(Op::example(trial)); },
          .signature = [](const void* op) { return static_cast<const Op*>(op)->signature(); }};
}

namespace ops {

/// The result of the first active kernel that takes these arguments, or an undefined tensor.
GESSO_API Tensor run_kernel(std::string_view name, const void* op);

template <class Op>
Tensor run(const Op& op) {
  Tensor result = run_kernel(Op::name, &op);
  return result.defined() ? result : op.plain();
}

}  // namespace ops
}  // namespace gesso
