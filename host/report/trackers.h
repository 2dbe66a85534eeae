#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "files/paths.h"
#include "report/pusher.h"
#include "util/json.h"

namespace gesso {

/// Tells the world how a run goes: status.json, TensorBoard, W&B, the webhook, and doctor.txt after a failure. It hears
/// of the end from `exit_with`. None of that can fail the run.
class Trackers {
 public:
  /// One that does nothing, for the ranks after the first.
  Trackers() = default;
  /// `diagnose` gives the report on this machine.
  Trackers(const fs::path& folder, const std::string& name, std::function<std::string()> diagnose);

  /// It begins when the steps do. `settings` are the config's.
  void report_to_wandb(const std::string& project, const Json& settings) const;

  /// Until the folder is this run's own, only the webhook hears of anything. `exports` are those that mean success.
  void open(int64_t steps, const std::vector<fs::path>& exports) const;

  /// The run folder has a new name, or has been made anew.
  void moved(const fs::path& folder) const;
  void resumed(int64_t step) const;
  void updated(const Json& metrics) const;
  void saved(int64_t step) const;
  void exported(int64_t step, const std::vector<fs::path>& names) const;
  void sampled(int64_t step, size_t prompt, const fs::path& name) const;

  Pusher hub;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace gesso
