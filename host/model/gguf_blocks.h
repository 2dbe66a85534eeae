#pragma once

#include <gesso/tensor.h>

#include "files/gguf_header.h"

namespace gesso {

/// From rows of bytes that are whole blocks of a quantised type, to rows of values. It works on any device.
Tensor widen_blocks(const Tensor& rows, const GgufType& stored, at::ScalarType type);

}  // namespace gesso
