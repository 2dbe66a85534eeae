#pragma once

#include "checkpoint/checkpoint_writer.h"
#include "files/safetensors_header.h"
#include "plan/plan.h"
#include "report/pace.h"
#include "report/pace_recorder.h"
#include "report/trackers.h"
#include "run/time_limit.h"
#include "step/train_step.h"
#include "util/progress.h"

namespace gesso {

/// A failure after training began, as opposed to a refusal to begin.
struct RunFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The device ran out of memory. The run can go on from the run folder's newest checkpoint, which has all finished
/// steps unless that happened while the optimizer changed the weights.
struct NeedsLessMemory : RunFailure {
  using RunFailure::RunFailure;
};

/// The next steps need entries that the cache lacks, and the encoders need the device. The run can go on from the
/// run folder's newest checkpoint.
struct NeedsEncoding : RunFailure {
  NeedsEncoding(const std::string& message, bool after_fault) : RunFailure(message), repairs(after_fault) {}
  bool repairs;
};

/// Executes a plan. The constructor loads the denoiser and any checkpoint, and changes no file.
/// Only rank 0 has the run folder.
class Trainer {
 public:
  Trainer(const Plan& plan, const OpenedModel& opened, const EncoderCache& encoded, World& world, RunFolder* folder,
          const Trackers& trackers, const std::optional<Checkpoint>& from);

  /// Whether this process has trained in the run folder before, and met a setback.
  enum class Attempt : bool { first, later };

  /// Trains to the end. Throws `Stopped` after saving and exporting if a signal comes, and `RunFailure` for anything
  /// else.
  void train(Attempt attempt);

 private:
  /// Makes up for what the run that saved the checkpoint had no time for.
  void take_over(Attempt attempt);
  void record(Json metrics, Progress& progress);
  [[noreturn]] void stop(int signal);
  /// Call it in a handler. It saves what it can, and throws what the run can recover from, or else a `RunFailure`.
  [[noreturn]] void give_up(const std::exception& error);
  /// If the error has ended the GPU: notes what a resume should do without, and ends the run.
  void end_if_fatal(const std::exception& error);
  /// Only rank 0 knows if it has been renamed.
  const fs::path& folder_path() const { return folder_ != nullptr ? folder_->path() : plan_.config.output.dir; }
  bool last_save_is_there() const;
  std::string what_is_safe() const;
  void add_validation_loss(Json& metrics);
  /// Saves, exports and samples, as far as that is due or has been asked for.
  void write_files();
  void check_pace(double seconds);
  void draw_samples();
  void draw_sample(size_t index, int64_t tile);
  void export_weights();
  void make_missed_files();
  /// On all ranks: whether the run folder is without such files of this step.
  bool lacks(bool (*has)(const Config&, int64_t)) const;
  void require_next_entries();

  using Timing = CheckpointWriter::Timing;
  void save(Timing timing = Timing::at_commit);
  /// Commits the checkpoint that is being written, if there is one. Unless it has failed, the run then prunes.
  void finish_saving();
  /// Saves what a failure has left whole.
  void rescue(bool device_works);
  Metadata metadata() const;

  const Plan& plan_;
  const OpenedModel& opened_;
  const EncoderCache& encoded_;
  World& world_;
  RunFolder* folder_;
  const Trackers& trackers_;
  TrainingModel training_;
  RunState state_;
  Metadata of_dataset_;
  BatchBuilder batches_;
  TrainStep train_step_;
  Pace pace_;
  PaceRecorder pace_recorder_;
  TimeLimit time_limit_;
  std::unique_ptr<CheckpointWriter> writer_;
  std::optional<double> recent_loss_;
  int64_t saved_step_ = 0;
  bool failed_ = false;
  bool between_steps_ = false;  ///< whether the weights and the metrics are those of `state_.step`
};

}  // namespace gesso
