#pragma once

#include "checkpoint/state_file.h"
#include "parallel/world.h"
#include "step/pieces.h"

namespace gesso {

class OpenedModel;

constexpr const char* state_name = "state.json";
inline constexpr std::array snapshot_parts{std::pair("weights", &Snapshot::weights),
                                           std::pair("optimizer", &Snapshot::optimizer)};

inline std::string part_file_name(const char* part, int64_t rank) {
  return concat(part, rank > 0 ? concat("-", rank) : "", ".safetensors");
}

/// A folder with state.json, which has the format version and the checksums, and two files from each rank:
/// weights.safetensors and optimizer.safetensors from rank 0, weights-1.safetensors from rank 1, and so on. All ranks
/// call the functions that take the world, and share the work.
class Checkpoint {
 public:
  /// An `Error` unless it is whole and of a format that this Gesso reads.
  Checkpoint(fs::path folder, World& world);

  /// The newest one that verifies, or nothing if there are none. It is an `Error` if all are damaged.
  static std::optional<Checkpoint> newest(const fs::path& run_folder, World& world);

  /// Whether all the files of one are there. Their checksums are not read.
  static bool is_there(const fs::path& folder);

  const fs::path& folder() const { return folder_; }
  bool belongs_to(const fs::path& run_folder) const { return is_within(folder_, run_folder / "checkpoints"); }
  const RunState& state() const { return file_.state; }

  /// Copies into the tensors, which must have the saved names and shapes, however they are sharded. Saved ones whose
  /// names start with one of `passed_over` may be absent.
  void restore(const Snapshot& live, const std::vector<std::string>& passed_over) const;

 private:
  fs::path folder_;
  StateFile file_;
};

/// For `passed_over`: earlier releases trained, and so saved, layers that are never run.
std::vector<std::string> unused_names(const OpenedModel& opened);

}  // namespace gesso
