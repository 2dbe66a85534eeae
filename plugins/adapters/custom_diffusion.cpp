// Custom Diffusion (Kumari et al., 2023): the whole matrices that make cross-attention's keys and values are trained.
// They are held as differences from the model's own, which is also how any trainer's ".diff" is read.

#include "adapters.h"

namespace adapters {
namespace {

bool reads_text(const AdapterSite& site) {
  return site.path.ends_with(".attn2.to_k") || site.path.ends_with(".attn2.to_v");
}

class Difference final : public LayerAdapter {
 public:
  Difference(Tensor difference, const AdapterSite& site)
      : difference_(std::move(difference)), reads_text_(reads_text(site)) {}

  TensorMap tensors() const override { return {{"diff", difference_}}; }

  // The start token's key and value pass no gradient.
  Tensor apply(ops::Linear layer, double strength, const Dropout& /*dropout*/) const override {
    Tensor y = ops::run(layer).add(at::linear(layer.x, difference_.to(layer.x.scalar_type())), strength);
    if (!reads_text_ || !y.requires_grad()) return y;
    return at::cat({y.slice(1, 0, 1).detach(), y.slice(1, 1)}, 1);
  }

  std::map<std::string, TensorMap> to_kohya(const AdapterSite& site) const override {
    return {{"", {{"diff", site.as_stored(site.rows.reordered(difference_))}}}};
  }

  // diffusers wants an entry for every attention, and takes an empty one for a self-attention that is as it was.
  TensorMap to_diffusers(const AdapterSite& site) const override {
    const std::string block = site.path.substr(0, site.path.rfind(".attn2."));
    return {{concat(block, ".attn2.processor", site.path.substr(site.path.rfind('.')), "_custom_diffusion.weight"),
             (difference_ + site.weight.get()).cpu()},
            {block + ".attn1.processor", at::empty({0})}};
  }

 private:
  Tensor difference_;
  bool reads_text_;
};

class CustomDiffusion final : public AdapterKind {
 public:
  std::string summary() const override {
    return "Custom Diffusion: the whole key and value matrices of cross-attention";
  }

  AdapterTraits traits(const Options& /*options*/) const override {
    return {.default_targets = {"attn2.to_k", "attn2.to_v"}, .has_diffusers_form = true, .default_rate_share = 0.1};
  }

  std::unique_ptr<LayerAdapter> create(const AdapterSite& site, const Uniform& /*uniform*/,
                                       const Options& /*options*/) const override {
    if (!reads_text(site)) return nullptr;
    return std::make_unique<Difference>(at::zeros({site.out, site.in}, at::device(site.device)), site);
  }

  std::map<std::string, std::string> suffixes() const override { return {{"diff", "diff"}}; }

  std::unique_ptr<LayerAdapter> read(const AdapterSite& site, std::vector<StoredUpdate>& updates) const override {
    if (!updates[0].tensors.contains("diff")) return nullptr;
    Tensor whole = at::zeros({site.out, site.in});
    for (StoredUpdate& stored : updates) {
      const Tensor part = stored.take("diff");
      if (!part.defined() || part.sizes() != at::IntArrayRef{stored.rows.count, site.in}) stored.does_not_fit(site);
      whole += on_all_rows(stored.rows.reordered(part), stored.rows, site);
    }
    return std::make_unique<Difference>(whole.to(site.device), site);
  }
};

}  // namespace

std::unique_ptr<AdapterKind> custom_diffusion() { return std::make_unique<CustomDiffusion>(); }

}  // namespace adapters
