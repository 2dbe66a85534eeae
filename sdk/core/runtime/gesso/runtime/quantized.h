#pragma once

#include <gesso/api.h>
#include <gesso/tensor.h>

#include <functional>

namespace gesso {

/// How a weight's values are stored. int8 and fp8 (e4m3) have a scale for each row. NF4 (Dettmers et al., 2023) has
/// two codes in a byte, the first in the high half, and a scale for every 64 values. A rotated matrix is int8, after
/// each 256 columns were multiplied by a Hadamard matrix (arXiv:2512.03673), if 256 divides them. A packed one has a
/// `Packing`.
enum class Format : uint8_t { plain, int8, fp8, nf4, rotated, packed };

inline bool is_eight_bit(Format format) {
  return format == Format::int8 || format == Format::fp8 || format == Format::rotated;
}

/// A Kronecker power of the 4x4 matrix of ones with -1 on the anti-diagonal, which is not Sylvester's matrix. It is
/// scaled to be its own inverse.
GESSO_API Tensor hadamard_matrix(int64_t side);

/// The one by which a matrix of so many columns is rotated in this format. Undefined if it is not.
GESSO_API Tensor rotation_in(Format format, int64_t columns, at::TensorOptions options);

struct Stored {
  Tensor values;
  Tensor scales;  ///< fp32, unless packed; undefined if there are none
};

/// How a quantised file holds a matrix. Each of its rows is a row of bytes, and perhaps a row of scales.
struct Packing {
  std::string name;  ///< as its users know it
  int64_t row_bytes = 0, scale_bytes = 0;
  /// From any rows, on any device.
  std::function<Tensor(const Stored&, at::ScalarType)> widen;
};

GESSO_API bool can_quantize(const Shape& shape, Format format);

/// Uninitialised room for a matrix.
GESSO_API Stored empty_quantized(const Shape& shape, Format format, at::Device device);

/// Fills that room, a few rows at a time. It may be a run of the rows of a larger one.
GESSO_API void quantize(const Tensor& matrix, Format format, const Stored& into);

GESSO_API Tensor widened(const Stored& stored, Format format, at::ScalarType type);

}  // namespace gesso
