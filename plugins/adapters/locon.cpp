// LoCon: a LoRA whose down matrix, on a convolution, has that layer's window.

#include "convolutions.h"
#include "lora.h"

namespace adapters {
namespace {

class LoconKind final : public LoraKind {
 public:
  std::string summary() const override { return "LoCon: a LoRA that adapts a UNet's convolutions too"; }

  std::vector<Option> options() const override {
    std::vector<Option> all = convolution_options();
    std::ranges::copy(LoraKind::options(), std::back_inserter(all));
    return all;
  }

  AdapterTraits traits(const Options& options) const override {
    AdapterTraits traits = LoraKind::traits(options);
    traits.takes_convolutions = wants_convolutions(options);
    return traits;
  }

  std::unique_ptr<LayerAdapter> create(const AdapterSite& site, const Uniform& uniform,
                                       const Options& options) const override {
    return LoraKind::create(site, uniform, options_for(site, options));
  }

  std::map<std::string, std::string> suffixes() const override {
    std::map<std::string, std::string> all = LoraKind::suffixes();
    all["lora_mid.weight"] = "lora_mid.weight";
    return all;
  }

  std::unique_ptr<LayerAdapter> read(const AdapterSite& site, std::vector<StoredUpdate>& updates) const override {
    if (!has_magnitudes(updates[0])) fold_core(site, updates[0], "lora_mid.weight", "lora_down.weight");
    return LoraKind::read(site, updates);
  }
};

}  // namespace

std::unique_ptr<AdapterKind> locon() { return std::make_unique<LoconKind>(); }

}  // namespace adapters
