#include "trainables/attach.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fnmatch.h>
#include <gesso/log.h>

#include <set>

#include "trainables/adapter_keys.h"
#include "trainables/adapter_reader.h"
#include "util/random.h"
#include "util/text.h"

namespace gesso {
namespace {

/// A pattern matches a whole path or, as in PEFT, its last words. A fused matrix matches if any of its parts does.
bool matches(const std::string& pattern, const LinearSite& layer) {
  if (pattern == "blocks" || pattern == "all") return !layer.window && (layer.in_block || pattern == "all");
  return std::ranges::any_of(layer.parts, [&](const Linear::Part& part) {
    return fnmatch(pattern.c_str(), part.name.c_str(), 0) == 0 ||
           fnmatch(("*." + pattern).c_str(), part.name.c_str(), 0) == 0;
  });
}

using Presets = decltype(ModelInfo::target_presets);

Presets presets_for(const Network& network, const ModelInfo& info, const AdapterTraits& traits) {
  Presets presets = network.spec.role == Role::denoiser ? info.target_presets : Presets();
  presets.insert({{"default", {"blocks"}}, {"blocks", {"blocks"}}, {"all", {"all"}}});
  if (!traits.default_targets.empty()) presets["default"] = traits.default_targets;
  if (traits.takes_convolutions && presets.contains("convolutions"))
    std::ranges::copy(presets["convolutions"], std::back_inserter(presets["default"]));
  return presets;
}

std::set<const LinearSite*> targets_in(const Network& network, const std::vector<std::string>& targets,
                                       const ModelInfo& info, const Chosen<AdapterKind>& kind) {
  const AdapterTraits traits = kind.component->traits(kind.options);
  Presets presets = presets_for(network, info, traits);
  std::set<const LinearSite*> found;
  for (const std::string& target : targets) {
    const std::vector<std::string> patterns = presets.contains(target) ? presets[target] : std::vector{target};
    bool any = false;
    for (const auto& layer : traits.takes_convolutions ? network.layers() : network.linears) {
      if (layer->unused ||
          std::ranges::none_of(patterns, [&](const std::string& pattern) { return matches(pattern, *layer); }))
        continue;
      found.insert(layer.get());
      any = true;
    }
    if (any) continue;
    if (target == "default") {
      fail("adapter.name is \"", kind.name, "\", which trains ", join(patterns, " and "), ", but ", info.name,
           " has no such layer. Change one.");
    }
    std::vector<std::string> names;
    names.reserve(presets.size());
    for (const auto& [name, members] : presets) names.push_back(name);
    fail("adapter.targets has \"", target, "\", which matches no ", traits.takes_convolutions ? "" : "linear ",
         "layer of ", info.name, ". Use a preset (", join(names), "), or a pattern for paths such as ",
         network.linears.back()->parts[0].name, ".");
  }
  return found;
}

bool is_adapted(const Network& network) {
  return !network.offset_sources.empty() ||
         std::ranges::any_of(network.layers(), [](const auto& layer) { return layer->adapter != nullptr; });
}

void detach_from(Network& network) {
  for (const auto& layer : network.layers()) {
    layer->adapter.reset();
    layer->frozen.clear();
  }
  for (const auto& weight : network.weights) {
    weight->offset.reset();
    weight->new_rows.clear();
  }
  network.offset_sources.clear();
}

/// No setting trains such an encoder, and its cached outputs are those of the base model.
void leave_out_frozen_encoders(const OpenedModel& opened, const AdapterSettings& settings, at::Device device) {
  for (const TextEncoder* encoder : opened.model().text_encoders()) {
    for (Network* network : opened.networks_of(*encoder)) {
      if (encoder->trainable() || !is_adapted(*network)) continue;
      detach_from(*network);
      if (device.is_meta()) continue;
      log::warn(concat("adapter.init_from (", settings.init_from.string(), ") has layers in ", network->spec.folder,
                       ", which Gesso does not train. The run and its exports are without them."));
    }
  }
}

void attach_initial_adapters(const OpenedModel& opened, const std::vector<TrainedNetwork>& trained,
                             const AdapterSettings& settings, at::Device device) {
  attach_file(opened, settings.init_from, settings.readers, {.device = device, .to_train = true});
  leave_out_frozen_encoders(opened, settings, device);
  for_each_adapter(opened, [&](const Network&, const LinearSite&, const AttachedAdapter& adapter) {
    if (adapter.kind() == settings.kind.name) return;
    fail("adapter.init_from (", settings.init_from.string(), ") is a ", adapter.kind(), ", but adapter.name is \"",
         settings.kind.name, "\". Make them agree.");
  });
  for (const auto& network : opened.networks()) {
    const auto adapts_it = [&](const TrainedNetwork& one) {
      return one.network == network.get() && one.trainable->kind == Trainable::Kind::adapter;
    };
    if (is_adapted(*network) && std::ranges::none_of(trained, adapts_it)) {
      fail("adapter.init_from (", settings.init_from.string(), ") has layers in ", network->spec.folder,
           ", which this run does not train. Set adapter.text_encoders = true, or use another file.");
    }
  }
  if (!device.is_meta() &&
      std::ranges::any_of(trained, [](const TrainedNetwork& one) { return !one.network->offset_sources.empty(); }))
    log::warn(
        "adapter.init_from also changes biases, norms or embeddings. Those changes are kept but not trained, "
        "and only the export in kohya's form has them.");
}

/// Its first values are drawn on the CPU, so every device starts alike.
std::shared_ptr<Adapter> fresh_adapter(const Chosen<AdapterKind>& kind, const AdapterSite& site, Random random) {
  const auto uniform = [&](const Shape& shape, double bound) {
    if (site.device.is_meta()) return at::empty(shape, at::kMeta);
    return at::empty(shape).uniform_(-bound, bound, at::detail::createCPUGenerator(random.next())).to(site.device);
  };
  std::unique_ptr<LayerAdapter> own = kind.component->create(site, uniform, kind.options);
  return own ? std::make_shared<AttachedAdapter>(kind.name, std::move(own), site) : nullptr;
}

}  // namespace

void attach_adapters(const Config& config, const OpenedModel& opened, const AdapterControl& control,
                     at::Device device) {
  const at::NoGradGuard no_grad;
  const std::vector<TrainedNetwork> trained = trained_networks(config, opened);
  if (!config.adapter.init_from.empty() && config.trains(Trainable::Kind::adapter))
    attach_initial_adapters(opened, trained, config.adapter, device);
  // Convolutions are numbered apart, so that a linear layer starts alike with them and without.
  int64_t linears = 0;
  int64_t convolutions = 1 << 19;
  for (const auto& [network, trainable] : trained) {
    if (trainable->kind != Trainable::Kind::adapter) continue;
    const std::set<const LinearSite*> targets =
        targets_in(*network, trainable->targets, opened.info(), config.adapter.kind);
    for (const auto& layer : network->layers()) {
      int64_t& position = layer->window ? convolutions : linears;
      const Random random(config.train.seed, Purpose::adapter, position++);
      if (!layer->adapter && targets.contains(layer.get()))
        layer->adapter = fresh_adapter(config.adapter.kind, site_of(*network, *layer, device), random);
      if (AttachedAdapter* adapter = adapter_on(*layer)) adapter->start_training(control, position);
    }
    if (!is_adapted(*network)) {
      fail("The adapter ", config.adapter.kind.name, " takes none of the chosen layers in ", network->spec.folder,
           " of ", opened.info().name, ". Change adapter.targets, adapter.text_encoders or adapter.name.");
    }
  }
}

void detach_adapters(const OpenedModel& opened) {
  for (const auto& network : opened.networks()) detach_from(*network);
}

std::vector<RankCount> ranks_of(const OpenedModel& opened) {
  std::vector<RankCount> counts;
  for_each_adapter(opened, [&](const Network&, const LinearSite&, const AttachedAdapter& adapter) {
    const auto found = adapter.own().rank();
    if (!found) return;
    // Files hold alpha in fp32 at best.
    const RankCount own{found->rank, static_cast<float>(found->scale * static_cast<double>(found->rank))};
    const auto known = std::ranges::find_if(
        counts, [&](const RankCount& one) { return one.rank == own.rank && one.alpha == own.alpha; });
    ++(known != counts.end() ? *known : counts.emplace_back(own)).layers;
  });
  std::ranges::stable_sort(counts, std::greater(), &RankCount::layers);
  return counts;
}

// |BA|^2 is the sum of (B'B) * (AA'), so the update is never formed.
void limit_norms(const OpenedModel& opened, double most) {
  for_each_adapter(opened, [&](const Network&, const LinearSite&, const AttachedAdapter& adapter) {
    const auto [down, up, scale, first_row] = adapter.update();
    const Tensor square = (up.t().mm(up) * down.mm(down.t())).sum() * std::pow(scale / most, 2);
    const Tensor factor = square.clamp_min(1).pow(-0.25);
    down.mul_(factor);
    up.mul_(factor);
  });
}

}  // namespace gesso
