// An adapter kind: (IA)^3 of Liu et al. (2022), which multiplies each output of a layer by a trained factor.

#include <gesso/adapter.h>
#include <gesso/plugin.h>

namespace {

using namespace gesso;

class Factors final : public LayerAdapter {
 public:
  explicit Factors(Tensor factors) : factors_(std::move(factors)) {}

  TensorMap tensors() const override { return {{"ia3_l", factors_}}; }

  Tensor apply(ops::Linear layer, double strength, const Dropout& /*dropout*/) const override {
    const Tensor y = ops::run(layer);
    return y + y * (strength * (factors_ - 1)).to(y.scalar_type());  // bf16 would round a factor near 1 to 1
  }

  std::map<std::string, TensorMap> to_kohya(const AdapterSite& site) const override {
    return {{"", TensorMap{{"ia3_l", site.rows.reordered(factors_)}}}};
  }

 private:
  Tensor factors_;
};

class Ia3 final : public AdapterKind {
 public:
  std::string summary() const override { return "A trained factor for each output of a layer"; }

  AdapterTraits traits(const Options& /*options*/) const override { return {}; }

  std::unique_ptr<LayerAdapter> create(const AdapterSite& site, const Uniform& /*uniform*/,
                                       const Options& /*options*/) const override {
    return std::make_unique<Factors>(at::ones({site.out}, at::device(site.device)));
  }

  std::map<std::string, std::string> suffixes() const override { return {{"ia3_l", "ia3_l"}}; }

  std::unique_ptr<LayerAdapter> read(const AdapterSite& site, std::vector<StoredUpdate>& updates) const override {
    if (!updates[0].tensors.contains("ia3_l")) return nullptr;
    const Tensor factors = at::ones({site.out});
    for (StoredUpdate& part : updates) {
      const Tensor own = part.take("ia3_l");
      if (!own.defined() || own.numel() != part.rows.count) part.does_not_fit(site);
      factors.narrow(0, part.rows.first, part.rows.count).copy_(part.rows.reordered(own.flatten()));
    }
    return std::make_unique<Factors>(factors.to(site.device));
  }
};

}  // namespace

GESSO_PLUGIN("ia3", "1.0.0", "adapter:ia3") { registry.add("ia3", std::make_unique<Ia3>()); }
