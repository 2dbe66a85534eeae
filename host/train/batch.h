#pragma once

#include <gesso/model.h>

#include "util/size.h"

namespace gesso {

/// What one pass trains on.
struct Batch {
  Tensor latents, noise;
  Tensor levels;  ///< [B, 5]: the fields of each picture's `NoiseLevel`, in their order
  Conditioning conditioning;
};

/// Joins batches of one bucket, on a device.
Batch join_batches(const std::vector<Batch>& batches, at::Device device);

Tensor level_row(const NoiseLevel& level);

/// Adds the host's part to what the text encoders gave for one picture.
Conditioning conditioning_for(TensorMap text, double guidance, Size original, Size size);

/// The name under which a conditioning carries the ids for an encoder that runs in every pass.
inline std::string ids_name(const TextEncoder& encoder) { return encoder.folder() + ".ids"; }

/// Replaces such ids by the encoders' outputs.
Conditioning run_text_encoders(const Model& model, Conditioning conditioning);

struct Prediction {
  Tensor value;
  Tensor loss;  ///< the sum over the pictures of each one's mean squared error
};

Prediction predict(const Model& model, const Batch& batch);

}  // namespace gesso
