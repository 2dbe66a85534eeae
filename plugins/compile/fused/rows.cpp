#include "rows.h"

#include <ATen/DeviceAccelerator.h>

#include "fused.h"

namespace fused {

std::optional<Element> element_of(const Tensor& x) {
  switch (x.scalar_type()) {
    case at::kFloat: return Element::fp32;
    case at::kBFloat16: return Element::bf16;
    case at::kHalf: return Element::fp16;
    default: return std::nullopt;
  }
}

void launch(const RowKernel& kernel, const Tensor& x) {
  const Element element = element_of(x).value_or(Element::fp32);
  if (x.is_cpu()) launch_cpu(kernel, element);
  if constexpr (has_cuda_kernels) {
    if (!x.is_cuda()) return;
    const at::DeviceIndex device = x.device().index();
    launch_cuda(kernel, element, device, at::accelerator::getCurrentStream(device).native_handle());
  }
}

Rows rows(const Tensor& x) {
  if (!x.defined()) return {};
  const auto stride = [&](int64_t axis) { return axis + 1 < x.dim() ? x.stride(axis) : 0; };
  return {.data = x.is_meta() ? nullptr : x.data_ptr(),
          .batch_stride = stride(0),
          .token_stride = stride(1),
          .head_stride = stride(2)};
}

Grid grid(const Tensor& x) {
  return {.batches = x.size(0),
          .tokens = x.size(1),
          .heads = x.dim() == 4 ? x.size(2) : 1,
          .width = static_cast<int>(x.size(-1))};
}

}  // namespace fused
