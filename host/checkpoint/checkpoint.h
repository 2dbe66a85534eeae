#pragma once

#include "checkpoint/pieces.h"
#include "parallel/world.h"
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

/// A folder with state.json, which has the format version and the checksums, and two files from each rank:
/// weights.safetensors and optimizer.safetensors from rank 0, weights-1.safetensors from rank 1, and so on. All ranks
/// call the functions that take the world, and share the work.
class Checkpoint {
 public:
  /// An `Error` unless it is whole and of a format that this Gesso reads.
  Checkpoint(fs::path folder, World& world);

  /// The newest one that verifies, or nothing if there are none. It is an `Error` if all are damaged.
  static std::optional<Checkpoint> newest(const fs::path& run_folder, World& world);

  /// Of a tensor that several ranks hold, one of them writes it. It is an `Error` if their weights differ.
  static void write(const fs::path& folder, const RunState& state, const Snapshot& snapshot, World& world,
                    const World::Mesh& mesh);

  const fs::path& folder() const { return folder_; }
  bool belongs_to(const fs::path& run_folder) const { return is_within(folder_, run_folder / "checkpoints"); }
  const RunState& state() const { return state_; }

  /// Copies into the tensors, which must have the saved names and shapes, however they are sharded.
  void restore(const Snapshot& live) const;

 private:
  fs::path folder_;
  RunState state_;
  int64_t ranks_ = 1;  ///< that wrote it
};

}  // namespace gesso
