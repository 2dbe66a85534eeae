// LoHa: the update is the product, element by element, of two matrices of low rank.

#include <gesso/autograd.h>

#include <numbers>

#include "convolutions.h"

namespace adapters {
namespace {

/// Each matrix is a [out, rank] times b [rank, in].
constexpr std::array names{"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"};

/// Backward makes the two matrices again, where autograd would keep both, in fp32, for every layer.
Tensor whole_update(const Tensors& factors, double scale, at::ScalarType type) {
  const auto backward = [scale](const Backward& pass) {
    const auto [a1, b1, a2, b2] = unpack<4>(pass.saved);
    const Tensor gradient = pass.gradients[0].to(at::kFloat) * scale;
    const Tensor first = gradient * a2.mm(b2);
    const Tensor second = gradient * a1.mm(b1);
    return Tensors{first.mm(b1.t()), a1.t().mm(first), second.mm(b2.t()), a2.t().mm(second)};
  };
  return with_backward(factors, [&] {
    const auto [a1, b1, a2, b2] = unpack<4>(factors);
    return Forward{.outputs = {(a1 * scale).mm(b1).mul_(a2.mm(b2)).to(type)}, .saved = factors, .backward = backward};
  })[0];
}

class Loha final : public LayerAdapter {
 public:
  Loha(Tensors factors, double scale) : factors_(std::move(factors)), scale_(scale) {}

  TensorMap tensors() const override {
    TensorMap all;
    for (size_t i = 0; i < names.size(); ++i) all[names[i]] = factors_[i];
    return all;
  }

  // It is exactly a LoRA of the squared rank, which joins the layer's product while that takes fewer FLOPs.
  Tensor apply(ops::Linear layer, double strength, const Dropout& /*dropout*/) const override {
    const auto [a1, b1, a2, b2] = unpack<4>(factors_);
    const int64_t out = a1.size(0);
    const int64_t in = b1.size(1);
    if (b1.size(0) * b2.size(0) * (in + out) > in * out)
      return ops::run(layer) + at::linear(layer.x, whole_update(factors_, scale_ * strength, layer.x.scalar_type()));
    layer.loras.push_back({.down = (b1.unsqueeze(1) * b2).flatten(0, 1),
                           .up = (a1.unsqueeze(2) * a2.unsqueeze(1)).flatten(1),
                           .scale = scale_ * strength});
    return ops::run(layer);
  }

  Tensor added_to(const ops::Convolution& layer, const Dropout& /*dropout*/) const override {
    return convolved(layer, whole_update(factors_, scale_, layer.x.scalar_type()));
  }

  std::optional<RankAndScale> rank() const override { return RankAndScale{factors_[1].size(0), scale_}; }

  std::map<std::string, TensorMap> to_kohya(const AdapterSite& site) const override {
    TensorMap all{{"alpha", alpha_tensor({factors_[1].size(0), scale_})}};
    for (size_t i = 0; i < names.size(); ++i)
      all[names[i]] = i % 2 == 0 ? site.rows.reordered(factors_[i]) : factors_[i];
    return {{"", all}};
  }

 private:
  Tensors factors_;
  double scale_;
};

/// With a's rows in the layer's order.
std::pair<Tensor, Tensor> take_matrix(const AdapterSite& site, StoredUpdate& stored, int number) {
  const std::string start = concat("hada_w", number);
  const bool has_core = stored.tensors.contains(concat("hada_t", number));
  fold_core(site, stored, concat("hada_t", number), start + "_b");
  Tensor a = stored.take(start + "_a");
  const Tensor b = stored.take(start + "_b");
  if (has_core && a.defined() && a.dim() == 2) a = a.t().contiguous();
  if (!a.defined() || !b.defined() || b.dim() != 2 || b.numel() == 0 || b.size(1) != site.in ||
      a.sizes() != at::IntArrayRef{stored.rows.count, b.size(0)})
    stored.does_not_fit(site);
  return {stored.rows.reordered(a), b};
}

class LohaKind final : public AdapterKind {
 public:
  std::string summary() const override { return "LoHa: the Hadamard product of two updates of low rank"; }
  std::vector<Option> options() const override { return convolution_options(); }

  AdapterTraits traits(const Options& options) const override {
    return {.has_rank = true, .takes_convolutions = wants_convolutions(options), .metadata = lycoris_metadata("loha")};
  }

  // With the deviations that LyCORIS gives them.
  std::unique_ptr<LayerAdapter> create(const AdapterSite& site, const Uniform& uniform,
                                       const Options& given) const override {
    const Options options = options_for(site, given);
    const auto rank = options.get<int64_t>("rank");
    const double unit = std::numbers::sqrt3;
    Tensors factors{uniform({site.out, rank}, 0.1 * unit), uniform({rank, site.in}, unit),
                    at::zeros({site.out, rank}, at::device(site.device)), uniform({rank, site.in}, unit)};
    return std::make_unique<Loha>(std::move(factors), options.get<double>("alpha") / static_cast<double>(rank));
  }

  std::map<std::string, std::string> suffixes() const override {
    std::map<std::string, std::string> all{{"hada_t1", "hada_t1"}, {"hada_t2", "hada_t2"}};
    for (const char* name : names) all[name] = name;
    return all;
  }

  // The parts of a fused matrix add up their ranks, and each part's a is zero on the others' rows.
  std::unique_ptr<LayerAdapter> read(const AdapterSite& site, std::vector<StoredUpdate>& updates) const override {
    if (!updates[0].tensors.contains(names[0])) return nullptr;
    const bool whole = updates.size() == 1;
    double scale = 1;
    std::array<Tensors, names.size()> parts;
    for (StoredUpdate& stored : updates) {
      const auto [a1, b1] = take_matrix(site, stored, 1);
      const auto [a2, b2] = take_matrix(site, stored, 2);
      scale = take_scale(stored, b1.size(0)).value_or(1);
      parts[0].push_back(on_all_rows(whole ? a1 : a1 * scale, stored.rows, site));
      parts[1].push_back(b1);
      parts[2].push_back(on_all_rows(a2, stored.rows, site));
      parts[3].push_back(b2);
    }
    Tensors factors;
    for (size_t i = 0; i < names.size(); ++i) factors.push_back(at::cat(parts[i], i % 2 == 0 ? 1 : 0).to(site.device));
    return std::make_unique<Loha>(std::move(factors), whole ? scale : 1);
  }

  int64_t rows_in(const TensorMap& tensors) const override {
    return tensors.contains("hada_t1") ? 0 : rows_of(tensors, names[0]);
  }
};

}  // namespace

std::unique_ptr<AdapterKind> loha() { return std::make_unique<LohaKind>(); }

}  // namespace adapters
