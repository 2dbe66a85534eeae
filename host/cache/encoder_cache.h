#pragma once

#include <atomic>
#include <mutex>

#include "cache/demand.h"
#include "model/disk_cache.h"

namespace gesso {

/// A plan's images and texts as its encoders give them, from the cache that `fill_cache` fills. Any thread may read.
class EncoderCache {
 public:
  EncoderCache(const Plan& plan, const OpenedModel& opened);

  /// "mean", "deviation" and, if it has one, "mask" at the same size. They are on the host, with a batch of one.
  TensorMap latents(const Image& image, const Framing& framing) const { return read(key(image, framing)); }
  /// For an encoder that is being trained, it has the ids in place of the outputs.
  TensorMap text(const std::string& words) const;

  /// Whether a read has failed, for an entry that was missing or damaged, since that was last taken.
  bool has_fault() const { return faulted_; }
  bool take_fault() const { return faulted_.exchange(false); }

  /// Digests of the content, its preparation and the encoder.
  std::string key(const Image& image, const Framing& framing) const;
  std::string key(const TextEncoder& encoder, const Tokens& tokens) const;
  std::set<std::string> keys(const Demand& demand) const;

  Tokens tokenize(const TextEncoder& encoder, const std::string& words) const;
  bool is_cached(const TextEncoder& encoder) const { return text_encoders_.contains(&encoder); }
  const DiskCache& cache() const { return cache_; }

 private:
  TensorMap read(const std::string& key) const;

  const Model& model_;
  DiskCache cache_;
  std::string image_encoder_;                                ///< its identity
  std::map<const TextEncoder*, std::string> text_encoders_;  ///< the frozen ones'
  std::set<std::string> text_outputs_;
  mutable std::mutex tokenizing_;
  mutable std::atomic<bool> faulted_ = false;
};

}  // namespace gesso
