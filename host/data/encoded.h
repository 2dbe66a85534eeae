#pragma once

#include <mutex>

#include "data/cache.h"
#include "memory/loaded.h"
#include "plan/plan.h"

namespace gesso {

/// A plan's pictures, captions and sample prompts as the encoders give them. The constructor fills what the cache
/// lacks, with one encoder loaded at a time and only if it is needed. Each item is encoded alone, so its bits do not
/// depend on its neighbours.
class Encoded {
 public:
  Encoded(const Plan& plan, const Pipeline& pipeline);

  /// "mean", "deviation" and, if it has one, "mask" at the same size. They are on the host, with a batch of one.
  TensorMap latents(size_t picture) const { return cache_.read(picture_keys_.at(picture)); }
  /// For an encoder that is being trained, it has the ids in place of the outputs.
  TensorMap text(const std::string& caption) const;

  /// The picture's caption for a draw. Only if every encoder is trained can it be one that is not in the cache.
  std::string caption(const Picture& picture, uint64_t draw) const;

  /// How many entries this rank had to make.
  int64_t made() const { return made_; }

 private:
  /// By their keys; a text with where it comes from.
  using NeededPictures = std::map<std::string, const Picture*>;
  using NeededTexts = std::map<std::string, std::pair<Tokens, std::string>>;

  std::string identity(const Plan& plan, const Pipeline& pipeline, const Network& network) const;
  void encode_pictures(const Plan& plan, const Pipeline& pipeline);
  void encode_texts(const Plan& plan, const Pipeline& pipeline, const TextEncoder& encoder);
  void make_latents(const Plan& plan, const Pipeline& pipeline, const NeededPictures& needed);
  void make_texts(const Plan& plan, const Pipeline& pipeline, const TextEncoder& encoder, const NeededTexts& needed);
  void store(const std::string& key, const TensorMap& tensors, const std::string& source);

  Cache cache_;
  std::vector<std::string> picture_keys_;
  std::map<std::string, std::vector<std::string>> text_keys_;  ///< by text, one for each frozen encoder
  std::vector<const TextEncoder*> trained_;
  mutable std::mutex tokenizing_;
  int64_t variants_;
  int64_t made_ = 0;
};

/// How a network that is not in training is held.
Placement encoder_placement(const Plan& plan, Role role, at::Device device);

}  // namespace gesso
