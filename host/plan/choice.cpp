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
    plan.forecast.peaks.encoding = trace_encoding(plan, opened);
    return plan.execution.budgets.hold(with_headroom(plan, plan.forecast.peaks.encoding));
  };
  for (const bool swaps : either(plan.config.memory.swap_encoders)) {
    plan.execution.swap_encoders = swaps;
    if (fits()) return "";
  }
  const Phase least = plan.forecast.peaks.encoding;
  std::string advice = "Lower the resolution or model.max_tokens, or use more memory.";
  Plan other = plan;
  other.execution.swap_encoders = true;
  for (const int64_t tile : {plan.execution.encode_tile, int64_t{512}, int64_t{256}}) {
    other.execution.encode_tile = tile;
    const Bytes needed = with_headroom(plan, trace_encoding(other, opened));
    if (!plan.execution.budgets.hold(needed)) continue;
    advice = concat(
        "It fits with ",
        tile == plan.execution.encode_tile ? "memory.stream_encoders = true" : concat("memory.vae_tile = ", tile), " (",
        format_bytes(needed.device), ").");
    break;
  }
  return chooser.shortfall(with_headroom(plan, least), "Encoding") + advice;
}

/// "auto" takes at most half of the host's spare memory for the copy. Returns why it does not fit, if it does not.
std::string choose_saving(Plan& plan) {
  const std::optional<bool> chosen = plan.config.memory.save_in_background;
  const int64_t copy = checkpoint_bytes(plan) / plan.execution.sharding.ranks;
  const auto fits = [&](int64_t more) {
    return std::ranges::all_of(
        std::array{plan.forecast.peaks.step, plan.forecast.peaks.sampling, plan.forecast.peaks.saving},
        [&](Phase phase) {
          phase.host.activations += more;
          return plan.execution.budgets.hold(with_headroom(plan, phase));
        });
  };
  const bool saves_midway = plan.schedule.next(plan.config.output.save_every, 0) < plan.schedule.steps;
  plan.execution.save_in_background = saves_midway && chosen.value_or(fits(2 * copy));
  if (!plan.execution.save_in_background) return "";
  const bool holds = fits(copy);
  plan.forecast.peaks.saving.host.activations += copy;
  return holds ? ""
               : concat("memory.save_in_background needs ", format_bytes(copy),
                        " more RAM than the run, and memory.host_budget has no room for that. Remove it.");
}

/// Why "auto" does not take a strategy that fixes addresses, however much memory there is. Empty if it may.
std::string against_fixed_addresses(const Plan& plan) {
  constexpr int driver_550 = 12040;
  const MemorySettings& settings = plan.execution.memory;
  if (plan.execution.sharded()) return "it needs tensors to stay where they are, and FSDP gathers them";
  if (plan.execution.place.ranks > 1 && plan.config.trains(Trainable::Kind::weights))
    return "a full fine-tune's gradients could then not leave for the other ranks during backward";
  if (settings.swapped > 0 || settings.offload_activations || settings.optimizer_on_host)
    return "it needs tensors to stay where they are, and the plan moves some to RAM";
  const at::Device device = plan.execution.device.get();
  if (device.is_cuda() && plan.execution.device.present() &&
      driver::describe(device.index()).driver_version < driver_550)
    return "before driver 550, a CUDA graph takes 64 KB of VRAM for each kernel";
  return "";
}

/// A strategy that fixes addresses needs a little more memory, so "auto" takes it only if that costs no memory setting.
void upgrade_strategy(Plan& plan, Chooser& chooser, const std::vector<Chosen<Strategy>>& strategies,
                      const Budgets& budgets) {
  const MemorySettings found = plan.execution.memory;
  const Chosen<Strategy> base = plan.execution.strategy;
  for (const Chosen<Strategy>& better : strategies) {
    chooser.use(better);
    if (budgets.hold(chooser.needs(found)) || better.name == base.name) return;
  }
}

