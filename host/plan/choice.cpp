#include "plan/choice.h"

#include <gesso/optimizer.h>

#include "memory/loaded.h"
#include "plan/conflicts.h"
#include "plan/cost.h"
#include "plan/disk.h"
#include "plan/forecast.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Quantising changes the numbers, so "auto" takes it only where it is at least this much faster.
const std::map<std::string, double> quality_penalty{{"none", 1}, {"int8", 1.15}, {"fp8", 1.2}, {"nf4", 1.5}};

/// Adds room for what a trace does not see: the libraries' workspaces, and a GPU allocator's fragmentation.
Bytes with_headroom(const Plan& plan, const Phase& phase) {
  constexpr int64_t small_workspaces = 16 << 20;
  const int64_t share = phase.device.total() / 25;
  const int64_t room =
      plan.device.get().is_cpu() ? std::min(share, small_workspaces + phase.device.activations / 10) : share;
  return {.device = phase.device.total() + room, .host = phase.host.total()};
}

std::vector<bool> either(std::optional<bool> chosen, bool possible = true) {
  return chosen || !possible ? std::vector{chosen.value_or(false)} : std::vector{false, true};
}

bool can_shard(const Plan& plan) {
  return plan.config.distributed.shard_ranks > 1 && !plan.traits.fixes_addresses && optimizer_takes_shards(plan.config);
}

class Chooser {
 public:
  Chooser(Plan& plan, const Pipeline& pipeline, std::optional<std::string> fixed_quantize)
      : plan_(plan),
        pipeline_(pipeline),
        memory_(plan.config.memory),
        denoiser_(pipeline.network(Role::denoiser)),
        fixed_quantize_(std::move(fixed_quantize)) {}

  void use(const Chosen<Strategy>& strategy) {
    plan_.strategy = strategy;
    plan_.traits = strategy.component->traits(plan_.platform(), strategy.options);
    traced_.clear();
  }

  void shard_over(int64_t ranks) {
    plan_.sharding.ranks = ranks;
    traced_.clear();
  }

  LeverSpace space() const {
    const bool may_move = !plan_.traits.fixes_addresses;
    const auto range = [](std::optional<int64_t> chosen, size_t blocks, bool possible) {
      const auto all = static_cast<int64_t>(blocks);
      return chosen ? Range{std::min(*chosen, all), std::min(*chosen, all)} : Range{0, possible ? all : 0};
    };
    const bool steps_separately =
        plan_.config.optimizer.component->traits(plan_.config.optimizer.options).steps_separately;
    LeverSpace space{.quantize = {memory_.quantize},
                     .pass_sizes = {},
                     .recomputed = range(memory_.recompute, denoiser_.blocks.size(), true),
                     .streamed = range(memory_.stream, outermost_blocks(denoiser_).size(), may_move),
                     .inputs_on_host = either(memory_.offload_inputs, may_move),
                     .mapped = memory_.pin || plan_.device.get().is_cpu() ? std::vector{memory_.pin != true}
                                                                          : std::vector{false, true},
                     .optimizer_on_host = either(memory_.offload_optimizer, may_move && steps_separately),
                     .streaming_needs_optimizer_on_host = !plan_.config.adapter};
    if (plan_.sharded()) space.mapped = {false};
    if (memory_.quantize == "auto") space.quantize = {"none", "int8", "nf4"};
    if (memory_.quantize == "auto" && (fixed_quantize_ || !plan_.config.adapter))
      space.quantize = {fixed_quantize_.value_or("none")};
    if (!plan_.traits.frozen_format.empty()) space.quantize = {plan_.traits.frozen_format};
    // Each size is the least that gives its number of passes.
    const int64_t most = std::min(plan_.config.train.batch_size, plan_.pictures_per_rank());
    for (int64_t passes = 1; space.pass_sizes.empty() || space.pass_sizes.back() > 1; passes += (passes + 1) / 2)
      space.pass_sizes.push_back((most + passes - 1) / passes);
    if (memory_.pass_size) space.pass_sizes = {std::min(*memory_.pass_size, most)};
    return space;
  }

