#pragma once

#include "model/pipeline.h"

namespace gesso {

/// Puts a fresh LoRA on every linear layer in the network's blocks, and returns its matrices by name.
TensorMap attach_lora(Network& network, const LoraSettings& settings, int64_t seed, at::Device device);

void detach_lora(Network& network);

/// A layer's name in kohya's files, which is empty if it has none.
std::string kohya_name(const Network& network, const LinearSite& layer);

/// The network's LoRA in kohya's form: the original layout's matrices, each with its alpha.
TensorMap kohya_tensors(const Network& network, double alpha);

/// The same in diffusers' form: fused matrices are split, and alpha / rank is folded into the up matrices.
TensorMap diffusers_tensors(const Network& network);

}  // namespace gesso
