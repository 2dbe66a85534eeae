#pragma once

#include "adapters/adapter.h"
#include "model/pipeline.h"

/// Adapters as they are exported.
namespace gesso {

/// The adapters of all networks in kohya's form: on the original layout's matrices, each with its alpha.
TensorMap kohya_tensors(const Pipeline& pipeline);

/// LoRAs in diffusers' form: fused matrices are split, and alpha / rank is folded into the up matrices.
TensorMap diffusers_tensors(const Pipeline& pipeline);

}  // namespace gesso
