#pragma once

#include <gesso/api.h>
#include <gesso/tensor.h>

namespace gesso {

/// How a weight's values are stored. int8 and fp8 (e4m3) have a scale for each row. NF4 (Dettmers et al., 2023) has
/// two codes in a byte, the first in the high half, and a scale for every 64 values.
enum class Format : uint8_t { plain, int8, fp8, nf4 };

struct Stored {
  Tensor values;
  Tensor scales;  ///< fp32; undefined if plain
};

GESSO_API bool can_quantize(const Shape& shape, Format format);

/// Uninitialised room for a matrix.
GESSO_API Stored empty_quantized(const Shape& shape, Format format, at::Device device);

/// Fills that room, a few rows at a time. It may be a run of the rows of a larger one.
GESSO_API void quantize(const Tensor& matrix, Format format, const Stored& into);

GESSO_API Tensor widened(const Stored& stored, Format format, at::ScalarType type);

}  // namespace gesso
