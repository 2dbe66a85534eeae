#include "plan/chooser.h"

#include <gesso/optimizer.h>

#include "memory/loaded.h"
#include "plan/conflicts.h"
#include "plan/cost.h"
#include "plan/forecast.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Quantising changes the numbers, so "auto" takes it only where it is at least this much faster.
const std::map<std::string, double> quality_penalty{
    {"none", 1}, {"int8", 1.15}, {"int8-rotated", 1.15}, {"fp8", 1.2}, {"nf4", 1.5}};

}  // namespace

Bytes with_headroom(const Plan& plan, const Phase& phase) {
  constexpr int64_t small_workspaces = 16 << 20;
  const int64_t room = plan.execution.device.get().is_cpu()
                           ? std::min(phase.device.total() / 25, small_workspaces + phase.device.activations / 10)
                           : 0;
  return {.device = phase.device.total() + room, .host = phase.host.total()};
}

std::vector<bool> either(std::optional<bool> chosen, bool possible) {
  return chosen || !possible ? std::vector{chosen.value_or(false)} : std::vector{false, true};
}

bool can_shard(const Plan& plan) {
  return plan.config.distributed.shard_ranks > 1 && !plan.execution.traits.fixes_addresses &&
         optimizer_takes_shards(plan.config);
}

Chooser::Chooser(Plan& plan, const OpenedModel& opened, std::optional<std::string> fixed_quantize)
    : plan_(plan),
      opened_(opened),
      memory_(plan.config.memory),
      denoiser_(opened.network(Role::denoiser)),
      fixed_quantize_(std::move(fixed_quantize)) {}

void Chooser::use(const Chosen<Strategy>& strategy) {
  plan_.execution.strategy = strategy;
  plan_.execution.traits = strategy.component->traits(plan_.execution.platform(), strategy.options);
  traced_.clear();
}

void Chooser::shard_over(int64_t ranks) {
  plan_.execution.sharding.ranks = ranks;
  traced_.clear();
}

MemoryChoices Chooser::space() const {
  const bool may_move = !plan_.execution.traits.fixes_addresses;
  const auto range = [](std::optional<int64_t> chosen, size_t blocks, bool possible) {
    const auto all = static_cast<int64_t>(blocks);
    return chosen ? Range{std::min(*chosen, all), std::min(*chosen, all)} : Range{0, possible ? all : 0};
  };
  const bool steps_separately =
      plan_.config.optimizer.component->traits(plan_.config.optimizer.options).steps_separately;
  MemoryChoices space{.quantize = {memory_.quantize},
                      .micro_batches = {},
                      .checkpointed = range(memory_.checkpointed, denoiser_.blocks.size(), true),
                      .swapped = range(memory_.swapped, outermost_blocks(denoiser_).size(), may_move),
                      .offload_activations = either(memory_.offload_inputs, may_move),
                      .mapped = memory_.pin || plan_.execution.device.get().is_cpu() ? std::vector{memory_.pin != true}
                                                                                     : std::vector{false, true},
                      .optimizer_on_host = either(memory_.offload_optimizer, may_move && steps_separately),
                      .swap_needs_optimizer_on_host = !plan_.config.is_frozen(Role::denoiser)};
  if (memory_.selective) space.selective = MemoryChoices::Selective::always;
  if (!memory_.checkpointed && plan_.forecast.work.selective_flops < plan_.forecast.work.forward.flops())
    space.selective = MemoryChoices::Selective::first;
  if (plan_.execution.sharded()) space.mapped = {false};
  if (memory_.quantize == "auto") space.quantize = {"none", "int8", "nf4"};
  if (memory_.quantize == "auto" && (fixed_quantize_ || !plan_.config.is_frozen(Role::denoiser)))
    space.quantize = {fixed_quantize_.value_or("none")};
  if (!plan_.execution.traits.frozen_format.empty()) space.quantize = {plan_.execution.traits.frozen_format};
  // Each size is the least that gives its number of micro-batches.
  const int64_t most = std::min(plan_.config.train.batch_size, plan_.images_per_rank());
  for (int64_t micro_batches = 1; space.micro_batches.empty() || space.micro_batches.back() > 1;
       micro_batches += (micro_batches + 1) / 2)
    space.micro_batches.push_back((most + micro_batches - 1) / micro_batches);
  if (memory_.micro_batch) space.micro_batches = {std::min(*memory_.micro_batch, most)};
  return space;
}

Bytes Chooser::needs(MemorySettings settings) {
  plan_.execution.memory = settings;
  if (settings.swapped == 0) settings.mapped = true;  // these then make no difference, which saves traces
  if (settings.checkpointed == 0) settings.offload_activations = false;
  if (!traced_.contains(settings)) {
    plan_.execution.decode_tile = memory_.vae_tile.value_or(0);
    Peaks peaks = trace_training(plan_, opened_);
    const auto fits = [&](const Phase& phase) { return plan_.execution.budgets.hold(with_headroom(plan_, phase)); };
    if (!memory_.vae_tile && !fits(peaks.sampling) && peaks.sampling.device.total() > peaks.step.device.total()) {
      plan_.execution.decode_tile = std::max(plan_.data.prompts[0].size.width, plan_.data.prompts[0].size.height) / 4;
      peaks = trace_training(plan_, opened_);
    }
    traced_[settings] = {peaks, plan_.execution.decode_tile};
  }
  std::tie(plan_.forecast.peaks, plan_.execution.decode_tile) = traced_.at(settings);
  Bytes most;
  for (const Phase* phase :
       {&plan_.forecast.peaks.step, &plan_.forecast.peaks.sampling, &plan_.forecast.peaks.saving}) {
    const Bytes needed = with_headroom(plan_, *phase);
    most = {.device = std::max(most.device, needed.device), .host = std::max(most.host, needed.host)};
  }
  return most;
}

