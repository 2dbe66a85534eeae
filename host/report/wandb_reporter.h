#pragma once

#include <map>
#include <memory>

#include "files/paths.h"
#include "util/json.h"

namespace gesso {

/// The numbers in a line of metrics.jsonl but its step, by names such as "loss" and "objective/margin".
std::map<std::string, double> scalars_of(const Json& metrics);

/// Reports a run to Weights & Biases from a thread of its own, so a server that hangs or fails costs the run nothing
/// but one warning. The folder's wandb.json says which run it is there.
class WandbReporter {
 public:
  struct Subject {
    std::string project, name;
    Json settings;
  };

  /// For a run that has done `step` steps. Those of them that the server lacks are sent from metrics.jsonl.
  WandbReporter(const fs::path& folder, Subject subject, int64_t step);

  /// A step is one row, which leaves when a later step has begun. One that is repeated keeps its first row.
  void add_scalars(int64_t step, const std::map<std::string, double>& values) const;
  void add_png(int64_t step, const std::string& key, const fs::path& file) const;

  /// Waits for the rest to leave, for as long as the server answers promptly.
  void finish(int exit_status) const;

 private:
  struct Outbox;
  class Sender;

  std::shared_ptr<Outbox> outbox_;
};

}  // namespace gesso
