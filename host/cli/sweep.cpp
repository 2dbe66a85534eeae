// Each run is a child `gesso train`, so it gets the whole GPU, resumes as any run does, and fails alone.

#include <gesso/runtime/log_sinks.h>

#include <csignal>
#include <iostream>

#include "cli/combinations.h"
#include "cli/commands.h"
#include "files/child.h"
#include "report/comparison.h"
#include "report/run_reader.h"
#include "util/outcome.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

struct Trial {
  fs::path folder;
  Arguments arguments;

  std::string name() const { return folder.filename(); }

  std::vector<std::string> words(const char* command) const {
    std::vector<std::string> all;
    for (const fs::path& file : arguments.plugins) all.insert(all.end(), {"--plugin", file});
    for (const fs::path& place : arguments.plugin_folders) all.insert(all.end(), {"--plugin-dir", place});
    all.insert(all.end(), {command, resolve(fs::current_path(), arguments.config)});
    for (const auto& [origin, key, value] : arguments.changes)
      all.push_back(value ? concat("--set=", key, "=", *value) : "--unset=" + key);
    return all;
  }
};

void require_free_to_vary(const std::string& key, const Arguments& arguments) {
  if (key == "output.dir" || key == "output")
    fail("--vary cannot change output.dir, since a sweep gives each run a folder. To move them all, use --set.");
  for (const Arguments::Change& change : arguments.changes) {
    if (change.value && change.key == key) fail(change.origin, " and --vary both give ", key, ". Keep one.");
  }
}

Trial trial_of(const Combination& combination, const Arguments& arguments, const Config::Output& output) {
  Trial trial{.folder = fs::path(output.dir.string() + "-sweep") / combination.name, .arguments = arguments};
  std::vector<Arguments::Change>& changes = trial.arguments.changes;
  const auto set = [&](const char* key, const std::string& text) {
    changes.push_back({.origin = "--vary", .key = key, .value = to_text(text)});
  };
  set("output.dir", trial.folder);
  set("output.name", output.name);
  if (!output.hub.repo.empty()) set("output.hub.folder", fs::path(output.hub.folder) / combination.name);
  for (const auto& [key, value] : combination.settings) {
    require_free_to_vary(key, arguments);
    changes.push_back({.origin = "--vary", .key = key, .value = value});
  }
  return trial;
}

[[noreturn]] void refuse_trial(const Trial& trial, const std::string& reason) {
  fail("Nothing was trained, because ", trial.name(), " cannot be: ", reason);
}

/// The settings of all come first, since that takes no time, and a plan may take seconds.
void check_trials(const std::vector<Trial>& trials, Catalog& catalog) {
  for (const Trial& trial : trials) {
    try {
      config_from(trial.arguments, catalog, Need::settings);
    } catch (const Error& error) {
      refuse_trial(trial, error.what());
    }
  }
  log::set_voice(log::Voice::all);
  log::info(concat("Checking ", counted(std::ssize(trials), "combination")));
  for (const Trial& trial : trials) {
    const Printed plan = run_gesso(trial.words("plan"));
    stop_if_requested();
    const std::string error = last_error(plan.errors);
    if (plan.status != done)
      refuse_trial(trial, error.empty() ? concat("its plan ended with status ", plan.status, ".") : error);
  }
}

/// Whether a run was asked to stop, as by the page or a job's time limit, and did not crash.
bool is_stop(int status) {
  return std::ranges::count(std::array{SIGINT, SIGTERM, SIGHUP, SIGUSR1}, status - first_signal) > 0;
}

/// Returns its exit status.
int train_trial(const Trial& trial) {
  setenv("WANDB_NAME", trial.name().c_str(), 1);
  setenv("WANDB_RUN_GROUP", trial.folder.parent_path().filename().c_str(), 0);
  const Printed run = run_gesso_aloud(trial.words("train"));
  if (run.output.starts_with("Nothing to do")) log::info("It has finished already.");
  return run.status;
}

}  // namespace

void sweep_command(const Arguments& arguments, Catalog& catalog) {
  catch_stop_signals();
  const std::vector<Combination> combinations = combinations_of(arguments.varied);
  log::set_voice(log::Voice::errors);  // each run gives its own warnings
  const Config base = config_from(arguments, catalog, Need::settings);
  std::vector<Trial> trials;
  trials.reserve(combinations.size());
  for (const Combination& combination : combinations) trials.push_back(trial_of(combination, arguments, base.output));
  check_trials(trials, catalog);

  std::vector<std::string> failures;
  int stop = 0;
  for (size_t i = 0; i < trials.size() && stop == 0; ++i) {
    log::info(concat("\nRun ", i + 1, " of ", trials.size(), ": ", trials[i].folder.string()));
    const int status = train_trial(trials[i]);
    if (status != done && !is_stop(status)) failures.push_back(trials[i].name());
    stop = stop_requested() ? first_signal + stop_signal() : (is_stop(status) ? status : 0);
  }

  std::vector<fs::path> begun;
  for (const Trial& trial : trials) {
    if (is_run(trial.folder)) begun.push_back(trial.folder);
  }
  log::info(stop == 0 ? "" : "\nThe sweep has stopped. The same command goes on with it.\n");
  if (!begun.empty()) std::cout << comparison_text(compare_runs(begun)) << std::flush;
  if (stop != 0) throw Stopped(stop - first_signal);
  if (failures.empty()) return;
  exit_with({.status = failed,
             .message = concat(failures.size(), " of ", counted(std::ssize(trials), "run"),
                               " failed: ", join_some(failures, 5, "; "), ". The same command tries those again.")});
}

}  // namespace gesso
