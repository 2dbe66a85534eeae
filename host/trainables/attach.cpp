#include "trainables/attach.h"

#include <fnmatch.h>
#include <gesso/log.h>

#include <set>

#include "trainables/adapter_keys.h"
#include "trainables/adapter_reader.h"
#include "util/text.h"

namespace gesso {
namespace {

/// A pattern matches a whole path or, as in PEFT, its last words. A fused matrix matches if any of its parts does.
bool matches(const std::string& pattern, const LinearSite& layer) {
  if (pattern == "blocks" || pattern == "all") return layer.in_block || pattern == "all";
  return std::ranges::any_of(layer.parts, [&](const Linear::Part& part) {
    return fnmatch(pattern.c_str(), part.name.c_str(), 0) == 0 ||
           fnmatch(("*." + pattern).c_str(), part.name.c_str(), 0) == 0;
  });
}

std::set<const LinearSite*> targets_in(const Network& network, std::vector<std::string> targets,
                                       const ModelInfo& info) {
  auto presets = info.target_presets;
  presets.insert({{"default", {"blocks"}}, {"blocks", {"blocks"}}, {"all", {"all"}}});
  if (network.spec.role != Role::denoiser) targets = {"blocks"};

  std::set<const LinearSite*> found;
  for (const std::string& target : targets) {
    const std::vector<std::string> patterns = presets.contains(target) ? presets[target] : std::vector{target};
    bool any = false;
    for (const auto& layer : network.linears) {
      if (std::ranges::none_of(patterns, [&](const std::string& pattern) { return matches(pattern, *layer); }))
        continue;
      found.insert(layer.get());
      any = true;
    }
    if (any) continue;
    std::vector<std::string> names;
    names.reserve(presets.size());
    for (const auto& [name, members] : presets) names.push_back(name);
    fail("adapter.targets has \"", target, "\", which matches no linear layer of ", info.name, ". Use a preset (",
         join(names), "), or a pattern for paths such as ", network.linears.back()->parts[0].name, ".");
  }
  return found;
}

std::vector<const HostAdapter*> adapters_of(const OpenedModel& opened) {
  std::vector<const HostAdapter*> all;
  for (const auto& network : opened.networks()) {
    for (const auto& layer : network->linears) {
      if (const auto* adapter = dynamic_cast<const HostAdapter*>(layer->adapter.get())) all.push_back(adapter);
    }
  }
  return all;
}

bool is_adapted(const Network& network) {
  return !network.offset_sources.empty() ||
         std::ranges::any_of(network.linears, [](const auto& layer) { return layer->adapter != nullptr; });
}

void detach_from(Network& network) {
  for (const auto& layer : network.linears) layer->adapter.reset();
  for (const auto& weight : network.weights) weight->offset.reset();
  network.offset_sources.clear();
}

/// No setting trains such an encoder, and its cached outputs are those of the base model.
void leave_out_frozen_encoders(const OpenedModel& opened, const AdapterSettings& settings, at::Device device) {
  for (const TextEncoder* encoder : opened.model().text_encoders()) {
    if (encoder->trainable() || !is_adapted(opened.network(*encoder))) continue;
    detach_from(opened.network(*encoder));
    if (device.is_meta()) continue;
    log::warn(concat("adapter.init_from (", settings.init_from.string(), ") has layers in ", encoder->folder(),
                     ", which Gesso does not train. The run and its exports are without them."));
  }
}

void check_initial_adapters(const OpenedModel& opened, const std::vector<Network*>& trained,
                            const AdapterSettings& settings) {
  for (const auto& network : opened.networks()) {
    for (const auto& layer : network->linears) {
      if (!layer->adapter) continue;
      const std::string kind = dynamic_cast<const HostAdapter&>(*layer->adapter).kind();
      if (kind != settings.name) {
        fail("adapter.init_from (", settings.init_from.string(), ") is a ", kind, ", but adapter.name is \"",
             settings.name, "\". Make them agree.");
      }
    }
    if (is_adapted(*network) && std::ranges::count(trained, network.get()) == 0) {
      fail("adapter.init_from (", settings.init_from.string(), ") has layers in ", network->spec.folder,
           ", which this run does not train. Set adapter.text_encoders = true, or use another file.");
    }
  }
}

}  // namespace

void attach_adapters(const OpenedModel& opened, const std::vector<Network*>& trained, const AdapterSettings& settings,
                     const Dropout& dropout, int64_t seed, at::Device device) {
  const at::NoGradGuard no_grad;
  if (!settings.init_from.empty()) {
    attach_file(opened, settings.init_from, 1, device);
    leave_out_frozen_encoders(opened, settings, device);
    check_initial_adapters(opened, trained, settings);
    if (!device.is_meta() &&
        std::ranges::any_of(trained, [](const Network* one) { return !one->offset_sources.empty(); }))
      log::warn(
          "adapter.init_from also changes biases, norms or embeddings. Those changes are kept but not trained, "
          "and only the export in kohya's form has them.");
  }
  int64_t position = 0;
  for (const Network* network : trained) {
    const std::set<const LinearSite*> targets = targets_in(*network, settings.targets, opened.info());
    for (const auto& layer : network->linears) {
      const Random random(seed, Purpose::adapter, position++);
      if (!layer->adapter && targets.contains(layer.get())) {
        layer->adapter =
            (settings.name == "lokr" ? new_lokr : new_lora)(target_of(*network, *layer), settings, random, device);
      }
      if (auto* adapter = dynamic_cast<HostAdapter*>(layer->adapter.get())) {
        adapter->start_training(*layer);
        adapter->use_dropout(dropout, position);
      }
    }
  }
}

void detach_adapters(const OpenedModel& opened) {
  for (const auto& network : opened.networks()) detach_from(*network);
}

std::vector<RankCount> ranks_of(const OpenedModel& opened) {
  std::vector<RankCount> counts;
  for (const HostAdapter* adapter : adapters_of(opened)) {
    const auto rank = adapter->rank();
    if (!rank) continue;
    const auto known = std::ranges::find_if(counts, [&](const RankAndAlpha& one) { return one == *rank; });
    ++(known != counts.end() ? *known : counts.emplace_back(RankCount{*rank})).layers;
  }
  std::ranges::stable_sort(counts, std::greater(), &RankCount::layers);
  return counts;
}

// |BA|^2 is the sum of (B'B) * (AA'), so the update is never formed.
void limit_norms(const OpenedModel& opened, double most) {
  const at::NoGradGuard no_grad;
  for (const HostAdapter* adapter : adapters_of(opened)) {
    const ops::Lora lora = lora_of(*adapter);
    const Tensor square =
        (lora.up.t().mm(lora.up) * lora.down.mm(lora.down.t())).sum() * std::pow(lora.scale / most, 2);
    const Tensor factor = square.clamp_min(1).pow(-0.25);
    lora.down.mul_(factor);
    lora.up.mul_(factor);
  }
}

}  // namespace gesso
