#include "checkpoint/export.h"

#include <iostream>

#include "checkpoint/moved_run.h"
#include "checkpoint/run_status.h"
#include "cli/commands.h"
#include "files/changes.h"
#include "run/checkpoint_export.h"
#include "util/text.h"

namespace gesso {
namespace {

Checkpoint chosen_checkpoint(const fs::path& run, std::optional<int64_t> step) {
  std::vector<std::string> steps;
  std::error_code absent;
  for (const fs::path& entry : std::set<fs::path>(fs::directory_iterator(run / "checkpoints", absent), {})) {
    if (const auto own = checkpoint_step(entry)) steps.push_back(concat(*own));
  }
  World alone{Place()};
  if (step && std::ranges::count(steps, concat(*step)) > 0) return {run / checkpoint_name(*step), alone};
  if (step && !steps.empty())
    fail(run.string(), " has no checkpoint of step ", *step, ". Choose one of these: ", join_some(steps, 20), ".");
  if (auto newest = Checkpoint::newest(run, alone)) return *newest;
  fail(run.string(), " has no checkpoint, so there is nothing to export. Train it until it has saved one.");
}

/// Its own settings, which the folder's config.toml may have outgrown, but for those of the machine that it ran on.
Config config_of(const Checkpoint& checkpoint, const fs::path& run, const Arguments& arguments, Catalog& catalog) {
  Json settings = checkpoint.state().settings;
  for (const char* table : {"compile", "memory", "distributed"}) settings.erase(table);
  settings["train"]["device"] = "cpu";
  Document document(run / "config.toml", to_toml(settings));
  follow_moved_run(document);
  if (!arguments.dtype.empty()) document.set("output.dtype", arguments.dtype, "--dtype");
  const std::string model = document.root().at("model").value("path", "");
  if (fs::path(model).is_absolute() && !fs::exists(model) &&
      std::ranges::count(arguments.changes, "model.path", &Arguments::Change::key) == 0)
    fail("The run's model, ", model, ", is no longer there. Say where it is with --set model.path=/full/path.");
  Config config = config_from(std::move(document), arguments, catalog, Need::model);
  config.train.device = "cpu";
  config.output.dir = run;
  return config;
}

}  // namespace

void export_command(const Arguments& arguments, Catalog& catalog) {
  const fs::path run = resolve(fs::current_path(), arguments.runs[0]);
  if (!RunFolder::exists(run)) fail(run.string(), " is not the folder of a run: it has no ledger.jsonl. Name one.");
  if (is_marked_alive(run / "train.log")) {
    fail("The run in ", run.string(), " is still going, and only it may write there. `touch ",
         (run / "save-now").string(), "` has it export its next step. For an earlier one, stop it first.");
  }
  notice_changed_files();
  RunFolder folder(run);
  const Checkpoint checkpoint = chosen_checkpoint(run, arguments.step);
  const Config config = config_of(checkpoint, run, arguments, catalog);
  export_checkpoint(config, checkpoint, folder);
  for (const fs::path& name : export_names(config, checkpoint.state().step)) std::cout << (run / name).string() << '\n';
}

}  // namespace gesso
