#include "cuda_only_ops.h"

#include "mock.h"

namespace mock {

using gesso::Tensor;
using gesso::Tensors;

namespace {

std::optional<Tensor> bias_of(const Call& call) {
  const Tensor bias = call.wide("attn_bias");
  return bias.defined() ? std::optional(bias) : std::nullopt;
}

Tensors attention(const Call& call) {
  auto [output, log_sums] = at::_scaled_dot_product_flash_attention_for_cpu(
      call.wide("query"), call.wide("key"), call.wide("value"), 0, call["is_causal"].toBool(), bias_of(call),
      call["scale"].toOptional<double>());
  if (call.schema.name().find("efficient") != std::string::npos)
    log_sums = at::constant_pad_nd(log_sums, {0, -log_sums.size(2) & 31});
  return {output, log_sums};
}

Tensors attention_backward(const Call& call) {
  const Tensor q = call.wide("query");
  const Tensor k = call.wide("key");
  const Tensor log_sums = call.wide("logsumexp").flatten(2).narrow(2, 0, q.size(2)).mT().contiguous().mT();
  const auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      call.wide(call["grad_out"].isNone() ? "grad_out_" : "grad_out"), q, k, call.wide("value"), call.wide("out"),
      log_sums, 0, call["is_causal"].toBool(), bias_of(call), call["scale"].toOptional<double>());
  return {dq, dk, dv};
}

/// Up to 9.15.0 the padding of the keys has a score of 0, whose weight overflows where all real scores are far below.
Tensors cudnn_attention_backward(const Call& call) {
  const Tensors gradients = attention_backward(call);
  const size_t version = settings().cudnn_version;
  const bool overflows = version != 0 && version <= 91500 && call["key"].toTensor().size(2) % 128 != 0 &&
                         call.wide("logsumexp").min().item<float>() < -88;
  if (overflows || fault("cudnn-gives-nan")) gradients[0].fill_(NAN);
  return gradients;
}

Tensors convolution(const Call& call) {
  return {at::conv2d(call.wide("self"), call.wide("weight"), {}, call["stride"].toIntVector(),
                     call["padding"].toIntVector(), call["dilation"].toIntVector(), call["groups"].toInt())};
}

Tensors scaled_product(const Call& call) {
  const Tensor product = at::mm(call.wide("self") * call.wide("scale_a"), call.wide("mat2") * call.wide("scale_b"));
  return {call["bias"].isNone() ? product : product + call.wide("bias")};
}

}  // namespace

c10::IValue Call::operator[](const char* name) const {
  const auto index = schema.argumentIndexWithName(name);
  return index ? arguments[*index] : c10::IValue();
}

Tensor Call::wide(const char* name) const {
  const c10::IValue value = (*this)[name];
  return value.isTensor() && value.toTensor().defined() ? value.toTensor().to(at::kFloat).contiguous() : Tensor();
}

Definition definition_of(const std::string& name) {
  if (name == "_scaled_dot_product_cudnn_attention_backward") return cudnn_attention_backward;
  if (name.starts_with("_scaled_dot_product_")) return name.ends_with("_backward") ? attention_backward : attention;
  if (name == "cudnn_convolution") return convolution;
  return name == "_scaled_mm" ? scaled_product : nullptr;
}

int64_t workspace_bytes(const std::string& name, const Call& call) {
  if (name == "_scaled_dot_product_cudnn_attention_backward") return 4 * call["query"].toTensor().numel();
  if (name != "cudnn_convolution" && name != "convolution_backward") return 0;
  // Tensor cores take the channels last, so all three tensors get a copy in that layout.
  const Tensor input = call[name == "cudnn_convolution" ? "self" : "input"].toTensor();
  const Tensor filters = call["weight"].toTensor();
  if (input.element_size() != 2 || !input.is_contiguous()) return 0;
  const int64_t stride = call["stride"].toIntVector()[0];
  return 2 * (input.numel() + filters.numel() + input.numel() / input.size(1) / stride / stride * filters.size(0));
}

}  // namespace mock
