// A frozen layer's products in 8 bits, both ways. The weight has a scale for each row, and the other side gets one for
// each token.

#include "fused.h"
#include "rows.h"

namespace fused {

using namespace gesso;

namespace {

/// The codes of x * column_scales, and each row's scale.
std::pair<Tensor, Tensor> quantized(const Tensor& matrix, const Tensor& column_scales, at::ScalarType code) {
  const Tensor x = with_whole_rows(matrix).unsqueeze(0);
  const Tensor codes = at::empty(x.sizes(), x.options().dtype(code));
  const Tensor scales = at::empty({1, x.size(1), 1}, x.options().dtype(at::kFloat));
  launch(QuantizeRows{grid(x), rows(x), rows(column_scales), rows(codes), rows(scales), code != at::kChar}, x);
  return {codes[0], scales};
}

/// `right` is [out, in], and contiguous, which is the one layout that every GPU takes.
Tensor product(const Tensor& x, const Tensor& in_scales, const Tensor& right, const Tensor& out_scales,
               const Tensor& bias) {
  const auto [codes, scales] = quantized(x, in_scales, right.scalar_type());
  const bool fp8 = right.scalar_type() != at::kChar;
  Tensor sums;
  if (x.is_meta()) {
    sums = at::mm(codes, right.t()).to(at::kFloat);
  } else {
    const Tensor one = fp8 ? at::ones({}, scales.options()) : Tensor();
    sums = fp8 ? at::_scaled_mm(codes, right.t(), one, one, {}, {}, at::kFloat) : at::_int_mm(codes, right.t());
  }
  const Tensor y = x.new_empty({1, sums.size(0), sums.size(1)});
  launch(RescaleRows{grid(y), rows(sums.unsqueeze(0)), rows(scales), rows(out_scales), rows(bias), rows(y), fp8}, y);
  return y[0];
}

}  // namespace

Tensor linear_in_8_bits(const ops::Linear& op, const Settings& /*settings*/) {
  constexpr int64_t tile = 16;
  const Weight& weight = op.weight;
  const Shape& shape = weight.shape();
  if (op.x.numel() <= tile * shape[1] || shape[0] % tile != 0 || shape[1] % tile != 0 || !element_of(op.x) ||
      !weight.eight_bit().first.defined())
    return {};
  return linear_with(op, {},
                     {.forward =
                          [=](const Tensor& x, const Tensor& bias) {
                            const auto [codes, scales] = weight.eight_bit();
                            return product(x, {}, codes, scales.flatten(), bias);
                          },
                      .backward =
                          [=](const Tensor& gradient) {
                            const auto [codes, scales] = weight.eight_bit();
                            return product(gradient, scales.flatten(), codes.t().contiguous(), {}, {});
                          }});
}

}  // namespace fused
