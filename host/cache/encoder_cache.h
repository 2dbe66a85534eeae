#pragma once

#include <atomic>
#include <mutex>

#include "cache/demand.h"
#include "memory/execution.h"
#include "model/disk_cache.h"
#include "model/opened_model.h"
#include "model/unpadded_text.h"

namespace gesso {

/// What the encoders give, as a trace finds it.
struct EncodedShapes {
  Size bucket;
  Shape latents;                                                 ///< of an image there
  std::map<std::string, std::pair<Shape, at::ScalarType>> text;  ///< what a caption becomes

  /// Of one entry.
  int64_t latent_bytes(Size other_bucket) const;
  int64_t input_bytes(const InputImage& input) const;
  /// `rows` are those of the encoders that pad nothing, by their folders.
  int64_t text_bytes(const std::map<std::string, double>& rows) const;
};

/// What a conditioning is made of. Its tensors have a batch of one. Any thread may read.
class PromptSource {
 public:
  virtual ~PromptSource() = default;
  /// For an encoder that is being trained, it has the ids in place of the outputs.
  virtual TensorMap text(const Text& text) const = 0;
  /// As `encode_input` gives it.
  virtual TensorMap input(const InputImage& input) const = 0;
};

/// What batches are built from. Its tensors are on the host.
class BatchSource : public PromptSource {
 public:
  /// As `encode_target` gives it.
  virtual TensorMap latents(const Image& image, const Framing& framing) const = 0;
};

/// A run's images and texts as its encoders give them, from the cache that `fill_cache` fills.
class EncoderCache final : public BatchSource {
 public:
  EncoderCache(const Config& config, const Execution& execution, const OpenedModel& opened, EncodedShapes shapes);

  TensorMap latents(const Image& image, const Framing& framing) const override { return read(key(image, framing)); }
  TensorMap text(const Text& text) const override;
  TensorMap input(const InputImage& input) const override { return read(key(input)); }

  /// Whether a read has failed, for an entry that was missing or damaged, since that was last taken.
  bool has_fault() const { return faulted_; }
  bool take_fault() const { return faulted_.exchange(false); }

  /// Digests of the content, its preparation and the encoder.
  std::string key(const Image& image, const Framing& framing) const;
  std::string key(const InputImage& input) const;
  std::string key(const TextEncoder& encoder, const Text& text, const Tokens& tokens) const;
  std::set<std::string> keys(const Demand& demand) const;

  Tokens tokenize(const TextEncoder& encoder, const Text& text) const;
  bool is_cached(const TextEncoder& encoder) const { return text_encoders_.contains(&encoder); }
  const DiskCache& cache() const { return cache_; }
  const EncodedShapes& shapes() const { return shapes_; }

 private:
  TensorMap read(const std::string& key) const;

  const Model& model_;
  DiskCache cache_;
  std::string image_encoder_;                                ///< its identity
  std::map<const TextEncoder*, std::string> text_encoders_;  ///< the frozen ones'
  EncodedShapes shapes_;
  mutable std::mutex tokenizing_;
  mutable std::atomic<bool> faulted_ = false;
};

}  // namespace gesso
