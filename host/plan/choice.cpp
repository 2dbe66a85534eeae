#include "plan/choice.h"

#include <gesso/fast_path.h>

#include "memory/driver.h"
#include "plan/chooser.h"
#include "plan/conflicts.h"
#include "plan/cost.h"
#include "plan/disk.h"
#include "plan/forecast.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Returns why it does not fit, if it does not.
std::string choose_encoding(Plan& plan, const OpenedModel& opened, const Chooser& chooser) {
  const auto fits = [&] {
    plan.forecast.encoding = trace_encoding(plan, opened);
    return plan.budgets.hold(with_headroom(plan, plan.forecast.encoding));
  };
  for (const bool streams : either(plan.config.memory.swap_encoders)) {
    plan.swap_encoders = streams;
    if (fits()) return "";
  }
  const Phase least = plan.forecast.encoding;
  std::string advice = "Lower the resolution or model.max_tokens, or use more memory.";
  Plan other = plan;
  other.swap_encoders = true;
  for (const int64_t tile : {plan.encode_tile, int64_t{512}, int64_t{256}}) {
    other.encode_tile = tile;
    const Bytes needed = with_headroom(plan, trace_encoding(other, opened));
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
  const bool saves_midway = plan.config.output.save_every.next(0, plan.order.steps_per_epoch()) < plan.steps;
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

/// Why "auto" does not take a strategy that fixes addresses, however much memory there is. Empty if it may.
std::string against_fixed_addresses(const Plan& plan) {
  constexpr int driver_550 = 12040;
  const MemorySettings& settings = plan.memory;
  if (!plan.world->alone()) return "with several ranks it runs only if compile.name names it";
  if (settings.swapped > 0 || settings.offload_activations || settings.optimizer_on_host)
    return "it needs tensors to stay where they are, and the plan moves some to the host";
  const at::Device device = plan.device.get();
  if (device.is_cuda() && plan.device.present() && driver::describe(device.index()).driver_version < driver_550)
    return "before driver 550, a CUDA graph takes 64 KB of VRAM for each kernel";
  return "";
}

/// A strategy that fixes addresses needs more memory, so "auto" takes it only if that costs no lever.
void upgrade_strategy(Plan& plan, Chooser& chooser, const std::vector<Chosen<Strategy>>& strategies,
                      const Budgets& budgets) {
  const MemorySettings found = plan.memory;
  const Chosen<Strategy> base = plan.strategy;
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
  MemoryChoices resident = chooser.space();
  resident.swapped.most = resident.swapped.least;
  resident.optimizer_on_host.resize(resident.swapped.least > 0 ? resident.optimizer_on_host.size() : 1);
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
  const bool nccl_to_come = plan.device.get().is_cuda() && !world.alone() && !world.has_connected_gpus();
  const int64_t for_nccl = nccl_to_come ? int64_t{1} << 30 : 0;
  budgets = {.device = world.least(memory.budget ? *memory.budget : *plan.device.usable_bytes() - for_nccl),
             .host = world.least(memory.host_budget.value_or(usable_host_bytes() / world.place().local_ranks))};
  if (plan.device.get().is_cpu() && !memory.budget && !memory.host_budget) budgets.both = budgets.host;
  return budgets;
}

/// A GPU's own rates, where levers are needed. They are rounded to half powers of two, so that noise seldom changes a
/// plan, and the slowest rank's count.
Speeds speeds_for_ranking(const Plan& plan) {
  Speeds speeds = nominal_speeds(plan.device.get());
  if (plan.device.get().is_cpu() || !plan.device.present() || !is_worth_timing(plan) ||
      plan.plain_peak <= plan.budgets.device)
    return speeds;
  try {
    plan.device.activate(plan.budgets.device);
    speeds = measure_speeds(plan);
    plan.device.release_unused();
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;  // a GPU that another run fills can still be planned for
  }
  for (double* rate : {&speeds.flops, &speeds.bus_bytes})
    *rate = std::exp2(static_cast<double>(plan.world->least(std::llround(2 * std::log2(*rate)))) / 2);
  return speeds;
}

Chosen<Strategy> base_strategy(const Plan& plan, const std::vector<Chosen<Strategy>>& strategies) {
  const auto flexible = std::ranges::find_if(strategies, [&](const auto& one) {
    return !one.component->traits(plan.platform(), one.options).fixes_addresses;
  });
  return flexible != strategies.end() ? *flexible : strategies[0];
}

}  // namespace

void choose_memory(Plan& plan, const OpenedModel& opened, const std::optional<std::string>& inherited_quantize) {
  const Config::Memory& memory = plan.config.memory;
  check_settings(plan.config);
  plan.budgets = find_budgets(plan);
  plan.sharding = sharding_for(plan.config, opened.network(Role::denoiser));
  plan.encode_tile = memory.vae_tile.value_or(0);

  const std::vector<Chosen<Strategy>> strategies = usable_strategies(plan.config, plan.platform());
  Chooser chooser(plan, opened, inherited_quantize);
  chooser.use(base_strategy(plan, strategies));
  plan.work = trace_work(plan, opened);
  chooser.needs({.micro_batch = std::min(plan.config.train.batch_size, plan.images_per_rank()),
                 .mapped = plan.device.get().is_cpu()});
  plan.plain_peak = plan.forecast.update.device.total();
  plan.speeds = speeds_for_ranking(plan);
  if (!fit_on_ranks(plan, chooser)) {
    plan.refusal = chooser.explain_misfit();
  } else if (plan.strategy.name != strategies[0].name && against_fixed_addresses(plan).empty()) {
    upgrade_strategy(plan, chooser, strategies, plan.budgets);
  }
  for (const std::string& misfit : {choose_encoding(plan, opened, chooser), choose_saving(plan)}) {
    if (plan.refusal.empty()) plan.refusal = misfit;
  }
}

void note_faster_strategies(const Plan& plan) {
  for (const Chosen<Strategy>& faster : plan.config.strategies) {
    if (faster.name == plan.strategy.name) return;
    std::string reason = obstacle(plan.config, faster.component->traits(plan.platform(), faster.options));
    if (reason.empty()) reason = against_fixed_addresses(plan);
    fast_path::unsuited(faster.name, reason.empty() ? "its own pool of memory does not fit beside the rest" : reason);
  }
}

bool tighten(Plan& plan, const OpenedModel& opened) {
  constexpr double share = 0.85;
  Plan tighter = plan;
  Chooser chooser(tighter, opened, plan.memory.quantize);
  chooser.use(base_strategy(plan, usable_strategies(plan.config, plan.platform())));
  tighter.budgets.device = std::llround(share * static_cast<double>(plan.forecast.update.device.total()));
  tighter.samples.clear();  // they have a guard of their own
  if (!chooser.fit(chooser.space(), tighter.budgets)) {
    chooser.needs(leanest(chooser.space(), tighter.budgets,
                          [&](const MemorySettings& settings) { return chooser.needs(settings); }));
    if (tighter.forecast.update.device.total() >= plan.forecast.update.device.total()) return false;
  }
  plan.strategy = tighter.strategy;
  plan.traits = tighter.traits;
  plan.memory = tighter.memory;
  const Phase encoding = plan.forecast.encoding;
  plan.forecast = trace_training(plan, opened);
  plan.forecast.encoding = encoding;
  if (!choose_saving(plan).empty()) plan.save_in_background = false;
  return true;
}

}  // namespace gesso
