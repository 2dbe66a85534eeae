#pragma once

#include <gesso/model.h>

#include "data/buckets.h"

namespace gesso {

/// The columns of `Batch::levels`.
enum Column : uint8_t {
  time_column,
  signal_column,
  noise_column,
  target_signal_column,
  target_noise_column,
  weight_column,
  huber_column,
  column_count
};

/// What one pass trains on.
struct Batch {
  Tensor latents, noise;
  Tensor mask;    ///< [B, 1, height, width]: the weight of each place's loss
  Tensor levels;  ///< [B, column_count]
  Tensor seeds;   ///< [B], for dropout
  Conditioning conditioning;

  /// All its tensors by name, and back.
  TensorMap flat() const;
  static Batch from_flat(TensorMap tensors);

  Batch to(at::Device device) const;
};

/// Joins batches of one bucket.
Batch join_batches(const std::vector<Batch>& batches);

Tensor level_row(const NoiseLevel& level, double weight = 1, double huber_c = 1);

/// Adds the host's part to what the text encoders gave for one image.
Conditioning conditioning_for(TensorMap text, double guidance, Size original, const Framing& framing);

/// The name under which a conditioning carries the ids for an encoder that runs in every pass.
inline std::string ids_name(const TextEncoder& encoder) { return encoder.folder() + ".ids"; }

/// Replaces such ids by the encoders' outputs.
Conditioning run_text_encoders(const Model& model, Conditioning conditioning);

struct Prediction {
  Tensor value;
  Tensor loss;  ///< the sum over the images of each one's weighted mean
};

/// `loss` is a name of `objective.loss`.
Prediction predict(const Model& model, const Batch& batch, const std::string& loss);

}  // namespace gesso