double Chooser::cost(const MemorySettings& settings) const {
  return step_seconds(plan_, denoiser_, settings, plan_.forecast.speeds) * quality_penalty.at(settings.quantize);
}

std::optional<MemorySettings> Chooser::fit(const MemoryChoices& within, const Budgets& budgets) {
  const auto found = cheapest_fit(
      within, budgets, [&](const MemorySettings& settings) { return needs(settings); },
      [&](const MemorySettings& settings) { return cost(settings); });
  if (found) needs(*found);
  return found;
}

std::optional<MemorySettings> Chooser::quantized_alternative() {
  constexpr double worth_saying = 1.1;
  const MemorySettings chosen = plan_.execution.memory;
  if (chosen.swapped == 0 || memory_.swapped || !plan_.config.is_frozen(Role::denoiser) ||
      plan_.forecast.work.packed_values > 0 || !plan_.execution.traits.frozen_format.empty() ||
      !(plan_.execution.on_gpu() || is_worth_timing(plan_)))
    return std::nullopt;
  const auto seconds = [&](const MemorySettings& of) {
    return step_seconds(plan_, denoiser_, of, plan_.forecast.speeds);
  };
  MemorySettings best = chosen;
  const auto consider = [&](const char* format) {
    MemoryChoices narrower = space();
    narrower.quantize = {format};
    const auto found = fit(narrower, plan_.execution.budgets);
    if (found && (seconds(best) >= worth_saying * seconds(*found) ||
                  (streams_from_disk(plan_, best) && !streams_from_disk(plan_, *found))))
      best = *found;
  };
  if (chosen.quantize == "none") consider("int8");
  if (chosen.quantize != "nf4" && streams_from_disk(plan_, best)) consider("nf4");
  needs(chosen);
  return best != chosen ? std::optional(best) : std::nullopt;
}

std::string Chooser::explain_misfit() {
  const MemoryChoices allowed = space();
  const std::string advice = way_out(allowed);
  const Bytes least =
      needs(leanest(allowed, plan_.execution.budgets, [&](const MemorySettings& settings) { return needs(settings); }));
  return shortfall(least, "This run") + advice;
}

std::string Chooser::shortfall(const Bytes& least, const std::string& what) const {
  const Budgets& budgets = plan_.execution.budgets;
  if (budgets.host && least.host > *budgets.host) {
    return concat(what, " needs ", format_bytes(least.host), " of RAM at least, and memory.host_budget is ",
                  format_bytes(*budgets.host), ". ");
  }
  const bool together = least.device <= budgets.device.value_or(least.device);
  return concat(what, " needs ", format_bytes(least.device + (together ? least.host : 0)),
                " at least and the budget is ", format_bytes(together ? *budgets.both : *budgets.device), ". ");
}

std::string Chooser::way_out(const MemoryChoices& allowed) {
  const auto fitting = [&](const std::string& setting, const MemoryChoices& within) {
    const auto found = fit(within, plan_.execution.budgets);
    return found ? concat("It fits with ", setting, " (", format_bytes(needs(*found).device), ").") : "";
  };
  const Config::Memory original = memory_;
  std::vector<std::string> freed;
  const auto free = [&](const char* key, auto& value) {
    if (std::exchange(value, std::nullopt)) freed.push_back(concat("memory.", key, " = \"auto\""));
  };
  free("recompute", memory_.checkpointed);
  free("stream", memory_.swapped);
  free("pin", memory_.pin);
  free("pass_size", memory_.micro_batch);
  free("offload_inputs", memory_.offload_inputs);
  free("offload_optimizer", memory_.offload_optimizer);
  if (std::exchange(plan_.execution.traits.fixes_addresses, false)) freed.emplace_back("compile.name = \"auto\"");
  traced_.clear();
  std::string advice = freed.empty() ? "" : fitting(join(freed), space());
  memory_ = original;
  use(plan_.execution.strategy);

  if (advice.empty() && !plan_.execution.sharded() && can_shard(plan_)) {
    shard_over(plan_.config.distributed.shard_ranks);
    advice = fitting("distributed.strategy = \"fsdp\"", space());
    shard_over(1);
  }
  for (const char* format : {"int8", "nf4"}) {
    MemoryChoices quantized = allowed;
    quantized.quantize = {format};
    if (advice.empty() && plan_.config.is_frozen(Role::denoiser) && plan_.execution.traits.frozen_format.empty())
      advice = fitting(concat("memory.quantize = \"", format, "\""), quantized);
  }
  if (!advice.empty()) return advice;
  return plan_.config.is_frozen(Role::denoiser)
             ? "No memory setting makes it fit. Lower the resolution, the rank or sample.size, or use more memory."
             : "No memory setting makes it fit. Try optimizer.name = \"adafactor\" with train.weights = \"bf16\", a "
               "lower resolution, or an adapter.";
}

}  // namespace gesso
