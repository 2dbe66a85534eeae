// LoKr, as LyCORIS has it: the update is the Kronecker product of a small matrix w1 and a matrix w2, which is itself of
// low rank unless it is too small for that to pay.

#include "adapters/adapter.h"
#include "model/layouts.h"

namespace gesso {
namespace {

/// The smaller of two sizes whose product is `features`: `factor` if that divides it, or else the largest divisor that
/// is above neither `factor` nor the square root.
int64_t small_side(int64_t features, std::optional<int64_t> factor) {
  if (factor && features % *factor == 0) return std::min(*factor, features / *factor);
  int64_t best = 1;
  for (int64_t side = 2; side * side <= features && side <= factor.value_or(features); ++side) {
    if (features % side == 0) best = side;
  }
  return best;
}

class Lokr final : public HostAdapter {
 public:
  /// `matrices` has lokr_w1, and either lokr_w2 or lokr_w2_a and lokr_w2_b.
  Lokr(TensorMap matrices, double scale, bool halves_swapped)
      : matrices_(std::move(matrices)), scale_(scale), halves_swapped_(halves_swapped) {}

  std::string kind() const override { return "lokr"; }
  TensorMap tensors() const override { return matrices_; }

  Tensor apply(ops::Linear base) const override {
    const auto times = [&](const Tensor& x, const char* name) {
      return at::linear(x, matrices_.at(name).to(x.scalar_type()));
    };
    const Tensor grid = base.x.unflatten(-1, {matrices_.at("lokr_w1").size(1), -1});
    const Tensor inner = is_low_rank() ? times(times(grid, "lokr_w2_b"), "lokr_w2_a") : times(grid, "lokr_w2");
    const Tensor change = times(inner.mT(), "lokr_w1").mT().flatten(-2);
    // Swapping halves does not keep a Kronecker product, so the matrices stay in the original layout.
    return ops::run(base).add(halves_swapped_ ? swap_halves(change, -1) : change, scale_);
  }

  /// Loaders apply alpha only where a factor is of low rank, so otherwise the scale goes into w1.
  TensorMap to_kohya(const LinearSite& /*layer*/) const override {
    TensorMap all = matrices_;
    if (is_low_rank()) {
      all["alpha"] = at::scalar_tensor(scale_ * static_cast<double>(all["lokr_w2_b"].size(0)));
    } else {
      all["lokr_w1"] = all["lokr_w1"] * scale_;
    }
    return all;
  }

 private:
  bool is_low_rank() const { return matrices_.contains("lokr_w2_a"); }

  TensorMap matrices_;
  double scale_;
  bool halves_swapped_;
};

}  // namespace

std::shared_ptr<HostAdapter> new_lokr(const Target& target, const AdapterSettings& settings, Random random,
                                      at::Device device) {
  TensorMap matrices{{"lokr_w1", random_matrix(small_side(target.layer.out, settings.factor),
                                               small_side(target.layer.in, settings.factor), random, device)}};
  const int64_t rows = target.layer.out / matrices["lokr_w1"].size(0);
  const int64_t columns = target.layer.in / matrices["lokr_w1"].size(1);
  if (2 * settings.rank >= std::max(rows, columns)) {
    matrices["lokr_w2"] = at::zeros({rows, columns}, at::device(device));
    return std::make_shared<Lokr>(matrices, 1, target.halves_swapped);
  }
  matrices["lokr_w2_a"] = random_matrix(rows, settings.rank, random, device);
  matrices["lokr_w2_b"] = at::zeros({settings.rank, columns}, at::device(device));
  return std::make_shared<Lokr>(matrices, settings.alpha / static_cast<double>(settings.rank), target.halves_swapped);
}

std::shared_ptr<HostAdapter> read_lokr(const Target& target, AdapterTensors& file) {
  TensorMap matrices;
  int64_t rank = 0;
  Shape product{1, 1};
  for (const std::string name : {"lokr_w1", "lokr_w2"}) {
    Tensor whole = file.take(name);
    if (!whole.defined()) {
      const Tensor left = file.take(name + "_a");
      const Tensor right = file.take(name + "_b");
      if (!left.defined() || !right.defined() || left.dim() != 2 || right.dim() != 2 || left.size(1) != right.size(0))
        file.does_not_fit(target.layer);
      rank = right.size(0);
      whole = left.mm(right);
      if (name == "lokr_w2") matrices.insert({{name + "_a", left}, {name + "_b", right}});
    }
    if (whole.dim() != 2) file.does_not_fit(target.layer);
    if (!matrices.contains(name + "_a")) matrices[name] = whole;
    product = {product[0] * whole.size(0), product[1] * whole.size(1)};
  }
  if (product != Shape{target.layer.out, target.layer.in}) file.does_not_fit(target.layer);
  const double scale = file.take_scale(std::max<int64_t>(1, rank));
  return std::make_shared<Lokr>(matrices, file.strength * (rank > 0 ? scale : 1), target.halves_swapped);
}

}  // namespace gesso