  /// Leaves the plan with those levers, and with tiled samples if they would not fit otherwise.
  Bytes needs(Levers levers) {
    plan_.levers = levers;
    if (levers.streamed == 0) levers.mapped = true;  // these then make no difference, which saves traces
    if (levers.recomputed == 0) levers.inputs_on_host = false;
    if (!traced_.contains(levers)) {
      plan_.decode_tile = memory_.vae_tile.value_or(0);
      Forecast forecast = trace_training(plan_, pipeline_);
      const auto fits = [&](const Phase& phase) { return plan_.budgets.hold(with_headroom(plan_, phase)); };
      if (!memory_.vae_tile && !fits(forecast.sampling) &&
          forecast.sampling.device.total() > forecast.update.device.total()) {
        plan_.decode_tile = std::max(plan_.samples[0].size.width, plan_.samples[0].size.height) / 4;
        forecast = trace_training(plan_, pipeline_);
      }
      traced_[levers] = {forecast, plan_.decode_tile};
    }
    std::tie(plan_.forecast, plan_.decode_tile) = traced_.at(levers);
    Bytes most;
    for (const Phase* phase : {&plan_.forecast.update, &plan_.forecast.sampling, &plan_.forecast.saving}) {
      const Bytes needed = with_headroom(plan_, *phase);
      most = {.device = std::max(most.device, needed.device), .host = std::max(most.host, needed.host)};
    }
    return most;
  }

  double cost(const Levers& levers) const {
    return update_seconds(plan_, denoiser_, levers, nominal_speeds(plan_.device.get())) *
           quality_penalty.at(levers.quantize);
  }

  /// Leaves the plan with the result, if there is one.
  std::optional<Levers> fit(const LeverSpace& within, const Budgets& budgets) {
    const auto found = cheapest_fit(
        within, budgets, [&](const Levers& levers) { return needs(levers); },
        [&](const Levers& levers) { return cost(levers); });
    if (found) needs(*found);
    return found;
  }

  /// Leaves the plan at its leanest.
  std::string explain_misfit() {
    const LeverSpace allowed = space();
    const std::string advice = way_out(allowed);
    const Bytes least = needs(leanest(allowed, plan_.budgets, [&](const Levers& levers) { return needs(levers); }));
    return shortfall(least, "This run") + advice;
  }

  std::string shortfall(const Bytes& least, const std::string& what) const {
    const Budgets& budgets = plan_.budgets;
    if (budgets.host && least.host > *budgets.host) {
      return concat(what, " needs ", format_bytes(least.host), " of host memory at least, and memory.host_budget is ",
                    format_bytes(*budgets.host), ". ");
    }
    const bool together = least.device <= budgets.device.value_or(least.device);
    return concat(what, " needs ", format_bytes(least.device + (together ? least.host : 0)),
                  " at least and the budget is ", format_bytes(together ? *budgets.both : *budgets.device), ". ");
  }

 private:
  /// Tries, one at a time, the settings that hold the choice back.
  std::string way_out(const LeverSpace& allowed) {
    const auto fitting = [&](const std::string& setting, const LeverSpace& within) {
      const auto found = fit(within, plan_.budgets);
      return found ? concat("It fits with ", setting, " (", format_bytes(needs(*found).device), ").") : "";
    };
    const Config::Memory original = memory_;
    std::vector<std::string> freed;
    const auto free = [&](const char* key, auto& value) {
      if (std::exchange(value, std::nullopt)) freed.push_back(concat("memory.", key, " = \"auto\""));
    };
    free("recompute", memory_.recompute);
    free("stream", memory_.stream);
    free("pin", memory_.pin);
    free("pass_size", memory_.pass_size);
    free("offload_inputs", memory_.offload_inputs);
    free("offload_optimizer", memory_.offload_optimizer);
    if (std::exchange(plan_.traits.fixes_addresses, false)) freed.emplace_back("compile.name = \"auto\"");
    traced_.clear();
    std::string advice = freed.empty() ? "" : fitting(join(freed), space());
    memory_ = original;
    use(plan_.strategy);

    if (advice.empty() && !plan_.sharded() && can_shard(plan_)) {
      shard_over(plan_.config.distributed.shard_ranks);
      advice = fitting("distributed.strategy = \"fsdp\"", space());
      shard_over(1);
    }
    for (const char* format : {"int8", "nf4"}) {
      LeverSpace quantized = allowed;
      quantized.quantize = {format};
      if (advice.empty() && plan_.config.adapter && plan_.traits.frozen_format.empty())
        advice = fitting(concat("memory.quantize = \"", format, "\""), quantized);
    }
    if (!advice.empty()) return advice;
    return plan_.config.adapter
               ? "No memory setting makes it fit. Lower the resolution, the rank or sample.size, or use more memory."
               : "No memory setting makes it fit. Try optimizer.name = \"adafactor\" with train.weights = \"bf16\", a "
                 "lower resolution, or an adapter.";
  }

