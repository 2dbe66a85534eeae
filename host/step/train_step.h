#pragma once

#include <set>

#include "step/prefetcher.h"
#include "step/training_model.h"

namespace gesso {

/// Runs updates: their passes, the checks, and the step.
class TrainStep {
 public:
  TrainStep(const Plan& plan, const Model& model, const EncoderCache& encoded, TrainingModel& training,
            Counters& counters);

  /// Returns the step's line of metrics.jsonl. An update that is not finite is skipped, and a streak of those is an
  /// `Error`. `about_to_step` is called before anything but gradients changes.
  Json run(int64_t step, const std::function<void()>& about_to_step);

  /// Whether the last update's time says anything of the others'. With a shape of pass that is new, the libraries make
  /// their plans and a graph is captured.
  bool was_typical() const { return typical_; }

 private:
  struct Gradients {
    double loss = 0, norm = 0;
    double scale = 1;  ///< what they have been multiplied by

    bool finite() const { return std::isfinite(loss) && std::isfinite(norm); }
  };

  std::vector<Draws> micro_batches_of(int64_t step, int64_t rank) const;
  Gradients run_passes(int64_t step, double scale);
  Gradients find_scaled_gradients(int64_t step);
  Gradients find_gradients(int64_t step);
  void apply(const Gradients& found, Rates rates);
  void skip(int64_t step, const Gradients& found, const std::vector<std::string>& images);

  const Plan& plan_;
  TrainingModel& training_;
  Counters& counters_;
  Prefetcher prefetcher_;
  std::set<std::pair<Size, size_t>> frequent_;  ///< the commonest buckets, each with its fullest pass
  std::set<std::pair<Size, size_t>> met_;
  bool typical_ = true;
  bool kernel_by_kernel_ = false;  ///< keeps a runner from replaying what it has recorded
};

}  // namespace gesso
