// What a kernel's success, and its speed, may depend on.

#include <gesso/ops.h>

namespace gesso::ops {
namespace {

Shape described(const Tensor& x, Shape more = {}) {
  more.push_back(static_cast<int64_t>(x.scalar_type()));
  more.insert(more.end(), x.sizes().begin(), x.sizes().end());
  return more;
}

}  // namespace

Shape Linear::signature() const { return described(x, {weight.shape()[0], std::ssize(loras)}); }
Shape Convolution::signature() const { return described(x, {weight.shape()[0], weight.shape()[2], stride, padding}); }
Shape Attention::signature() const {
  return described(q, {k.size(1), k.size(2), mask.defined() ? 1 : 0, causal ? 1 : 0});
}
Shape LayerNorm::signature() const { return described(x); }
Shape RmsNorm::signature() const { return described(x); }
Shape GroupNorm::signature() const { return described(x, {groups}); }
Shape NormModulate::signature() const { return described(x); }
Shape NormRope::signature() const { return described(x); }
Shape Activate::signature() const { return described(x); }
Shape Concat::signature() const { return described(parts.at(0), {axis}); }
Shape GatedActivation::signature() const { return described(x); }
Shape GatedResidual::signature() const { return described(x); }
Shape Residual::signature() const { return described(x); }
Shape JointAttention::signature() const {
  return described(streams.at(0).q, {std::ssize(streams), streams.back().q.size(1), turns_halves ? 1 : 0});
}
Shape RmsModulate::signature() const { return described(x); }
Shape SigmoidGate::signature() const { return described(x); }
Shape ConcatActivation::signature() const { return described(gate, {first.size(-1)}); }
Shape Dequantize::signature() const { return described(codes, {static_cast<int64_t>(type)}); }

}  // namespace gesso::ops