/// For a GPU. On a CPU, memory buys next to no speed.
void spend_spare_memory(Plan& plan, Chooser& chooser) {
  MemorySettings settings = plan.execution.memory;
  settings.ample = true;
  const int64_t tile = plan.execution.decode_tile;
  if (plan.execution.budgets.hold(chooser.needs(settings)) && plan.execution.decode_tile == tile) return;
  settings.ample = false;
  chooser.needs(settings);
}

/// Chooses between DDP and FSDP, and the memory settings. DDP is the faster unless it fits only by moving weights or
/// optimizer state to the host, or by quantising. If nothing fits, the plan is left with the one that needs less.
bool fit_on_ranks(Plan& plan, Chooser& chooser) {
  const Config::Distributed& distributed = plan.config.distributed;
  const auto fits = [&](int64_t shard_ranks) {
    chooser.shard_over(shard_ranks);
    return chooser.fit(chooser.space(), plan.execution.budgets).has_value();
  };
  if (distributed.strategy == "ddp" || !can_shard(plan))
    return chooser.fit(chooser.space(), plan.execution.budgets).has_value();
  if (distributed.strategy == "fsdp") return fits(distributed.shard_ranks);
  MemoryChoices resident = chooser.space();
  resident.swapped.most = resident.swapped.least;
  resident.optimizer_on_host.resize(resident.swapped.least > 0 ? resident.optimizer_on_host.size() : 1);
  resident.quantize.resize(1);
  if (chooser.fit(resident, plan.execution.budgets) || fits(distributed.shard_ranks) || fits(1)) return true;
  chooser.shard_over(distributed.shard_ranks);
  return false;
}

/// Every rank must make the same plan, so the one with the least memory decides.
Budgets find_budgets(const Plan& plan, const World& world) {
  const Config::Memory& memory = plan.config.memory;
  Budgets budgets{.device = memory.budget, .host = memory.host_budget};
  const bool nccl_to_come = plan.execution.on_gpu() && !world.alone() && !world.has_connected_gpus();
  const int64_t for_nccl = nccl_to_come ? int64_t{1} << 30 : 0;
  if (plan.execution.device.named_card() != nullptr) {
    const int64_t usable = plan.execution.device.usable_bytes().value() - for_nccl;
    budgets.device = std::min(usable, memory.budget.value_or(usable));
  }
  if (!plan.execution.device.present()) return budgets;
  budgets = {.device = world.least(memory.budget ? *memory.budget : *plan.execution.device.usable_bytes() - for_nccl),
             .host = world.least(memory.host_budget.value_or(usable_host_bytes() / world.place().local_ranks))};
  if (plan.execution.device.get().is_cpu() && !memory.budget && !memory.host_budget) budgets.both = budgets.host;
  return budgets;
}

/// A GPU's own rates, where memory settings are needed. They are rounded to half powers of two, so that noise seldom
/// changes a plan, and the slowest rank's count.
Speeds speeds_for_ranking(const Plan& plan, const World& world) {
  const Execution& execution = plan.execution;
  if (const Card* card = execution.device.named_card())
    return card_speeds(*card, execution.type, execution.traits.frozen_format);
  const Speeds nominal = nominal_speeds(execution.device.get());
  if (!execution.on_gpu() || !execution.device.present() || !is_worth_timing(plan) ||
      plan.forecast.plain_peak <= execution.budgets.device)
    return nominal;
  Speeds speeds = try_measuring_gpu(plan).value_or(nominal);
  for (double* rate : {&speeds.flops, &speeds.eight_bit_flops, &speeds.memory_bytes, &speeds.bus_bytes})
    *rate = std::exp2(static_cast<double>(world.least(std::llround(2 * std::log2(*rate)))) / 2);
  speeds.peer_bytes = speeds.bus_bytes;
  return speeds;
}