  Plan& plan_;
  const Pipeline& pipeline_;
  Config::Memory memory_;
  const Network& denoiser_;
  std::optional<std::string> fixed_quantize_;
  std::map<Levers, std::pair<Forecast, int64_t>> traced_;
};

/// Returns why it does not fit, if it does not.
std::string choose_encoding(Plan& plan, const Pipeline& pipeline, const Chooser& chooser) {
  const auto fits = [&] {
    plan.forecast.encoding = trace_encoding(plan, pipeline);
    return plan.budgets.hold(with_headroom(plan, plan.forecast.encoding));
  };
  for (const bool streams : either(plan.config.memory.stream_encoders)) {
    plan.stream_encoders = streams;
    if (fits()) return "";
  }
  const Phase least = plan.forecast.encoding;
  std::string advice = "Lower the resolution or model.max_tokens, or use more memory.";
  Plan other = plan;
  other.stream_encoders = true;
  for (const int64_t tile : {plan.encode_tile, int64_t{512}, int64_t{256}}) {
    other.encode_tile = tile;
    const Bytes needed = with_headroom(plan, trace_encoding(other, pipeline));
    if (!plan.budgets.hold(needed)) continue;
    advice = concat("It fits with ",
                    tile == plan.encode_tile ? "memory.stream_encoders = true" : concat("memory.vae_tile = ", tile),
                    " (", format_bytes(needed.device), ").");
    break;
  }
  return chooser.shortfall(with_headroom(plan, least), "Encoding") + advice;
}

/// "auto" takes at most half of the host's spare memory for the copy. Returns why it does not fit, if it does not.
std::string choose_saving(Plan& plan) {
  const std::optional<bool> chosen = plan.config.memory.save_in_background;
  const int64_t copy = checkpoint_bytes(plan) / plan.sharding.ranks;
  const auto fits = [&](int64_t more) {
    return std::ranges::all_of(std::array{plan.forecast.update, plan.forecast.sampling, plan.forecast.saving},
                               [&](Phase phase) {
                                 phase.host.activations += more;
                                 return plan.budgets.hold(with_headroom(plan, phase));
                               });
  };
  const bool saves_midway = plan.config.output.save_every.updates(plan.order.updates_per_epoch()) < plan.updates;
  plan.save_in_background = saves_midway && chosen.value_or(fits(2 * copy));
  if (!plan.save_in_background) return "";
  const bool holds = fits(copy);
  plan.forecast.saving.host.activations += copy;
  return holds
             ? ""
             : concat(
                   "memory.save_in_background needs ", format_bytes(copy),
                   " more of the host's memory than the run, and memory.host_budget has no room for that. Remove it.");
}

/// A strategy that fixes addresses needs more memory, so "auto" takes it only if that costs no lever.
void upgrade_strategy(Plan& plan, Chooser& chooser, const std::vector<Chosen<Strategy>>& strategies,
                      const Budgets& budgets) {
  const Levers found = plan.levers;
  const Chosen<Strategy> base = plan.strategy;
  if (found.streamed > 0 || found.inputs_on_host || found.optimizer_on_host) return;
  for (const Chosen<Strategy>& better : strategies) {
    chooser.use(better);
    if (budgets.hold(chooser.needs(found)) || better.name == base.name) return;
  }
}

