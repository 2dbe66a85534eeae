#pragma once

#include "files/safetensors_header.h"
#include "model/file_tensor.h"

namespace gesso {

/// The tensors of safetensors files, with each quantised layer as one weight and without its scales and description.
/// It knows fp8, and the layers that ComfyUI describes. Any other format is refused by name; `where` starts the
/// `Error`.
FileTensors join_quantised_layers(const TensorMap& stored, const Metadata& metadata, const std::string& where);

}  // namespace gesso
