// The commands that share a plan: plan, cache and train.

#include <gesso/runtime/log_sinks.h>

#include <iostream>

#include "checkpoint/export.h"
#include "checkpoint/resume.h"
#include "checkpoint/suspects.h"
#include "cli/commands.h"
#include "files/atomic_write.h"
#include "plan/choice.h"
#include "report/plan_report.h"
#include "report/watchdog.h"
#include "train/kernels.h"
#include "train/trainer.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

Plan plan_from(const Config& config, const Pipeline& pipeline, const std::optional<Checkpoint>& checkpoint) {
  Plan plan =
      make_plan(config, pipeline,
                checkpoint ? Inherited{checkpoint->state().global_batch, checkpoint->state().quantize} : Inherited());
  if (checkpoint) check_resume(*checkpoint, plan);
  return plan;
}

int64_t steps_done(const std::optional<Checkpoint>& checkpoint) { return checkpoint ? checkpoint->state().step : 0; }

/// When the device runs out of memory, the run goes on from its last update under a tighter plan.
void train_within_memory(Plan& plan, const Pipeline& pipeline, const Encoded& encoded, RunFolder& folder,
                         std::optional<Checkpoint> from, Catalog& catalog) {
  for (bool had_last_chance = false;;) {
    std::string failure;
    try {
      log::info(from ? "Continuing from " + from->folder().string() : "Loading the model");
      note_activity("loading the model");
      Trainer trainer(plan, pipeline, encoded, folder, from);
      folder.describe("config.toml", to_toml(initial_state(plan).settings));
      write_file(folder.path() / "plan.json", to_text(plan_json(plan, pipeline, catalog, steps_done(from)), 2) + "\n");
      return trainer.run();
    } catch (const c10::OutOfMemoryError& error) {
      failure = first_line(error);
    } catch (const NeedsLessMemory& error) {
      failure = error.what();
      from = Checkpoint::newest(folder.path());
    }
    plan.device.release_unused();
    if (!tighten(plan, pipeline) && std::exchange(had_last_chance, true)) {
      throw RunFailure(failure +
                       "\nNo setting that is left to auto saves more. Free the device, lower the resolution, or set "
                       "memory.quantize.");
    }
    log::warn(concat("The device ran out of memory, so the update is repeated with ",
                     levers_text(plan_json(plan, pipeline, catalog, 0)), "."));
  }
}

}  // namespace

void plan_command(const Arguments& arguments, Catalog& catalog) {
  const Config config = config_from(arguments, catalog, Need::training);
  const Pipeline pipeline(config);
  const auto checkpoint = Checkpoint::newest(config.output.dir);
  const Plan plan = plan_from(config, pipeline, checkpoint);
  const Json report = plan_json(plan, pipeline, catalog, steps_done(checkpoint));
  std::cout << (arguments.json ? to_text(report, 2) + "\n" : plan_text(report)) << std::flush;
  require_fit(plan);
}

void cache_command(const Arguments& arguments, Catalog& catalog) {
  const Config config = config_from(arguments, catalog, Need::training);
  const Pipeline pipeline(config);
  const Plan plan = make_plan(config, pipeline);
  const Watchdog watchdog;
  const ActiveKernels kernels = start_device(plan);
  catch_stop_signals();
  const Encoded encoded(plan, pipeline);
  std::cout << counted(std::ssize(plan.manifest.pictures), "picture") << " and their captions are cached in "
            << config.cache_dir.string() << " (" << counted(encoded.made(), "new file") << ").\n";
}

void train_command(const Arguments& arguments, Catalog& catalog) {
  catch_stop_signals();
  Config config = config_from(arguments, catalog, Need::training);
  if (arguments.fresh) config.output.dir = unused_folder(config.output.dir);
  // A folder that exists is locked before its checkpoints are read. A new one is made only once nothing is refused.
  std::optional<RunFolder> folder;
  if (RunFolder::exists(config.output.dir)) folder.emplace(config.output.dir);
  const Watchdog watchdog;
  const std::vector<std::string> suspects = read_suspects(config.output.dir);
  if (config.strategies.size() > 1)
    std::erase_if(config.strategies, [&](const auto& one) { return std::ranges::count(suspects, one.name) > 0; });
  const Pipeline pipeline(config);
  const auto checkpoint = arguments.from.empty()
                              ? Checkpoint::newest(config.output.dir)
                              : std::optional(Checkpoint(resolve(fs::current_path(), arguments.from)));
  Plan plan = plan_from(config, pipeline, checkpoint);

  const int64_t last_step = std::max(plan.updates, steps_done(checkpoint));
  if (steps_done(checkpoint) == last_step && arguments.from.empty() && has_exports(config, last_step)) {
    std::cout << "Nothing to do: " << config.output.dir.string() << " has finished "
              << counted(steps_done(checkpoint), "update")
              << ". Raise the length to go on, or pass --new to start again.\n";
    return;
  }

  require_fit(plan);
  pipeline.check_files();
  const ActiveKernels kernels = start_device(plan, suspects);
  log::info(trim(plan_text(plan_json(plan, pipeline, catalog, steps_done(checkpoint)))));
  if (!folder) folder.emplace(config.output.dir);
  log::also_to_file(config.output.dir / "train.log");

  const Encoded encoded(plan, pipeline);
  train_within_memory(plan, pipeline, encoded, *folder, checkpoint, catalog);
  for (const fs::path& name : export_names(config, last_step)) std::cout << (config.output.dir / name).string() << '\n';
}

}  // namespace gesso