/// Chooses between DDP and FSDP, and the levers. DDP is the faster unless it fits only by moving weights or optimizer
/// state to the host, or by quantising. If nothing fits, the plan is left with the one that needs less.
bool fit_on_ranks(Plan& plan, Chooser& chooser) {
  const Config::Distributed& distributed = plan.config.distributed;
  const auto fits = [&](int64_t shard_ranks) {
    chooser.shard_over(shard_ranks);
    return chooser.fit(chooser.space(), plan.budgets).has_value();
  };
  if (distributed.strategy == "ddp" || !can_shard(plan)) return chooser.fit(chooser.space(), plan.budgets).has_value();
  if (distributed.strategy == "fsdp") return fits(distributed.shard_ranks);
  LeverSpace resident = chooser.space();
  resident.streamed.most = resident.streamed.least;
  resident.optimizer_on_host.resize(resident.streamed.least > 0 ? resident.optimizer_on_host.size() : 1);
  resident.quantize.resize(1);
  if (chooser.fit(resident, plan.budgets) || fits(distributed.shard_ranks) || fits(1)) return true;
  chooser.shard_over(distributed.shard_ranks);
  return false;
}

/// Every rank must make the same plan, so the one with the least memory decides.
Budgets find_budgets(const Plan& plan) {
  const Config::Memory& memory = plan.config.memory;
  const World& world = *plan.world;
  Budgets budgets{.device = memory.budget, .host = memory.host_budget};
  if (!plan.device.present()) return budgets;
  budgets = {.device = world.least(memory.budget ? *memory.budget : *plan.device.usable_bytes()),
             .host = world.least(memory.host_budget.value_or(usable_host_bytes() / world.place().local_ranks))};
  if (plan.device.get().is_cpu() && !memory.budget && !memory.host_budget) budgets.both = budgets.host;
  return budgets;
}

Chosen<Strategy> base_strategy(const Plan& plan, const std::vector<Chosen<Strategy>>& strategies) {
  const auto flexible = std::ranges::find_if(strategies, [&](const auto& one) {
    return !one.component->traits(plan.platform(), one.options).fixes_addresses;
  });
  return flexible != strategies.end() ? *flexible : strategies[0];
}

}  // namespace

void choose_memory(Plan& plan, const Pipeline& pipeline, const std::optional<std::string>& inherited_quantize) {
  const Config::Memory& memory = plan.config.memory;
  check_settings(plan.config);
  plan.budgets = find_budgets(plan);
  plan.sharding = sharding_for(plan.config, pipeline.network(Role::denoiser));
  plan.encode_tile = memory.vae_tile.value_or(0);

  const std::vector<Chosen<Strategy>> strategies = usable_strategies(plan.config, plan.platform());
  Chooser chooser(plan, pipeline, inherited_quantize);
  chooser.use(base_strategy(plan, strategies));
  plan.work = trace_work(plan, pipeline);
  chooser.needs({.pass_size = std::min(plan.config.train.batch_size, plan.pictures_per_rank()),
                 .mapped = plan.device.get().is_cpu()});
  plan.plain_peak = plan.forecast.update.device.total();
  if (!fit_on_ranks(plan, chooser)) {
    plan.refusal = chooser.explain_misfit();
  } else if (plan.strategy.name != strategies[0].name && plan.world->alone()) {
    upgrade_strategy(plan, chooser, strategies, plan.budgets);
  }
  for (const std::string& misfit : {choose_encoding(plan, pipeline, chooser), choose_saving(plan)}) {
    if (plan.refusal.empty()) plan.refusal = misfit;
  }
}

bool tighten(Plan& plan, const Pipeline& pipeline) {
  constexpr double share = 0.85;
  Plan tighter = plan;
  Chooser chooser(tighter, pipeline, plan.levers.quantize);
  chooser.use(base_strategy(plan, usable_strategies(plan.config, plan.platform())));
  tighter.budgets.device = std::llround(share * static_cast<double>(plan.forecast.update.device.total()));
  tighter.samples.clear();  // they have a guard of their own
  if (!chooser.fit(chooser.space(), tighter.budgets)) {
    chooser.needs(
        leanest(chooser.space(), tighter.budgets, [&](const Levers& levers) { return chooser.needs(levers); }));
    if (tighter.forecast.update.device.total() >= plan.forecast.update.device.total()) return false;
  }
  plan.strategy = tighter.strategy;
  plan.traits = tighter.traits;
  plan.levers = tighter.levers;
  const Phase encoding = plan.forecast.encoding;
  plan.forecast = trace_training(plan, pipeline);
  plan.forecast.encoding = encoding;
  if (!choose_saving(plan).empty()) plan.save_in_background = false;
  return true;
}

}  // namespace gesso
