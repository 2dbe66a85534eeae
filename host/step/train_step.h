#pragma once

#include <set>

#include "step/prefetcher.h"
#include "step/run_schedule.h"
#include "step/training_model.h"

namespace gesso {

/// Runs optimizer steps: gradient accumulation over the micro-batches, the checks, clipping, and the optimizer.
class TrainStep {
 public:
  /// The optimizer needs `optimizer_bytes` on the device while it runs.
  TrainStep(TrainingModel& model, const BatchBuilder& builder, const RunSchedule& schedule, int64_t optimizer_bytes,
            Counters& counters);

  /// Returns the step's line of metrics.jsonl. A step that is not finite is skipped, and a streak of those is an
  /// `Error`. `changing` is told before anything but gradients may change, and again if nothing then has.
  Json run(int64_t step, const std::function<void(bool)>& changing);

  /// Whether the last step's time says anything of the others'. With a shape of micro-batch that is new, the libraries
  /// make their plans and a graph is captured.
  bool was_typical() const { return typical_; }

  /// This rank's term of the mean loss on the validation images, each at a few evenly spread timesteps. Nothing if a
  /// stop is requested meanwhile.
  std::optional<double> validation_loss() const;

 private:
  struct Gradients {
    double loss = 0, norm = 0;
    std::vector<double> metrics;  ///< the objective's
    bool void_by_kernel = false;  ///< a kernel failed in backward, and has been dropped

    bool finite() const { return std::isfinite(loss) && std::isfinite(norm); }
  };

  /// How a step's gradients are sought, which may take several tries.
  struct Attempt {
    double scale = 1;                    ///< of the loss
    bool kernel_by_kernel = false;       ///< keeps a runner from replaying what it has recorded
    std::optional<std::string> doubted;  ///< set for a second opinion: the kernel that this rank does without, if any
  };

  double first_scale() const { return execution_.type == at::kHalf ? counters_.loss_scale : 1; }
  std::vector<double> rates_at(int64_t step) const;
  std::vector<Draws> micro_batches_of(int64_t step, int64_t rank) const;
  bool is_frequent(const Draws& draws, const std::string& shapes);
  /// The loss, the gradients' squared norm and the metrics, on the device. Undefined if a kernel has made them void.
  Tensor accumulate_gradients(int64_t step, const Attempt& attempt);
  /// Applies the gradients if they are finite.
  Gradients try_step(int64_t step, const Attempt& attempt, const std::function<void(bool)>& changing);
  void rejoin_ranks(const std::exception& error, int64_t most_micro_batches);
  /// If so, it has changed the attempt.
  bool tries_again(int64_t step, const Gradients& found, Attempt& attempt);
  void note_working_scale(double scale);
  void note_applied(int64_t step, const Gradients& found);
  void skip(int64_t step, const Gradients& found);
  std::vector<std::string> paths_of(int64_t step) const;
  Json metrics(int64_t step, const Gradients& found, double scale, double seconds) const;

  TrainingModel& model_;
  const Execution& execution_;
  World& world_;
  const BatchBuilder& builder_;
  const DataPlan& data_;
  const RunSchedule& schedule_;
  int64_t optimizer_bytes_;
  Counters& counters_;
  std::vector<std::string> metric_names_;
  Prefetcher prefetcher_;
  std::set<std::pair<Size, size_t>> frequent_;  ///< the commonest buckets, each with its fullest micro-batch
  std::set<std::string> frequent_shapes_, met_;
  bool typical_ = true;
  std::string unmoved_;  ///< a glimpse of the weights, until a step has changed them
};

}  // namespace gesso
