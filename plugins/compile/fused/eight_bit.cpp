// A frozen layer's products in 8 bits, both ways. The weight has a scale for each row, and the other side gets one for
// each token.

#include "linear.h"
#include "rows.h"

namespace fused {

using namespace gesso;

namespace {

/// A product's operands but for the tokens.
struct Operands {
  Tensor codes;  ///< the weight's, [out, in]
  bool backward = false;
  Tensor column_scales, bias;  ///< each may be undefined
  Addend addend;
  Tensor room;

  int64_t columns() const { return codes.size(backward ? 1 : 0); }
  bool is_fp8() const { return codes.scalar_type() != at::kChar; }
};

/// The tokens' codes [tokens, depth] and scales [tokens, 1], and the options of the result.
using Multiply = Tensor (*)(const Tensor& codes, const Tensor& scales, const Operands& with, at::TensorOptions result);

Tensor rotated(const Tensor& x, const Weight& weight) {
  const Tensor rotation = x.defined() ? weight.rotation(x.device()) : Tensor();
  return rotation.defined() ? x.reshape({-1, rotation.size(0)}).mm(rotation).view(x.sizes()) : x;
}

/// The codes of x * column_scales, or of x rotated, and each row's scale.
std::pair<Tensor, Tensor> quantized(const Tensor& matrix, const Tensor& column_scales, bool rotates,
                                    at::ScalarType code) {
  const Tensor x = with_whole_rows(matrix).unsqueeze(0);
  const Tensor codes = at::empty(x.sizes(), x.options().dtype(code));
  const Tensor scales = at::empty({1, x.size(1), 1}, x.options().dtype(at::kFloat));
  launch(QuantizeRows{{}, grid(x), rows(x), rows(column_scales), rows(codes), rows(scales), code != at::kChar, rotates},
         x);
  return {codes[0], scales[0]};
}

/// [depth, columns] with the depth contiguous, which is the one layout that the libraries take on every GPU.
Tensor right_operand(const Operands& with) {
  if (!with.backward) return with.codes.t();
  const Tensor codes = with.codes.contiguous();
  if (!rows(codes).aligned) return codes.t().contiguous().t();
  const Tensor turned = codes.new_empty({codes.size(1), codes.size(0)});
  launch(tiles::Transpose{static_cast<int>(codes.size(0)), static_cast<int>(codes.size(1)), address<uint8_t>(codes),
                          address<uint8_t>(turned)},
         turned);
  return turned.t();
}

/// What a trace counts in place of a product that has no meta version.
Tensor traced(Tensor result, int64_t depth) {
  const Tensor any = result.new_empty({});
  return at::mm_out(result, any.expand({result.size(0), depth}), any.expand({depth, result.size(1)}));
}

Tensor through_32_bits(const Tensor& codes, const Tensor& scales, const Operands& with, at::TensorOptions result) {
  const Tensor right = right_operand(with);
  Tensor sums;
  if (codes.is_meta()) {
    sums = traced(at::empty({codes.size(0), with.columns()}, scales.options()), codes.size(1));
  } else {
    const Tensor one = with.is_fp8() ? at::ones({}, scales.options()) : Tensor();
    sums = with.is_fp8() ? at::_scaled_mm(codes, right, one, one, {}, {}, at::kFloat) : at::_int_mm(codes, right);
  }
  const Tensor y = at::empty({1, sums.size(0), sums.size(1)}, result);
  launch(RescaleRows{{},
                     grid(y),
                     rows(sums.unsqueeze(0)),
                     rows(scales.unsqueeze(0)),
                     rows(with.column_scales),
                     rows(with.bias),
                     rows(y),
                     with.is_fp8()},
         y);
  return with.addend.added_to(y[0]);
}

Tensor fp8_by_rows(const Tensor& codes, const Tensor& scales, const Operands& with, at::TensorOptions result) {
  const Tensor right = right_operand(with);
  if (codes.is_meta())
    return with.addend.added_to(traced(at::empty({codes.size(0), with.columns()}, result), codes.size(1)));
  const Tensor column_scales = with.backward ? scales.new_ones({1, with.columns()}) : with.column_scales.unsqueeze(0);
  const auto bias = with.bias.defined() ? std::optional(with.bias) : std::nullopt;
  return with.addend.added_to(
      at::_scaled_mm(codes, right, scales, column_scales, bias, {}, result.dtype().toScalarType()));
}

Tensor int8_tiles(const Tensor& codes, const Tensor& scales, const Operands& with, at::TensorOptions result) {
  const Tensor right =
      rows(with.codes).aligned ? with.codes.contiguous() : with.codes.clone(at::MemoryFormat::Contiguous);
  Tensor y = with.room.defined() ? with.room : at::empty({codes.size(0), with.columns()}, result);
  if (y.is_meta()) return traced(y, codes.size(1));
  const auto& [low, factor] = with.addend;
  launch(tiles::Int8Product{.rows = static_cast<int>(y.size(0)),
                            .columns = static_cast<int>(y.size(1)),
                            .depth = static_cast<int>(codes.size(1)),
                            .left = address<int8_t>(codes),
                            .right = address<int8_t>(right),
                            .right_by_depth = with.backward,
                            .row_scales = address<float>(scales),
                            .column_scales = address<float>(with.column_scales),
                            .bias = address(with.bias),
                            .ranks = low.defined() ? static_cast<int>(low.size(1)) : 0,
                            .low = address(low),
                            .factor = address(factor),
                            .factor_rank_stride = low.defined() ? factor.stride(0) : 0,
                            .factor_column_stride = low.defined() ? factor.stride(1) : 0,
                            .output = address(y)},
         y);
  return y;
}

Tensor in_8_bits(const ops::Linear& op, Multiply for_int8, Multiply for_fp8, const Settings& settings) {
  constexpr int64_t tile = 16;
  const Weight& weight = op.weight;
  const Shape& shape = weight.shape();
  if (op.x.numel() <= few_tokens * shape[1] || shape[0] % tile != 0 || shape[1] % tile != 0 || !element_of(op.x) ||
      !weight.is_eight_bit())
    return {};
  const auto product = [=](const Tensor& x, const Tensor& depth_scales, const Operands& with) {
    const bool rotates = !with.backward && weight.rotation(x.device()).defined();
    const auto [codes, scales] = quantized(x, depth_scales, rotates, with.codes.scalar_type());
    return (with.is_fp8() ? for_fp8 : for_int8)(codes, scales, with, x.options());
  };
  const auto forward = [=](const Tensor& x, const Tensor& bias, const Addend& addend) {
    const auto [codes, scales] = weight.eight_bit();
    return product(x, {}, {codes, false, scales.flatten(), with_whole_rows(bias), addend});
  };
  // A rotation is its own inverse, so the adapters' term gets one on its way into the rotated product.
  const auto backward = [=](const Tensor& gradient, const Addend& addend, const Tensor& room) {
    const auto [codes, scales] = weight.eight_bit();
    const Operands with{codes, true, {}, {}, {addend.low, rotated(addend.factor, weight)}, room};
    return rotated(product(gradient, scales.flatten(), with), weight);
  };
  return linear_with(op, {forward, backward}, settings);
}

}  // namespace

Tensor linear_in_one_8_bit_kernel(const ops::Linear& op, const Settings& settings) {
  return op.x.element_size() == 2 ? in_8_bits(op, int8_tiles, fp8_by_rows, settings) : Tensor();
}

Tensor linear_in_8_bits(const ops::Linear& op, const Settings& settings) {
  return in_8_bits(op, through_32_bits, through_32_bits, settings);
}

Tensor few_tokens_product(const Tensor& tokens, const Weight& weight, const Tensor& bias) {
  const auto [matrix, scales] = weight.eight_bit();
  const Tensor codes = with_whole_rows(matrix).unsqueeze(0);
  const Tensor x = with_whole_rows(rotated(tokens, weight)).unsqueeze(0);
  const Tensor added = with_whole_rows(bias);
  const Tensor y = x.new_empty({1, x.size(1), codes.size(1)});
  if (y.is_meta()) return traced(y[0], x.size(2));
  launch(FewTokensProduct{{},
                          grid(codes),
                          rows(codes),
                          rows(scales.unsqueeze(0)),
                          rows(x),
                          rows(added),
                          rows(y),
                          static_cast<int>(x.size(1)),
                          codes.scalar_type() != at::kChar},
         y);
  return y[0];
}

}  // namespace fused
