#pragma once

#include "model/opened_model.h"
#include "trainables/adapter.h"

/// Adapters as they are exported.
namespace gesso {

/// The adapters of all networks in kohya's form: on the original layout's matrices, each with its alpha.
TensorMap kohya_tensors(const OpenedModel& opened);

/// LoRAs in diffusers' form: fused matrices are split, and alpha / rank is folded into the up matrices.
TensorMap diffusers_tensors(const OpenedModel& opened);

}  // namespace gesso
