#include <gesso/ops.h>
#include <gesso/runtime/constant.h>
#include <gesso/runtime/quantized.h>

namespace gesso {
namespace {

constexpr int64_t nf4_block = 64, rotated_columns = 256;

/// Quantiles of the normal distribution, scaled to reach 1: seven below zero, zero, and eight above.
Tensor nf4_levels() {
  constexpr double outermost = 0.9677083;
  const auto side = [](int64_t count) {
    return at::special_ndtri(at::linspace(0.5, outermost, count + 1, at::kDouble));
  };
  const Tensor levels = at::cat({-side(7).flip(0), side(8).slice(0, 1)});
  return (levels / levels.max()).to(at::kFloat);
}

/// [256, 2]: the two levels in each byte.
Tensor nf4_pairs(at::TensorOptions options) {
  // Never freed: the device may be gone by then.
  static auto* const pairs = new Constant({256, 2}, [] { return at::cartesian_prod({nf4_levels(), nf4_levels()}); });
  return pairs->on(options);
}

Tensor rotated(const Tensor& rows, Format format) {
  const Tensor rotation = rotation_in(format, rows.size(1), rows.options());
  return rotation.defined() ? rows.reshape({-1, rotated_columns}).mm(rotation).view(rows.sizes()) : rows;
}

void quantize_rows(const Tensor& rows, Format format, const Stored& into) {
  const Tensor blocks =
      rotated(rows.to(at::kFloat), format).reshape({-1, format == Format::nf4 ? nf4_block : rows.size(1)});
  const double top = format == Format::nf4 ? 1 : (format == Format::fp8 ? 448 : 127);
  const Tensor scales = blocks.abs().amax(1, true).clamp_min(1e-30) / top;
  const Tensor scaled = (blocks / scales).clamp_(-top, top);
  into.scales.copy_(scales.view(into.scales.sizes()));
  if (format != Format::nf4) {
    into.values.copy_(format == Format::fp8 ? scaled : scaled.round_());
    return;
  }
  static const Tensor edges = (nf4_levels().slice(0, 1) + nf4_levels().slice(0, 0, -1)) / 2;
  const Tensor codes = at::zeros_like(scaled, at::kByte);
  for (int64_t i = 0; i < edges.numel(); ++i) codes.add_(scaled.gt(edges[i].item<float>()).view(at::kByte));
  const Tensor pairs = codes.view({rows.size(0), -1, 2});
  into.values.copy_(pairs.select(2, 0) * 16 + pairs.select(2, 1));
}

}  // namespace

Tensor hadamard_matrix(int64_t side) {
  const Tensor base = 1 - 2 * at::eye(4).flip(0);
  Tensor matrix = base;
  while (matrix.size(0) < side) matrix = at::kron(matrix, base);
  return matrix / std::sqrt(side);
}

Tensor rotation_in(Format format, int64_t columns, at::TensorOptions options) {
  static auto* const matrix =
      new Constant({rotated_columns, rotated_columns}, [] { return hadamard_matrix(rotated_columns); });
  return format == Format::rotated && columns % rotated_columns == 0 ? matrix->on(options) : Tensor();
}

bool can_quantize(const Shape& shape, Format format) {
  return format != Format::plain && shape.size() == 2 && (format != Format::nf4 || shape[1] % nf4_block == 0);
}

Stored empty_quantized(const Shape& shape, Format format, at::Device device) {
  const bool nf4 = format == Format::nf4;
  const at::ScalarType code = nf4 ? at::kByte : (format == Format::fp8 ? at::kFloat8_e4m3fn : at::kChar);
  return {.values = at::empty({shape[0], shape[1] / (nf4 ? 2 : 1)}, at::device(device).dtype(code)),
          .scales = at::empty({shape[0], nf4 ? shape[1] / nf4_block : 1}, at::device(device))};
}

void quantize(const Tensor& matrix, Format format, const Stored& into) {
  constexpr int64_t values_at_a_time = 1 << 18;
  const int64_t step = std::max<int64_t>(1, values_at_a_time / matrix.size(1));
  for (int64_t row = 0; row < matrix.size(0); row += step) {
    const auto rows = [&](const Tensor& x) { return x.slice(0, row, row + step); };
    quantize_rows(rows(matrix), format, {rows(into.values), rows(into.scales)});
  }
}

Tensor widened(const Stored& stored, Format format, at::ScalarType type) {
  if (format == Format::plain) return stored.values.to(type);
  const Tensor levels = format == Format::nf4 ? nf4_pairs(stored.scales.options().dtype(type)) : Tensor();
  return rotated(ops::run(ops::Dequantize{stored.values, stored.scales, levels, type}), format);
}

}  // namespace gesso
