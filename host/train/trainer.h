#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/run_folder.h"
#include "report/pace.h"
#include "train/update.h"

namespace gesso {

/// A failure after training began, as opposed to a refusal to begin.
struct RunFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The device ran out of memory in an update. All updates before it are in the run folder's newest checkpoint.
struct NeedsLessMemory : RunFailure {
  using RunFailure::RunFailure;
};

/// Executes a plan. The constructor loads the denoiser and any checkpoint, and changes no file.
/// Only rank 0 has the run folder.
class Trainer {
 public:
  Trainer(const Plan& plan, const Pipeline& pipeline, const Encoded& encoded, RunFolder* folder,
          const std::optional<Checkpoint>& from);

  /// Trains to the end. Throws `Stopped` after saving if a signal comes, and `RunFailure` for anything else.
  void run();

 private:
  void train();
  Json update();
  void check_pace(double seconds);
  void draw_samples();
  fs::path sample_name(size_t index) const;
  void draw_sample(size_t index, int64_t tile);
  void export_weights();
  void save();
  void save_and_prune();
  /// Saves what a failure has left whole.
  void rescue();
  void require_finite_weights() const;

  const Plan& plan_;
  const Pipeline& pipeline_;
  const Encoded& encoded_;
  World& world_;
  RunFolder* folder_;
  Learner learner_;
  RunState state_;
  Updates updates_;
  Pace pace_;
  int64_t saved_step_ = 0;
  bool between_updates_ = false;  ///< whether the weights and the metrics are those of `state_.step`
};

}  // namespace gesso
