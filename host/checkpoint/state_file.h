#pragma once

#include "step/counters.h"
#include "util/json.h"

namespace gesso {

/// What tells one job from another, beside its settings. Older checkpoints have none of it.
struct Job {
  int64_t images = 0;               ///< how many different ones are to be learned
  std::vector<std::string> sample;  ///< the lowest of their files' digests
  std::string start;                ///< a digest of some of the bytes of `adapter.init_from`
};

/// All that a run needs to continue, apart from tensors. Nothing random is saved: it follows from the seed and the
/// step.
struct RunState {
  int64_t step = 0, steps = 0;
  int64_t global_batch = 1;
  double next_rate = 0;
  std::string family;
  std::string quantize;                         ///< how the frozen weights were stored
  std::map<std::string, std::string> variants;  ///< of the weight files, by their folders; empty in older checkpoints
  std::string model;                            ///< a digest of some of the denoiser's stored bytes
  std::string data;                             ///< a digest of the images, their captions and their buckets
  Job job;
  Json settings;
  Counters counters;
  /// For `gesso export`: the compute type, and the header of this step's exports. Empty in older checkpoints.
  std::string precision;
  std::map<std::string, std::string> metadata;
};

/// A checkpoint's state.json.
struct StateFile {
  RunState state;
  int64_t ranks = 1;                             ///< that wrote it
  std::map<std::string, std::string> checksums;  ///< of the other files, by name
};

/// Not damage, so an older checkpoint must not take its place.
struct TooNew : Error {
  using Error::Error;
};

std::string state_text(const StateFile& file);

/// An `Error` that names `checkpoint`, unless its own checksum matches.
StateFile parse_state(std::string_view text, const std::string& checkpoint);

}  // namespace gesso