Chosen<Strategy> base_strategy(const Plan& plan, const std::vector<Chosen<Strategy>>& strategies) {
  const auto flexible = std::ranges::find_if(strategies, [&](const auto& one) {
    return !one.component->traits(plan.execution.platform(), one.options).fixes_addresses;
  });
  return flexible != strategies.end() ? *flexible : strategies[0];
}

}  // namespace

void choose_memory(Plan& plan, const OpenedModel& opened, const World& world,
                   const std::optional<std::string>& inherited_quantize) {
  const Config::Memory& memory = plan.config.memory;
  check_settings(plan.config);
  plan.execution.budgets = find_budgets(plan, world);
  plan.execution.sharding = sharding_for(plan.config, opened.network(Role::denoiser));
  plan.execution.encode_tile = memory.vae_tile.value_or(0);

  const std::vector<Chosen<Strategy>> strategies = usable_strategies(plan.config, plan.execution.platform());
  Chooser chooser(plan, opened, inherited_quantize);
  chooser.use(base_strategy(plan, strategies));
  plan.forecast.work = trace_work(plan, opened);
  chooser.needs({.micro_batch = std::min(plan.config.train.batch_size, plan.images_per_rank()),
                 .mapped = plan.execution.device.get().is_cpu()});
  plan.forecast.plain_peak = plan.forecast.peaks.step.device.total();
  plan.forecast.speeds = speeds_for_ranking(plan, world);
  if (!fit_on_ranks(plan, chooser)) {
    plan.forecast.refusal = chooser.explain_misfit();
  } else {
    plan.forecast.quantized = chooser.quantized_alternative();
    if (plan.execution.strategy.name != strategies[0].name && against_fixed_addresses(plan).empty())
      upgrade_strategy(plan, chooser, strategies, plan.execution.budgets);
    if (plan.execution.on_gpu() && plan.execution.budgets.device) spend_spare_memory(plan, chooser);
  }
  for (const std::string& misfit : {choose_encoding(plan, opened, chooser), choose_saving(plan)}) {
    if (plan.forecast.refusal.empty()) plan.forecast.refusal = misfit;
  }
}

void note_faster_strategies(const Plan& plan) {
  for (const Chosen<Strategy>& faster : plan.config.strategies) {
    if (faster.name == plan.execution.strategy.name) return;
    std::string reason = obstacle(plan.config, faster.component->traits(plan.execution.platform(), faster.options));
    if (reason.empty()) reason = against_fixed_addresses(plan);
    fast_path::unsuited(faster.name, reason.empty() ? "its own pool of memory does not fit beside the rest" : reason);
  }
}

std::optional<std::pair<Execution, Forecast>> leaner_execution(const Plan& plan, const OpenedModel& opened) {
  constexpr double share = 0.85;
  const int64_t peak = plan.forecast.peaks.step.device.total();
  Plan leaner = plan;
  Execution& execution = leaner.execution;
  Chooser chooser(leaner, opened, execution.memory.quantize);
  chooser.use(base_strategy(plan, usable_strategies(plan.config, execution.platform())));
  execution.budgets.device = std::llround(share * static_cast<double>(peak));
  leaner.data.prompts.clear();  // they have a guard of their own
  if (!chooser.fit(chooser.space(), execution.budgets)) {
    chooser.needs(
        leanest(chooser.space(), execution.budgets, [&](const MemorySettings& one) { return chooser.needs(one); }));
    if (leaner.forecast.peaks.step.device.total() >= peak) return std::nullopt;
  }
  leaner.data.prompts = plan.data.prompts;
  execution.budgets = plan.execution.budgets;
  execution.decode_tile = plan.execution.decode_tile;
  leaner.forecast.peaks = trace_training(leaner, opened);
  leaner.forecast.peaks.encoding = plan.forecast.peaks.encoding;
  if (!choose_saving(leaner).empty()) execution.save_in_background = false;
  return std::pair(execution, leaner.forecast);
}

}  // namespace gesso
