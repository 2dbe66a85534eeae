// The commands that share a plan: plan, cache and train.

#include <gesso/runtime/log_sinks.h>

#include <iostream>

#include "checkpoint/export.h"
#include "checkpoint/resume.h"
#include "cli/commands.h"
#include "files/atomic_write.h"
#include "report/plan_report.h"
#include "train/kernels.h"
#include "train/trainer.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

Plan plan_from(const Config& config, const Pipeline& pipeline, const std::optional<Checkpoint>& checkpoint) {
  Plan plan = make_plan(config, pipeline, checkpoint ? std::optional(checkpoint->state().global_batch) : std::nullopt);
  if (checkpoint) check_resume(*checkpoint, plan);
  return plan;
}

int64_t steps_done(const std::optional<Checkpoint>& checkpoint) { return checkpoint ? checkpoint->state().step : 0; }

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
  const Plan plan = make_plan(config, pipeline, std::nullopt);
  const ActiveKernels kernels = start_device(plan.device, plan.type, config.strategy);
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
  const Pipeline pipeline(config);
  const auto checkpoint = arguments.from.empty()
                              ? Checkpoint::newest(config.output.dir)
                              : std::optional(Checkpoint(resolve(fs::current_path(), arguments.from)));
  const Plan plan = plan_from(config, pipeline, checkpoint);

  const int64_t last_step = std::max(plan.updates, steps_done(checkpoint));
  if (steps_done(checkpoint) == last_step && arguments.from.empty() && has_exports(config, last_step)) {
    std::cout << "Nothing to do: " << config.output.dir.string() << " has finished "
              << counted(steps_done(checkpoint), "update")
              << ". Raise the length to go on, or pass --new to start again.\n";
    return;
  }

  require_fit(plan);
  pipeline.check_files();
  const ActiveKernels kernels = start_device(plan.device, plan.type, config.strategy);
  const Json report = plan_json(plan, pipeline, catalog, steps_done(checkpoint));
  log::info(trim(plan_text(report)));
  if (!folder) folder.emplace(config.output.dir);
  log::also_to_file(config.output.dir / "train.log");

  const Encoded encoded(plan, pipeline);
  log::info(checkpoint ? "Continuing from " + checkpoint->folder().string() : "Loading the model");
  Trainer trainer(plan, pipeline, encoded, *folder, checkpoint);
  folder->describe("config.toml", to_toml(initial_state(plan).settings));
  write_file(config.output.dir / "plan.json", to_text(report, 2) + "\n");
  trainer.run();
  for (const fs::path& name : export_names(config, last_step)) std::cout << (config.output.dir / name).string() << '\n';
}

}  // namespace gesso
