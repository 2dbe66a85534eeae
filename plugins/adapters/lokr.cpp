// LoKr, as LyCORIS has it: the update is the Kronecker product of a small matrix w1 and a matrix w2, which is itself of
// low rank unless it is too small for that to pay.

#include "adapters.h"

namespace adapters {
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
class Lokr final : public LayerAdapter {
 public:
  explicit Lokr(std::vector<Product> products) : products_(std::move(products)) {}

  std::optional<RankAndScale> rank() const override {
    const Product& first = products_[0];
    if (!first.is_low_rank()) return std::nullopt;
    return RankAndScale{first.matrices.at("lokr_w2_b").size(0), first.scale};
  }

  TensorMap tensors() const override {
    TensorMap all;
    for (const Product& product : products_) {
      for (const auto& [name, matrix] : product.matrices)
        all[product.rows.first == 0 ? name : concat(name, ".", product.rows.first)] = matrix;
    }
    return all;
  }

  Tensor apply(ops::Linear layer, double strength, const Dropout& /*dropout*/) const override {
    Tensor y = ops::run(layer);
    for (const Product& product : products_) {
      const int64_t after = y.size(-1) - product.rows.first - product.rows.count;
      const Tensor change = product.of(layer.x);
      y = y.add(change.size(-1) == y.size(-1) ? change : at::constant_pad_nd(change, {product.rows.first, after}),
                product.scale * strength);
    }
    return y;
  }

  /// Loaders apply alpha only where a factor is of low rank, so otherwise the scale goes into w1.
  std::map<std::string, TensorMap> to_kohya(const AdapterSite& /*site*/) const override {
    std::map<std::string, TensorMap> all;
    for (const Product& product : products_) {
      TensorMap& own = all[product.rows.part] = product.matrices;
      if (product.is_low_rank()) {
        own["alpha"] = alpha_tensor({own["lokr_w2_b"].size(0), product.scale});
      } else {
        own["lokr_w1"] = own["lokr_w1"] * product.scale;
      }
    }
    return all;
  }

 private:
  std::vector<Product> products_;
};

Product read_product(const AdapterSite& site, StoredUpdate& file) {
  TensorMap matrices;
  int64_t rank = 0;
  Shape shape{1, 1};
  for (const std::string name : {"lokr_w1", "lokr_w2"}) {
    Tensor whole = file.take(name);
    if (!whole.defined()) {
      const Tensor left = file.take(name + "_a");
      const Tensor right = file.take(name + "_b");
      if (!left.defined() || !right.defined() || left.dim() != 2 || right.dim() != 2 || left.size(1) != right.size(0))
        file.does_not_fit(site);
      rank = right.size(0);
      whole = left.mm(right);
      if (name == "lokr_w2")
        matrices.insert({{name + "_a", left.to(site.device)}, {name + "_b", right.to(site.device)}});
    }
    if (whole.dim() != 2) file.does_not_fit(site);
    if (!matrices.contains(name + "_a")) matrices[name] = whole.to(site.device);
    shape = {shape[0] * whole.size(0), shape[1] * whole.size(1)};
  }
  if (shape != Shape{file.rows.count, site.in}) file.does_not_fit(site);
  if (rank == 0) file.take("alpha");  // it means nothing then, and may be infinite
  // Unlike LyCORIS, PEFT scales whole factors too.
  const double by_peft = file.peft_alpha && file.peft_rank ? *file.peft_alpha / *file.peft_rank : 1;
  return {.matrices = matrices, .scale = by_peft * take_scale(file, rank).value_or(1), .rows = file.rows};
}

class LokrKind final : public AdapterKind {
 public:
  std::string summary() const override {
    return "LoKr: a Kronecker product of two small matrices is added to each weight";
  }

  std::vector<Option> options() const override {
    return {{"factor",
             OptionType::integer,
             "auto",
             "The side of the small matrix; auto makes the two as equal as it can",
             1,
             4096,
             {"auto"}}};
  }

  AdapterTraits traits(const Options& /*options*/) const override {
    return {.has_rank = true, .metadata = lycoris_metadata("lokr")};
  }

  std::unique_ptr<LayerAdapter> create(const AdapterSite& site, const Uniform& uniform,
                                       const Options& options) const override {
    const auto* stated = options.find<int64_t>("factor");
    const auto factor = stated != nullptr ? std::optional(*stated) : std::nullopt;
    const auto rank = options.get<int64_t>("rank");
    TensorMap matrices{{"lokr_w1", random_matrix(small_side(site.out, factor), small_side(site.in, factor), uniform)}};
    const int64_t rows = site.out / matrices["lokr_w1"].size(0);
    const int64_t columns = site.in / matrices["lokr_w1"].size(1);
    double scale = 1;
    if (2 * rank >= std::max(rows, columns)) {
      matrices["lokr_w2"] = at::zeros({rows, columns}, at::device(site.device));
    } else {
      matrices["lokr_w2_a"] = random_matrix(rows, rank, uniform);
      matrices["lokr_w2_b"] = at::zeros({rank, columns}, at::device(site.device));
      scale = options.get<double>("alpha") / static_cast<double>(rank);
    }
    return std::make_unique<Lokr>(std::vector{Product{.matrices = matrices, .scale = scale, .rows = site.rows}});
  }

  std::map<std::string, std::string> suffixes() const override {
    std::map<std::string, std::string> all;
    for (const char* name : {"alpha", "lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b"})
      all[name] = name;
    return all;
  }

  std::unique_ptr<LayerAdapter> read(const AdapterSite& site, std::vector<StoredUpdate>& updates) const override {
    const TensorMap& first = updates[0].tensors;
    if (!first.contains("lokr_w1") && !first.contains("lokr_w1_a")) return nullptr;
    if (first.contains("dora_scale")) {
      fail(updates[0].name,
           " is a LoKr with DoRA's magnitudes, which Gesso does not read. Use a LoKr without them, or a DoRA.");
    }
    std::vector<Product> products;
    products.reserve(updates.size());
    for (StoredUpdate& update : updates) products.push_back(read_product(site, update));
    return std::make_unique<Lokr>(std::move(products));
  }

  int64_t rows_in(const TensorMap& tensors) const override {
    const auto rows = [&](const std::string& name) {
      return rows_of(tensors, tensors.contains(name) ? name : name + "_a");
    };
    return rows("lokr_w1") * rows("lokr_w2");
  }
};

}  // namespace

std::unique_ptr<AdapterKind> lokr() { return std::make_unique<LokrKind>(); }

}  // namespace adapters
