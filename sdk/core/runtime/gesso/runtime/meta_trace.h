#pragma once

#include <gesso/runtime/fast_path_log.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace gesso {

/// What a trace needs to stand for a GPU, whose libraries take workspaces from the same allocator as tensors do.
struct TracedGpu {
  /// Told of each allocation on the device, which ends when the result is destroyed. Empty for a CPU.
  std::function<std::shared_ptr<void>(int64_t bytes)> allocate;
  bool deterministic = false;
};

/// Counts what code on meta tensors would cost on a device: the bytes of live tensors, and the FLOPs of matrix
/// products, convolutions and attention. One exists at a time, and its thread does the work.
class GESSO_API MetaTrace {
 public:
  explicit MetaTrace(TracedGpu gpu = {});
  ~MetaTrace();
  MetaTrace(const MetaTrace&) = delete;
  MetaTrace& operator=(const MetaTrace&) = delete;

  /// Starts the peak and the FLOPs afresh.
  void restart();

  int64_t live_bytes() const;
  int64_t peak_bytes() const;
  /// What was allocated under `OnHost`, which the other two leave out.
  int64_t live_host_bytes() const;
  int64_t peak_host_bytes() const;
  double flops() const;
  double attention_flops() const;  ///< which `flops` includes

 private:
  int64_t bytes_before_, host_bytes_before_;
  uint64_t callback_;
  fast_path::Unnoted no_part_of_a_run_;
};

}  // namespace gesso
