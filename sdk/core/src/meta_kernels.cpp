// Shapes for the ATen functions that have no meta version in C++ (PyTorch writes theirs in Python). With these, plain
// ops and a family's own ATen calls run on meta tensors, forward and backward.

#include <gesso/autograd.h>
#include <gesso/ops.h>
#include <torch/library.h>

#include "kernel_call.h"
#include "meta.h"

namespace gesso::meta {
namespace {

using Optional = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;
using Mask = std::array<bool, 3>;
using Ints = at::IntArrayRef;

Tensor like(const Tensor& x) { return x.new_empty(x.sizes()); }

/// Takes so much of a GPU's memory, for a moment.
void use_workspace(int64_t bytes) {
  if (gpu().allocate) at::empty({bytes}, at::device(at::kMeta).dtype(at::kByte)).reset();
}

Three gradients(const Tensor& x, Ints weight, int64_t bias, Mask wanted) {
  return {wanted[0] ? at::empty(x.sizes(), x.options(), x.suggest_memory_format()) : Tensor(),
          wanted[1] ? x.new_empty(weight) : Tensor(), wanted[2] ? x.new_empty({bias}) : Tensor()};
}

Three normalised(const Tensor& x, Ints statistics) {
  const auto wide = x.options().dtype(at::kFloat);
  return {like(x), at::empty(statistics, wide), at::empty(statistics, wide)};
}

Three layer_norm(const Tensor& x, Ints shape, const Optional& /*weight*/, const Optional& /*bias*/,
                 double /*epsilon*/) {
  Shape statistics = x.sizes().vec();
  std::fill_n(statistics.rbegin(), shape.size(), 1);
  return normalised(x, statistics);
}

Three layer_norm_backward(const Tensor& /*gradient*/, const Tensor& x, Ints shape, const Tensor& /*mean*/,
                          const Tensor& /*rstd*/, const Optional& /*weight*/, const Optional& /*bias*/, Mask wanted) {
  return gradients(x, shape, shape.back(), wanted);
}

Three group_norm(const Tensor& x, const Optional& /*weight*/, const Optional& /*bias*/, int64_t batch,
                 int64_t /*channels*/, int64_t /*area*/, int64_t groups, double /*epsilon*/) {
  return normalised(x, {batch, groups});
}

Three group_norm_backward(const Tensor& /*gradient*/, const Tensor& x, const Tensor& /*mean*/, const Tensor& /*rstd*/,
                          const Optional& /*weight*/, int64_t /*batch*/, int64_t channels, int64_t /*area*/,
                          int64_t /*groups*/, Mask wanted) {
  return gradients(x, {channels}, channels, wanted);
}

double convolution_flops(const Tensor& output, const Tensor& weight) {
  return 2.0 * static_cast<double>(output.numel()) *
         static_cast<double>(c10::multiply_integers(weight.sizes().slice(1)));
}

at::MemoryFormat layout_of(const Tensor& x, const Tensor& weight) {
  const at::MemoryFormat own = x.suggest_memory_format();
  return own != at::MemoryFormat::Contiguous ? own : weight.suggest_memory_format();
}

/// Tensor cores need the channels last, so cuDNN copies all three tensors of a 16-bit convolution to that layout.
int64_t transposed_bytes(const Tensor& x, const Tensor& weight, const Tensor& output) {
  return x.element_size() == 2 && layout_of(x, weight) == at::MemoryFormat::Contiguous
             ? 2 * (x.numel() + weight.numel() + output.numel())
             : 0;
}

Tensor convolution(const Tensor& x, const Tensor& weight, const Optional& /*bias*/, Ints stride, Ints padding,
                   Ints dilation, bool transposed, Ints /*output_padding*/, int64_t /*groups*/) {
  TORCH_CHECK(!transposed, "The planner cannot trace a transposed convolution");
  const auto along = [](Ints values, int64_t axis) { return values.size() == 1 ? values[0] : values[axis - 2]; };
  Shape shape{x.size(0), weight.size(0)};
  for (int64_t axis = 2; axis < x.dim(); ++axis) {
    const int64_t reach = along(dilation, axis) * (weight.size(axis) - 1) + 1;
    shape.push_back((x.size(axis) + 2 * along(padding, axis) - reach) / along(stride, axis) + 1);
  }
  Tensor output = at::empty(shape, x.options(), layout_of(x, weight));
  count_flops(convolution_flops(output, weight));
  use_workspace(transposed_bytes(x, weight, output));
  return output;
}

Three convolution_backward(const Tensor& gradient, const Tensor& x, const Tensor& weight,
                           at::OptionalIntArrayRef /*bias*/, Ints /*stride*/, Ints /*padding*/, Ints /*dilation*/,
                           bool /*transposed*/, Ints /*output_padding*/, int64_t /*groups*/, Mask wanted) {
  count_flops(convolution_flops(gradient, weight) * (static_cast<int>(wanted[0]) + static_cast<int>(wanted[1])));
  Three results = gradients(x, weight.sizes(), weight.size(0), wanted);
  use_workspace(transposed_bytes(x, weight, gradient));
  return results;
}

Tensor index_select(const Tensor& x, int64_t axis, const Tensor& index) {
  Shape shape = x.sizes().vec();
  shape[at::maybe_wrap_dim(axis, x.dim())] = index.numel();
  return x.new_empty(shape);
}

Tensor embedding_backward(const Tensor& gradient, const Tensor& /*ids*/, int64_t entries, int64_t /*padding*/,
                          bool /*by_frequency*/) {
  return gradient.new_empty({entries, gradient.size(-1)});
}

Tensor& unchanged(const Tensor& /*first*/, const Tensor& /*second*/, Tensor& out) { return out; }

Tensor where(const Tensor& condition, const Tensor& first, const Tensor& second) {
  const auto shape = at::infer_size(condition.sizes(), at::infer_size(first.sizes(), second.sizes()));
  return at::empty(shape, condition.options().dtype(at::result_type(first, second)));
}

/// The gradient of q is summed in fp32. A deterministic sum has one copy for each share of the processors.
int64_t query_sums_bytes(const Tensor& q) {
  constexpr int64_t most_processors = 170;
  const int64_t heads = q.size(0) * q.size(2);
  return 4 * q.numel() * (gpu().deterministic ? (most_processors + heads - 1) / heads : 1);
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v) {
  // Forward makes two products of this size. Backward makes the scores again, and four more.
  const double product = 2.0 * static_cast<double>(q.numel()) * static_cast<double>(k.size(1));
  return with_backward({q, k, v}, [&] {
    const auto compute = [&] {
      count_attention(2 * product);
      return Tensors{q.new_empty({q.size(0), q.size(1), q.size(2) * v.size(3)}),
                     at::empty(q.sizes().slice(0, 3), q.options().dtype(at::kFloat))};
    };
    const auto [output, log_sums] =
        unpack<2>(has_kernels_for(ops::Attention::name) ? worth_keeping(compute) : compute());
    return Forward{
        .outputs = {output}, .saved = {q, k, v, output, log_sums}, .backward = [product](const Backward& pass) {
          count_attention(5 * product);
          Tensors results{like(pass.saved[0]), like(pass.saved[1]), like(pass.saved[2])};
          use_workspace(query_sums_bytes(pass.saved[0]));
          return results;
        }};
  })[0];
}

TORCH_LIBRARY_IMPL(aten, Meta, library) {
  library.impl("native_layer_norm", layer_norm);
  library.impl("native_layer_norm_backward", layer_norm_backward);
  library.impl("native_group_norm", group_norm);
  library.impl("native_group_norm_backward", group_norm_backward);
  library.impl("convolution", convolution);
  library.impl("convolution_backward", convolution_backward);
  library.impl("abs", like);
  library.impl("logical_and.out", unchanged);  // clamp's backward calls it in place
  library.impl("where.self", where);
  library.impl("index_select", index_select);
  library.impl("embedding_dense_backward", embedding_backward);
}

}  // namespace gesso::meta
