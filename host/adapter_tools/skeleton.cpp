#include "adapter_tools/skeleton.h"

#include "config/components.h"
#include "model/layouts.h"

namespace gesso {
namespace {

/// Configs in memory, with no weights and no tokenizer.
class OnlyConfigs final : public ModelFiles {
 public:
  explicit OnlyConfigs(TextFiles files) : files_(std::move(files)) {}

  bool has(const std::string& name) const override { return files_.contains(name); }
  ConfigFile config(const std::string& name) const override {
    if (!has(name)) fail("The family's miniature has no ", name, ". Tell its author.");
    return {name, files_.at(name)};
  }
  const StoredTensors* single_file() const override { return nullptr; }
  StoredTensors read_header(const fs::path& /*path*/) const override { return {}; }
  void describe(const std::string& name, const std::string& json) override { files_[name] = json; }
  void locate(const std::string& /*folder*/, StoredTensors /*tensors*/) override {}
  std::function<fs::path()> tokenizer(const std::string& folder, const std::vector<std::string>& /*on_hub*/) override {
    return [folder] { return fs::path(folder); };
  }
  void assume_identity(const std::string& /*folder*/, const std::string& /*layer*/, int64_t /*features*/) override {}

 private:
  TextFiles files_;
};

struct Declarations final : Networks {
  Scope add(NetworkSpec spec) override {
    networks.push_back(std::make_shared<Network>(Network{.spec = std::move(spec)}));
    return Scope(std::make_shared<const ScopeState>(ScopeState{.network = networks.back()}));
  }

  ModelInfo open(const Family& family, ModelFiles& files, const Options& options) {
    const std::unique_ptr<Model> model = family.open(files, options, *this);
    const void* paths = model->extension(adapter_paths);
    for (const auto& network : networks) {
      if (paths != nullptr && network->spec.role == Role::denoiser)
        network->adapter_paths = *static_cast<const AdapterPaths*>(paths);
    }
    return model->info();
  }

  std::vector<std::shared_ptr<Network>> networks;
};

/// Holds the last weight that was asked for, in fp32.
class FromFiles final : public Residence {
 public:
  FromFiles(const ModelSource& source, const std::vector<std::shared_ptr<Network>>& networks) : source_(source) {
    for (const auto& network : networks) {
      for (const auto& weight : network->weights) networks_[weight.get()] = network.get();
    }
  }

  Stored fetch(const WeightState& weight) override { return {whole_value(weight)}; }

  Tensor whole_value(const WeightState& weight) override {
    if (last_ == &weight) return value_;
    const Network* network = networks_.at(&weight);
    if (!tensors_.contains(network)) tensors_[network] = open_weights(*network, source_.weights(network->spec));
    value_ = at::empty(weight.shape);
    for (const auto& [name, rows] : parts_of(weight, value_)) tensors_[network].at(name).copy_to(rows);
    last_ = &weight;
    return value_;
  }

 private:
  const ModelSource& source_;
  std::map<const WeightState*, const Network*> networks_;
  std::map<const Network*, FileTensors> tensors_;
  const WeightState* last_ = nullptr;
  Tensor value_;
};

/// Whatever a key with its prefix names is then known to be left out.
std::shared_ptr<Network> without_weights(NetworkSpec spec) {
  spec.known_name = [](const std::string&) { return std::optional<std::string>(); };
  return std::make_shared<Network>(Network{.spec = std::move(spec)});
}

}  // namespace

void Skeleton::use_values(std::shared_ptr<Residence> residence) {
  values = std::move(residence);
  for (const auto& network : networks) {
    for (const auto& weight : network->weights) weight->residence = values.get();
  }
}

Skeleton miniature_of(const Family& family, ModelInfo& info) {
  OnlyConfigs files(family.miniature());
  Declarations declared;
  info = declared.open(family, files, default_options(family, "model"));
  std::erase_if(declared.networks, [](const auto& network) { return network->spec.adapter_prefix.empty(); });
  return {.name = info.name, .networks = declared.networks};
}

// Families declare their networks before they compare one's sizes with another's, so that refusal comes too late to
// matter.
std::shared_ptr<Network> changed_network(const Family& family, const std::string& folder, const std::string& changes,
                                         bool replaces_config) {
  OnlyConfigs files(family.miniature());
  const std::string config = folder + "/config.json";
  files.describe(config, replaces_config ? changes : files.config(config).dump(changes));
  Declarations declared;
  const auto found = [&] {
    const auto place = std::ranges::find(declared.networks, folder, [](const auto& one) { return one->spec.folder; });
    return place != declared.networks.end() ? *place : nullptr;
  };
  try {
    declared.open(family, files, default_options(family, "model"));
  } catch (const Error&) {
    return found();
  }
  return found();
}

StoredModel::StoredModel(const Config& config) : source_(config.model, config.tokenizers) {
  const Family& family = *config.family.component;
  try {
    Declarations declared;
    skeleton_.name = declared.open(family, source_, config.family.options).name;
    skeleton_.networks = declared.networks;
  } catch (const Error&) {
    if (source_.single_file() == nullptr) throw;
    declare_parts(family);
    const auto is_denoiser = [](const auto& one) { return one->spec.role == Role::denoiser && !one->weights.empty(); };
    if (std::ranges::none_of(skeleton_.networks, is_denoiser)) throw;
    skeleton_.name = fs::path(config.model).filename();
  }
  skeleton_.use_values(std::make_shared<FromFiles>(source_, skeleton_.networks));
}

/// Those that the family found in the file before it missed another.
void StoredModel::declare_parts(const Family& family) {
  ModelInfo info;
  const std::map<std::string, std::string> configs = source_.configs();
  for (const auto& tiny : miniature_of(family, info).networks) {
    const std::string& folder = tiny->spec.folder;
    const auto config = configs.find(folder + "/config.json");
    const auto own = source_.is_located(folder) && config != configs.end()
                         ? changed_network(family, folder, config->second, /*replaces_config=*/true)
                         : nullptr;
    if (own) own->adapter_paths = tiny->adapter_paths;
    if (own) open_weights(*own, source_.weights(own->spec));
    skeleton_.networks.push_back(own ? own : without_weights(tiny->spec));
  }
}

}  // namespace gesso
