#pragma once

#include "step/conditioning.h"

namespace gesso {

/// One micro-batch, as named tensors [B, ...]: the conditioning, and beside it "batch.latents", "batch.noise",
/// "batch.mask", "batch.seeds" for dropout, and "batch.numbers", which travel to the device as one tensor. A pair
/// adds "batch.rejected", and each of the objective's prompts its encoding under "prompt.NAME/".
struct Batch {
  TensorMap tensors;
  std::vector<std::string> numbers;  ///< the columns' names: what the objective drew, and the "weight" of the loss

  Batch to(at::Device device) const;
  Conditioning conditioning() const;
  Conditioning conditioning_with(const std::string& prompt) const;
  /// The rest, without the prefix, and with each number on its own as [B, 1, 1, 1].
  TensorMap fields() const;
};

/// The only maker of batches: for training, validation, the forecast and the conformance suite. Each image's latent,
/// noise and timestep depend only on the seed and its position in the run, so they are the same on any device and in
/// any micro-batch. A validation image's are the same at every step and for every seed.
class BatchBuilder {
 public:
  BatchBuilder(const ObjectiveSettings& settings, const DataPlan& data, const OpenedModel& opened,
               const BatchSource& source);

  /// On the host, from images of one bucket. Any thread may call it.
  Batch build(const Draws& draws) const;

  const DataPlan& data() const { return data_; }
  const Options& validation_options() const { return validation_.kind.options; }

 private:
  Batch one_image(const Draw& draw, const Use& use) const;
  TensorMap encoded_prompts(const std::vector<Use>& uses) const;
  /// `parts` has each text's or image's tensor under each name.
  TensorMap stacked(std::map<std::string, Tensors> parts) const;

  const ObjectiveSettings& training_;
  ObjectiveSettings validation_;
  const DataPlan& data_;
  const OpenedModel& opened_;
  const BatchSource& source_;
};

inline std::string timesteps_for(const ObjectiveSettings& settings, const ModelInfo& info) {
  return settings.timesteps.value_or(info.timesteps);
}

inline double guidance_for(const ObjectiveSettings& settings, const ModelInfo& info) {
  return settings.guidance.value_or(info.training_guidance);
}

}  // namespace gesso
