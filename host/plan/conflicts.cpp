#include "plan/conflicts.h"

#include <gesso/error.h>
#include <gesso/objective.h>
#include <gesso/optimizer.h>

namespace gesso {
namespace {

/// The setting that rules out a strategy with fixed addresses, or nothing.
std::string moving_setting(const Config& config) {
  const Config::Memory& memory = config.memory;
  if (config.distributed.strategy == "fsdp" && config.distributed.shard_ranks > 1)
    return "distributed.strategy = \"fsdp\"";
  if (memory.swapped.value_or(0) > 0) return "memory.stream";
  if (memory.offload_optimizer == true) return "memory.offload_optimizer";
  return memory.offload_inputs == true ? "memory.offload_inputs" : "";
}

}  // namespace

std::string obstacle(const Config& config, const StrategyTraits& traits) {
  if (!traits.obstacle.empty()) return traits.obstacle;
  if (const std::string key = moving_setting(config); traits.fixes_addresses && !key.empty())
    return "it needs tensors to stay where they are, and " + key + " moves them";
  if (traits.frozen_format.empty()) return "";
  const std::string needs = "its options need frozen weights in " + traits.frozen_format;
  if (!config.is_frozen(Role::denoiser)) return needs + ", and adapter.name is \"none\"";
  const std::string& quantize = config.memory.quantize;
  return quantize == "none" || quantize == "auto" || quantize == traits.frozen_format
             ? ""
             : concat(needs, ", and memory.quantize is \"", quantize, "\"");
}

bool optimizer_takes_shards(const Config& config) {
  return !config.trains(Trainable::Kind::weights) ||
         config.optimizer.component->traits(config.optimizer.options).takes_shards;
}

void check_settings(const Config& config) {
  const Config::Memory& memory = config.memory;
  if (memory.offload_optimizer == true &&
      !config.optimizer.component->traits(config.optimizer.options).steps_separately) {
    fail("memory.offload_optimizer is true, but optimizer.name is \"", config.optimizer.name,
         "\", which steps all weights at once. Change one.");
  }
  if (config.distributed.strategy == "fsdp" && !optimizer_takes_shards(config))
    fail("distributed.strategy is \"fsdp\", but optimizer.name is \"", config.optimizer.name,
         "\", which needs whole tensors. Change one.");
  const auto& objective = config.objective.kind;
  if (objective.component->traits(objective.options).needs_base &&
      (config.trains(Trainable::Kind::weights) || !config.words.empty())) {
    fail("objective.name is \"", objective.name, "\", which compares with the base model, but ",
         config.words.empty() ? concat("adapter.name is \"", config.adapter.kind.name, "\"")
                              : "[[embeddings]] change that too",
         ". Change one.");
  }
  if (config.is_frozen(Role::denoiser)) return;
  if (memory.quantize != "none" && memory.quantize != "auto")
    fail("memory.quantize is for frozen weights, but adapter.name is \"none\". Change one.");
  const bool can_offload = memory.offload_optimizer != false &&
                           config.optimizer.component->traits(config.optimizer.options).steps_separately;
  if (memory.swapped.value_or(0) > 0 && !can_offload) {
    fail(
        "Block swap (memory.stream) keeps trained weights in RAM, so their optimizer must be there too, which "
        "memory.offload_optimizer or optimizer.name rules out. Change one.");
  }
}

std::vector<Chosen<Strategy>> usable_strategies(const Config& config, const Platform& platform) {
  std::vector<Chosen<Strategy>> usable;
  std::string why;
  for (const Chosen<Strategy>& strategy : config.strategies) {
    const std::string found = obstacle(config, strategy.component->traits(platform, strategy.options));
    if (found.empty()) usable.push_back(strategy);
    why = concat("compile.name = \"", strategy.name, "\" cannot be used: ", found, ". Change one.");
  }
  if (usable.empty()) fail(why);
  return usable;
}

}  // namespace gesso
