#pragma once

#include <gesso/tensor.h>

#include "files/paths.h"
#include "train/counters.h"
#include "util/json.h"

namespace gesso {

/// All that a run needs to continue, apart from tensors. Nothing random is saved: it follows from the seed and the
/// step.
struct RunState {
  int64_t step = 0;
  int64_t global_batch = 1;
  std::string family;
  std::string quantize;  ///< how the frozen weights were stored
  std::string data;      ///< a digest of the pictures' names, captions and buckets
  Json settings;
  Counters counters;
};

/// A folder with state.json, weights.safetensors and optimizer.safetensors. The first has the format version and the
/// checksums.
class Checkpoint {
 public:
  /// An `Error` unless it is whole and of a format that this Gesso reads.
  explicit Checkpoint(fs::path folder);

  /// The newest one that verifies, or nothing if there are none. It is an `Error` if all are damaged.
  static std::optional<Checkpoint> newest(const fs::path& run_folder);

  static void write(const fs::path& folder, const RunState& state, const TensorMap& weights,
                    const TensorMap& optimizer);

  const fs::path& folder() const { return folder_; }
  bool belongs_to(const fs::path& run_folder) const { return is_within(folder_, run_folder / "checkpoints"); }
  const RunState& state() const { return state_; }

  /// Copies into the tensors, which must have the saved names and shapes.
  void restore(const TensorMap& weights, const TensorMap& optimizer) const;

 private:
  fs::path folder_;
  RunState state_;
};

}  // namespace gesso
