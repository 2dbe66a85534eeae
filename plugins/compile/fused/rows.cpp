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

namespace {

template <class Kernel>
void launch_beside(const Kernel& kernel, const Tensor& x) {
  const Element element = element_of(x).value_or(Element::fp32);
  if (x.is_cpu()) launch_cpu(kernel, element);
  if constexpr (has_cuda_kernels) {
    if (!x.is_cuda()) return;
    const at::DeviceIndex device = x.device().index();
    launch_cuda(kernel, element, device, at::accelerator::getCurrentStream(device).native_handle());
  }
}

}  // namespace

void launch(const RowKernel& kernel, const Tensor& x) { launch_beside(kernel, x); }
void launch(const tiles::Kernel& kernel, const Tensor& x) { launch_beside(kernel, x); }

Rows rows(const Tensor& x) {
  if (!x.defined()) return {};
  const auto stride = [&](int64_t axis) { return axis + 1 < x.dim() && x.size(axis) > 1 ? x.stride(axis) : 0; };
  const int64_t elements = stride(0) | stride(1) | stride(2) | x.size(-1);
  return {.data = address(x),
          .batch_stride = stride(0),
          .token_stride = stride(1),
          .head_stride = stride(2),
          .bytes = static_cast<int64_t>(x.nbytes()),
          .aligned = elements * x.element_size() % 16 == 0 && reinterpret_cast<uintptr_t>(address(x)) % 16 == 0};
}

Grid grid(const Tensor& x, int64_t run_length) {
  return {.batches = static_cast<uint32_t>(x.size(0)),
          .tokens = static_cast<uint32_t>(x.size(1)),
          .heads = static_cast<uint32_t>(x.dim() == 4 ? x.size(2) : 1),
          .width = static_cast<int>(x.size(-1)),
          .run_length = static_cast<uint32_t>(run_length)};
}

Tensor run_sums(const Tensor& x, const Grid& runs, bool wanted) {
  gesso::Shape shape = x.sizes().vec();
  shape[1] = runs.runs;
  return wanted ? at::empty(shape, x.options().dtype(at::kFloat)) : Tensor();
}

void add_up(const gesso::Tensors& sums, const gesso::Tensors& totals) {
  const int64_t images = totals[0].dim() == 2 ? totals[0].size(0) : 1;
  const int64_t columns = totals[0].size(-1);
  AddUpRuns kernel{{},
                   {.batches = static_cast<uint32_t>(images),
                    .tokens = static_cast<uint32_t>((columns + AddUpRuns::strip - 1) / AddUpRuns::strip),
                    .heads = static_cast<uint32_t>(sums.size()),
                    .width = static_cast<int>(sums[0].numel() / images / columns)}};
  kernel.columns = static_cast<int>(columns);
  for (size_t i = 0; i < sums.size(); ++i) {
    kernel.sums[i] = rows(sums[i].view({images, -1, columns}));
    kernel.totals[i] = rows(totals[i]);
  }
  launch(kernel, totals[0]);
}

}  // namespace fused
