// The commands that share a plan: plan, cache and train.

#include <gesso/fast_path.h>
#include <gesso/runtime/log_sinks.h>

#include <iostream>

#include "cache/encoding.h"
#include "checkpoint/export.h"
#include "checkpoint/resume.h"
#include "checkpoint/suspects.h"
#include "cli/ranks.h"
#include "memory/cards.h"
#include "memory/driver.h"
#include "plan/cost.h"
#include "plan/disk.h"
#include "report/plan_json.h"
#include "report/plan_text.h"
#include "report/time_text.h"
#include "run/recovery.h"
#include "step/kernels.h"
#include "util/text.h"

namespace gesso {
namespace {

std::optional<OpenedModel::Variants> variants_of(const std::optional<Checkpoint>& checkpoint) {
  return checkpoint ? std::optional(checkpoint->state().variants) : std::nullopt;
}

Plan plan_from(const Config& config, const OpenedModel& opened, const std::optional<Checkpoint>& checkpoint,
               const Arguments& arguments, World& world) {
  Plan plan =
      make_plan(config, opened, world,
                checkpoint ? Inherited{checkpoint->state().global_batch, checkpoint->state().quantize} : Inherited());
  require_possible_names(config, plan.schedule.steps);
  if (!checkpoint) return plan;
  if (arguments.from.empty()) require_same_job(*checkpoint, plan, opened);
  check_resume(*checkpoint, plan);
  // People plan their next run beside a finished one.
  if (const auto late = arguments.from.empty() ? changes_too_late(*checkpoint, plan) : std::nullopt)
    arguments.command == "plan" ? log::warn(*late) : fail(*late);
  return plan;
}

/// Every rank writes its part of each checkpoint there.
void require_shared(const fs::path& folder, World& world) {
  if (world.from_leader(RunFolder::exists(folder) ? "exists" : "").empty()) return;
  world.together([&] {
    if (!RunFolder::exists(folder))
      fail("It cannot see the run folder ", folder.string(),
           ". Put output.dir on a file system that all machines share.");
  });
}

/// A run's plan is made for the GPU as it is once the allocator has been tried, and NCCL has taken its memory.
void prepare_gpu(Config& config, World& world) {
  const Device device(config.train.device, world.place());
  if (device.get().is_cpu() || !device.present()) return;
  std::optional<int64_t>& budget = config.memory.budget;
  world.together([&] { device.activate(budget ? budget : device.usable_bytes()); });
  world.connect_gpus(config.distributed.strategy == "ddp" ? 1 : config.distributed.shard_ranks, device.get());
  device.release_unused();
  if (const int64_t free = world.least(driver::memory(device.get().index()).free); budget > free) {
    log::warn(concat("memory.budget is ", format_bytes(*budget), ", but the GPU has ", format_bytes(free),
                     " free, so the run is planned for that."));
    budget.reset();
  }
}

void train(const Arguments& arguments, Catalog& catalog, Config config, const std::shared_ptr<World>& world) {
  if (arguments.fresh) config.output.dir = world->from_leader(unused_folder(config.output.dir));
  Trackers trackers = world->leads() ? trackers_for(config, catalog) : Trackers();
  if (world->leads()) trackers.hub = Pusher(config.output);
  // A folder that exists is locked before its checkpoints are read. A new one is made only once nothing is refused.
  std::unique_ptr<RunFolder> folder;
  if (world->leads() && RunFolder::exists(config.output.dir)) folder = std::make_unique<RunFolder>(config.output.dir);
  require_shared(config.output.dir, *world);
  const std::vector<std::string> suspects = read_suspects(config.output.dir);
  for (const std::string& suspect : suspects) fast_path::unsuited(suspect, "avoid.txt lists it");
  if (config.strategies.size() > 1)
    std::erase_if(config.strategies, [&](const auto& one) { return std::ranges::count(suspects, one.name) > 0; });
  const auto checkpoint = arguments.from.empty()
                              ? Checkpoint::newest(config.output.dir, *world)
                              : std::optional(Checkpoint(resolve(fs::current_path(), arguments.from), *world));
  const OpenedModel opened = open_model(config, variants_of(checkpoint));
  prepare_gpu(config, *world);
  Plan plan = plan_from(config, opened, checkpoint, arguments, *world);
  check_ranks_agree(plan, *world);

  const int64_t last_step = std::max(plan.schedule.steps, steps_done(checkpoint));
  if (steps_done(checkpoint) == last_step && arguments.from.empty() && has_exports(config, last_step) &&
      has_samples(config, last_step)) {
    if (!world->leads()) return;
    trackers.open(last_step, export_names(config, last_step));
    trackers.hub.push_earlier();
    trackers.hub.finish();
    std::cout << "Nothing to do: " << config.output.dir.string() << " has finished "
              << counted(steps_done(checkpoint), "step")
              << ". Raise the length to go on, or pass --new to start again.\n";
    return;
  }

  require_fit(plan);
  world->on_leader([&] { require_run_space(plan); });
  opened.check_files();
  const ActiveKernels kernels = start_device(plan.execution, suspects);
  log::info(trim(plan_text(plan_json(plan, opened, catalog, steps_done(checkpoint)))));
  warn_of_slow_products(plan);
  world->on_leader([&] {
    trackers.hub.open();
    if (!folder) folder = std::make_unique<RunFolder>(config.output.dir);
    log::also_to_file(config.output.dir / "train.log");
    trackers.open(plan.schedule.steps, export_names(config, last_step));
  });
  require_shared(config.output.dir, *world);

  train_with_recovery(std::move(plan), opened, *world, folder.get(), trackers, checkpoint, catalog);
  if (!world->leads()) return;
  for (const fs::path& name : export_names(config, last_step)) std::cout << (config.output.dir / name).string() << '\n';
  trackers.hub.finish();
}

void prune(const Plan& plan, const OpenedModel& opened, const EncoderCache& encoded, const Demand& demand) {
  std::set<std::string> kept = encoded.keys(demand);
  if (plan.config.memory.quantize != "none" || plan.execution.memory.quantize != "none")
    kept.insert(encoded.cache().identity(opened, opened.network(Role::denoiser)));
  const DiskCache::Pruned pruned = encoded.cache().keep_only(kept);
  std::cout << "Deleted " << counted(pruned.files, "file") << " of " << format_bytes(pruned.bytes)
            << " that this config does not use.\n";
}

}  // namespace

void plan_command(const Arguments& arguments, Catalog& catalog) {
  if (arguments.gpu == "list") {
    std::cout << (arguments.json ? to_text(cards_json(), 2) + "\n" : cards_text());
    return;
  }
  if (!arguments.gpu.empty()) card_named(arguments.gpu);  // before a model is downloaded or a dataset is scanned
  const Config config = config_from(arguments, catalog, Need::training);
  World alone{Place()};
  const auto checkpoint = Checkpoint::newest(config.output.dir, alone);
  const OpenedModel opened = open_model(config, variants_of(checkpoint));
  World unconnected(config.distributed.place);
  const Plan plan = plan_from(config, opened, checkpoint, arguments, unconnected);
  const Json report = plan_json(plan, opened, catalog, steps_done(checkpoint));
  std::cout << (arguments.json ? to_text(report, 2) + "\n" : plan_text(report)) << std::flush;
  require_fit(plan);
  const Pusher only_checks(config.output);
}

void cache_command(const Arguments& arguments, Catalog& catalog) {
  on_all_ranks(arguments, catalog, [&](const Config& config, const std::shared_ptr<World>& world) {
    const OpenedModel opened = open_model(config, variants_of(Checkpoint::newest(config.output.dir, *world)));
    const Plan plan = make_plan(config, opened, *world);
    const ActiveKernels kernels = start_device(plan.execution);
    const EncoderCache encoded(plan.config, plan.execution, opened, plan.forecast.work.shapes);
    const Demand demand = whole_demand(plan.data);
    world->together([&] {
      if (world->leads()) report_cut_texts(plan.data, opened, encoded);
      if (arguments.prune && world->place().local_rank == 0) prune(plan, opened, encoded, demand);
    });
    const int64_t own = fill_cache(plan.execution, *world, opened, encoded, demand, Verify::all);
    const int64_t made = std::llround(world->sum(static_cast<double>(own)));
    if (!world->leads()) return;
    std::cout << counted(std::ssize(plan.data.manifest.images_once()), "image") << " and their captions are cached in "
              << config.cache_dir.string() << " (" << counted(made, "new file") << ").\n";
  });
}

void train_command(const Arguments& arguments, Catalog& catalog) {
  on_all_ranks(arguments, catalog, std::bind_front(train, std::cref(arguments), std::ref(catalog)));
}

}  // namespace gesso
