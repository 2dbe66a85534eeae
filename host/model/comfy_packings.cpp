#include "model/comfy_packings.h"

#include <ATen/ceil_div.h>
#include <gesso/ops.h>
#include <gesso/runtime/constant.h>

namespace gesso {
namespace {

constexpr int64_t factor_bytes = 4, nvfp4_block = 16;

Tensor row_factors(const Stored& rows) {
  return rows.scales.narrow(1, 0, factor_bytes)
      .clone(at::MemoryFormat::Contiguous)
      .view(-1)
      .view(at::kFloat)
      .view({-1, 1});
}

/// [256, 2]: the two values in each byte, the high nibble's first.
Tensor e2m1_pairs() {
  const Tensor sizes = at::tensor({0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0});
  const Tensor levels = at::cat({sizes, -sizes});
  return at::cartesian_prod({levels, levels});
}

}  // namespace

Packing eight_bit_packing(at::ScalarType code, int64_t columns, bool scaled) {
  return {.name = code == at::kChar ? "int8" : (code == at::kFloat8_e5m2 ? "fp8 (e5m2)" : "fp8"),
          .row_bytes = columns,
          .scale_bytes = scaled ? factor_bytes : 0,
          .widen = [=](const Stored& rows, at::ScalarType type) {
            const Tensor codes = rows.values.view(code);
            if (!scaled) return codes.to(type);
            const ops::Dequantize op{.codes = codes, .scales = rows.scales.view(at::kFloat), .type = type};
            return code == at::kFloat8_e5m2 ? op.plain() : ops::run(op);
          }};
}

Packing rotated_packing(int64_t columns, int64_t group) {
  const auto matrix = std::make_shared<Constant>(Shape{group, group}, [group] { return hadamard_matrix(group); });
  return {.name = "rotated int8",
          .row_bytes = columns,
          .scale_bytes = factor_bytes,
          .widen = [=](const Stored& rows, at::ScalarType type) {
            const Tensor codes = rows.values.view(at::kChar).to(type).view({-1, group});
            return codes.mm(matrix->on(codes.options())).view({-1, columns}).mul_(rows.scales.view(at::kFloat));
          }};
}

Packing nvfp4_packing(int64_t columns) {
  const auto pairs = std::make_shared<Constant>(Shape{256, 2}, e2m1_pairs);
  return {.name = "NVFP4",
          .row_bytes = columns / 2,
          .scale_bytes = factor_bytes + columns / nvfp4_block,
          .widen = [=](const Stored& rows, at::ScalarType type) {
            const Tensor scales =
                rows.scales.slice(1, factor_bytes).view(at::kFloat8_e4m3fn).to(at::kFloat) * row_factors(rows);
            const Tensor levels =
                pairs->on(rows.values.options().dtype(type)).index_select(0, rows.values.to(at::kInt).view(-1));
            return levels.view({-1, nvfp4_block}).mul_(scales.view({-1, 1})).view({-1, columns});
          }};
}

// Within a tile, the scale of row r and block c is at 16 * (r % 32) + 4 * (r / 32) + c.
Tensor untiled_scales(const Tensor& tiles, int64_t rows, int64_t blocks) {
  const int64_t across = at::ceil_div<int64_t>(blocks, 4);
  const Tensor all = tiles.view({-1, across, 32, 4, 4}).permute({0, 3, 2, 1, 4}).reshape({-1, 4 * across});
  return all.narrow(0, 0, rows).narrow(1, 0, blocks);
}

Packing with_column_factors(Packing packing, const Tensor& factors) {
  const auto row = std::make_shared<Constant>(Shape{factors.numel()}, [factors] { return factors.flatten(); });
  packing.widen = [row, widen = packing.widen](const Stored& rows, at::ScalarType type) {
    return widen(rows, type).mul_(row->on(rows.values.options().dtype(at::kFloat)));
  };
  return packing;
}

}  // namespace gesso
