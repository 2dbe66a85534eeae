#pragma once

#include <future>

#include "checkpoint/checkpoint.h"
#include "checkpoint/run_folder.h"
#include "files/atomic_write.h"

namespace gesso {

/// One checkpoint on its way to disk. Each rank writes its files into a temporary folder, which gets its name only in
/// `commit`. All ranks make the same calls.
class CheckpointWriter {
 public:
  enum class Timing : bool {
    at_commit,   ///< from the live tensors, which must not change until then
    background,  ///< on a thread, from a copy on the host
  };

  /// Of a tensor that several ranks hold, one of them writes it. It is an `Error` if their weights differ.
  CheckpointWriter(const fs::path& run_folder, RunState state, const Snapshot& snapshot, World& world,
                   const World::Mesh& mesh, Timing timing);

  int64_t step() const { return state_.step; }
  /// Whether `commit` would not have to wait for any rank.
  bool written() const;
  /// Only rank 0 has the folder.
  void commit(RunFolder* folder);
  /// After `commit`: how long it took until this rank's files were written.
  double seconds() const { return seconds_; }

 private:
  RunState state_;
  World& world_;
  std::optional<Draft> draft_;
  double seconds_ = 0;
  std::future<std::string> checksums_;  ///< of this rank's files, as JSON
};

}  // namespace gesso
