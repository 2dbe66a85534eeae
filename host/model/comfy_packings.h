#pragma once

#include <gesso/runtime/quantized.h>

/// The arithmetic of ComfyUI's quantised layers. A row's scales start with its own factor, in fp32.
namespace gesso {

/// fp8 or int8 codes, times that factor if they are `scaled`.
Packing eight_bit_packing(at::ScalarType code, int64_t columns, bool scaled);

/// int8 whose runs of `group` columns, a power of four, were rotated before they were rounded.
Packing rotated_packing(int64_t columns, int64_t group);

/// Two codes in a byte. After the row's factor come its e4m3 scales, one for each 16 columns.
Packing nvfp4_packing(int64_t columns);
/// Those scales as [rows, blocks], from the tiles of 128 by 4 in which a file has them.
Tensor untiled_scales(const Tensor& tiles, int64_t rows, int64_t blocks);

/// The same, with each column then multiplied by a factor.
Packing with_column_factors(Packing packing, const Tensor& factors);

}  // namespace gesso
