#pragma once

#include "adapters/adapter.h"
#include "model/pipeline.h"

/// Adapters in kohya's and diffusers' files.
namespace gesso {

Target target_of(const Network& network, const LinearSite& layer);

/// The adapters of all networks in kohya's form: on the original layout's matrices, each with its alpha.
TensorMap kohya_tensors(const Pipeline& pipeline);

/// LoRAs in diffusers' form: fused matrices are split, and alpha / rank is folded into the up matrices.
TensorMap diffusers_tensors(const Pipeline& pipeline);

/// Attaches the adapters in a file of either form to the layers that it names, times `strength`.
/// A tensor that fits no layer is an `Error`: leaving it out would silently give another picture.
void attach_file(const Pipeline& pipeline, const fs::path& file, double strength, at::Device device);

}  // namespace gesso
