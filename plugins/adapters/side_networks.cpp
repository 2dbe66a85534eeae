// The names and options of the side networks, which the families build.

#include "adapters.h"

namespace adapters {
namespace {

class SideKind final : public AdapterKind {
 public:
  SideKind(std::string summary, std::vector<Option> options)
      : summary_(std::move(summary)), options_(std::move(options)) {}

  std::string summary() const override { return summary_; }
  std::vector<Option> options() const override { return options_; }
  AdapterTraits traits(const Options& /*options*/) const override {
    return {.is_side_network = true, .default_rate_share = 0.1};
  }

  std::unique_ptr<LayerAdapter> create(const AdapterSite& /*site*/, const Uniform& /*uniform*/,
                                       const Options& /*options*/) const override {
    return nullptr;
  }
  std::map<std::string, std::string> suffixes() const override { return {}; }
  std::unique_ptr<LayerAdapter> read(const AdapterSite& /*site*/,
                                     std::vector<StoredUpdate>& /*updates*/) const override {
    return nullptr;
  }

 private:
  std::string summary_;
  std::vector<Option> options_;
};

}  // namespace

std::unique_ptr<AdapterKind> controlnet() {
  return std::make_unique<SideKind>(
      "ControlNet: a copy of the denoiser's first part, which steers it by a control image",
      std::vector<Option>{{"blocks",
                           OptionType::integer,
                           "auto",
                           "How many of a transformer's first blocks are copied; auto is 12 for SD3 and 4 for FLUX.1",
                           1,
                           1000,
                           {"auto"}},
                          {"single_blocks",
                           OptionType::integer,
                           "auto",
                           "The same for FLUX.1's single blocks; auto is 4",
                           0,
                           1000,
                           {"auto"}}});
}

std::unique_ptr<AdapterKind> t2i_adapter() {
  return std::make_unique<SideKind>("T2I-Adapter: a small network that steers SDXL by a control image",
                                    std::vector<Option>());
}

}  // namespace adapters
