#include "trainables/adapter.h"

#include <ATen/CPUGeneratorImpl.h>

#include "model/layouts.h"

namespace gesso {

Tensor RowSpan::reordered(const Tensor& x, int64_t axis) const { return halves_swapped ? swap_halves(x, axis) : x; }

Tensor AdapterTensors::take(const std::string& suffix) {
  const auto entry = tensors.extract(suffix);
  return entry.empty() ? Tensor() : entry.mapped();
}

double AdapterTensors::take_scale(int64_t rank) {
  const Tensor alpha = take("alpha");
  if (alpha.defined() && (alpha.numel() != 1 || !std::isfinite(alpha.item<double>())))
    fail(name, " has an alpha that is not one finite number. The file is damaged.");
  const auto size = static_cast<double>(rank);
  if (alpha.defined()) return alpha.item<double>() / size;
  return peft_alpha ? *peft_alpha / (rank_stabilised ? std::sqrt(size) : size) : 1;
}

ops::Lora AdapterTensors::take_lora(const LinearSite& layer) {
  const Tensor down = take("lora_down.weight");
  const Tensor up = take("lora_up.weight");
  if (!down.defined() || !up.defined() || down.dim() != 2 || down.numel() == 0 || down.size(1) != layer.in ||
      up.sizes() != at::IntArrayRef{rows.count, down.size(0)})
    does_not_fit(layer);
  return {.down = down, .up = rows.reordered(up), .scale = take_scale(down.size(0))};
}

void AdapterTensors::does_not_fit(const LinearSite& layer) const {
  fail(name, " does not fit that layer, which is [", rows.count, ", ", layer.in,
       "]. Use the model that this adapter was made for.");
}

// |W + sBA|^2 = |W|^2 + 2s B.(WA') + s^2 B.(BAA'), by rows.
Tensor updated_row_lengths(const Tensor& weight, const ops::Lora& update) {
  const at::NoGradGuard no_grad;
  const Tensor up = update.up * update.scale;
  const Tensor& down = update.down;
  const Tensor cross = at::linear(weight, down.to(weight.scalar_type())).to(at::kFloat);
  const Tensor plain = at::linalg_vector_norm(weight, 2, 1, false, at::kFloat);
  return (plain.square() + (up * (2 * cross + up.mm(down.mm(down.t())))).sum(1)).clamp_min(1e-24).sqrt();
}

Tensor random_matrix(int64_t rows, int64_t columns, Random& random, at::Device device) {
  if (device.is_meta()) return at::empty({rows, columns}, at::kMeta);
  const double bound = 1 / std::sqrt(static_cast<double>(columns));
  return at::empty({rows, columns}).uniform_(-bound, bound, at::detail::createCPUGenerator(random.next())).to(device);
}

}  // namespace gesso
