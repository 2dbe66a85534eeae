// LoKr, as LyCORIS has it: the update is the Kronecker product of a small matrix w1 and a matrix w2, which is itself of
// low rank unless it is too small for that to pay.

#include "trainables/adapter.h"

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

struct Product {
  TensorMap matrices;  ///< lokr_w1, and either lokr_w2 or lokr_w2_a and lokr_w2_b
  double scale = 1;
  RowSpan rows;

  bool is_low_rank() const { return matrices.contains("lokr_w2_a"); }

  // Swapping halves does not keep a Kronecker product, so the matrices stay in their own layout.
  Tensor of(const Tensor& input) const {
    const auto times = [&](const Tensor& x, const char* name) {
      return at::linear(x, matrices.at(name).to(x.scalar_type()));
    };
    const Tensor grid = input.unflatten(-1, {matrices.at("lokr_w1").size(1), -1});
    const Tensor inner = is_low_rank() ? times(times(grid, "lokr_w2_b"), "lokr_w2_a") : times(grid, "lokr_w2");
    return rows.reordered(times(inner.mT(), "lokr_w1").mT().flatten(-2), -1);
  }
};

/// A file may have a product for each part of a fused matrix, and those cannot be joined into one.
class Lokr final : public HostAdapter {
 public:
  explicit Lokr(std::vector<Product> products) : products_(std::move(products)) {}

  std::string kind() const override { return "lokr"; }

  std::optional<RankAndAlpha> rank() const override {
    const Product& first = products_[0];
    if (!first.is_low_rank()) return std::nullopt;
    return RankAndAlpha::from_scale(first.matrices.at("lokr_w2_b").size(0), first.scale);
  }

  TensorMap tensors() const override {
    TensorMap all;
    for (const Product& product : products_) {
      for (const auto& [name, matrix] : product.matrices)
        all[product.rows.first == 0 ? name : concat(name, ".", product.rows.first)] = matrix;
    }
    return all;
  }

  Tensor apply(ops::Linear base) const override {
    Tensor y = ops::run(base);
    for (const Product& product : products_) {
      const int64_t after = y.size(-1) - product.rows.first - product.rows.count;
      const Tensor change = product.of(base.x);
      y = y.add(change.size(-1) == y.size(-1) ? change : at::constant_pad_nd(change, {product.rows.first, after}),
                product.scale);
    }
    return y;
  }

  /// Loaders apply alpha only where a factor is of low rank, so otherwise the scale goes into w1.
  KohyaTensors to_kohya(const LinearSite& /*layer*/) const override {
    KohyaTensors all;
    for (const Product& product : products_) {
      TensorMap& own = all[product.rows.part] = product.matrices;
      if (product.is_low_rank()) {
        own["alpha"] = at::scalar_tensor(product.scale * static_cast<double>(own["lokr_w2_b"].size(0)));
      } else {
        own["lokr_w1"] = own["lokr_w1"] * product.scale;
      }
    }
    return all;
  }

 private:
  std::vector<Product> products_;
};

Product read_product(const LinearSite& layer, AdapterTensors& file, at::Device device) {
  TensorMap matrices;
  int64_t rank = 0;
  Shape shape{1, 1};
  for (const std::string name : {"lokr_w1", "lokr_w2"}) {
    Tensor whole = file.take(name);
    if (!whole.defined()) {
      const Tensor left = file.take(name + "_a");
      const Tensor right = file.take(name + "_b");
      if (!left.defined() || !right.defined() || left.dim() != 2 || right.dim() != 2 || left.size(1) != right.size(0))
        file.does_not_fit(layer);
      rank = right.size(0);
      whole = left.mm(right);
      if (name == "lokr_w2") matrices.insert({{name + "_a", left.to(device)}, {name + "_b", right.to(device)}});
    }
    if (whole.dim() != 2) file.does_not_fit(layer);
    if (!matrices.contains(name + "_a")) matrices[name] = whole.to(device);
    shape = {shape[0] * whole.size(0), shape[1] * whole.size(1)};
  }
  if (shape != Shape{file.rows.count, layer.in}) file.does_not_fit(layer);
  if (rank == 0) file.take("alpha");  // it means nothing then, and may be infinite
  return {.matrices = matrices, .scale = file.strength * (rank > 0 ? file.take_scale(rank) : 1), .rows = file.rows};
}

}  // namespace

std::shared_ptr<HostAdapter> new_lokr(const Target& target, const AdapterSettings& settings, Random random,
                                      at::Device device) {
  TensorMap matrices{{"lokr_w1", random_matrix(small_side(target.layer.out, settings.factor),
                                               small_side(target.layer.in, settings.factor), random, device)}};
  const int64_t rows = target.layer.out / matrices["lokr_w1"].size(0);
  const int64_t columns = target.layer.in / matrices["lokr_w1"].size(1);
  double scale = 1;
  if (2 * settings.rank >= std::max(rows, columns)) {
    matrices["lokr_w2"] = at::zeros({rows, columns}, at::device(device));
  } else {
    matrices["lokr_w2_a"] = random_matrix(rows, settings.rank, random, device);
    matrices["lokr_w2_b"] = at::zeros({settings.rank, columns}, at::device(device));
    scale = settings.alpha / static_cast<double>(settings.rank);
  }
  const RowSpan whole{.count = target.layer.out, .halves_swapped = target.halves_swapped};
  return std::make_shared<Lokr>(std::vector{Product{.matrices = matrices, .scale = scale, .rows = whole}});
}

std::shared_ptr<HostAdapter> read_lokr(const LinearSite& layer, FileUpdates updates, at::Device device) {
  std::vector<Product> products;
  for (AdapterTensors& update : updates) products.push_back(read_product(layer, update, device));
  return std::make_shared<Lokr>(std::move(products));
}

}  // namespace gesso
