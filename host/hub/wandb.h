#pragma once

#include <gesso/error.h>

#include <vector>

#include "util/json.h"

/// The requests that Weights & Biases' own client makes for a run. Each failure is an `Error`.
namespace gesso::wandb {

/// Why nothing can be reported to the project from this environment, or nothing.
std::string obstacle(const std::string& project);

/// The server has said no, and will again: as opposed to a failure that may pass.
struct Refusal : Error {
  using Error::Error;
};

/// A run on the server that WANDB_BASE_URL names.
class Run {
 public:
  /// Makes the run with this id, or goes on with it.
  Run(std::string project, std::string id, const std::string& name, const Json& settings);

  /// Where people see it.
  std::string page() const;
  /// That of the last row which the server has, or -1.
  int64_t last_step() const { return last_step_; }

  /// What stands for the image in a row. `picture` has its "width", "height" and "prompt".
  Json upload_png(const std::string& key, int64_t step, std::string_view bytes, const Json& picture);

  /// Each row has a "_step" above the last, and as "_runtime" the seconds since this process began. Without any, it
  /// says that the run is alive. After a failure the same rows may be sent again.
  void append(std::vector<Json> rows);
  void finish(int exit_status) const;

 private:
  void read_earlier_part();
  void stream(const Json& request) const;

  std::string entity_, project_, id_, storage_id_;
  int64_t lines_ = 0, last_step_ = -1;
  double earlier_seconds_ = 0;
  Json summary_ = Json::object();
  std::vector<std::string> uploaded_;  ///< and not yet announced
};

}  // namespace gesso::wandb
