// A layer's LoRAs as the host's one pair of matrices. Each way they cost two thin products: one that makes the low-rank
// image, and one that adds its term. With a bordered weight the layer's own product does one of the two:
//
//   - the second, if the image can be written beside its operand, in spare columns;
//   - otherwise the first, and the image comes out beside its result.
//
// Both matrices' gradients are one more launch, which adds them to the fp32 ones in place.

#include <ATen/ceil_div.h>

#include "linear.h"
#include "rows.h"

namespace fused {

using namespace gesso;

namespace {

class CopiedLoras final : public Loras {
 public:
  CopiedLoras(Weight weight, bool tensor_cores)
      : weight_(std::move(weight)),
        copies_(*weight_.lora_copies()),
        out_(weight_.shape()[0]),
        in_(weight_.shape()[1]),
        ranks_(copies_.downs.size(0)),
        tensor_cores_(tensor_cores) {}

  Tensors forward(const Tensor& input, const Tensor& bias, const Products& products) const override {
    const Tensor x = as_matrix(input);
    const Tensor& bordered = copies_.bordered;
    if (!bordered.defined() || bias.defined() != copies_.bordered_bias.defined()) {
      const Tensor low = x.mm(copies_.downs.t());
      return {products.forward(x, bias, {low, copies_.ups.t()}), low};
    }
    if (const Tensor both = in_ < out_ ? claim_spare_columns(input, ranks_) : Tensor(); both.defined()) {
      Tensor low = both.narrow(1, in_, ranks_);
      at::mm_out(low, x, copies_.downs.t());
      return {at::linear(both, bordered.narrow(0, 0, out_).narrow(1, 0, in_ + ranks_), bias), low};
    }
    const Tensor both = at::linear(x, bordered.narrow(1, 0, in_), copies_.bordered_bias);
    const Tensor low = both.narrow(1, out_, ranks_).variable_data();  // a change to the result is none to this
    return {both.narrow(1, 0, out_).addmm_(low, copies_.ups.t()), low};
  }

  Gradients backward(const Tensor& given, const Tensor& x, const Tensor& low, const Products* for_dx,
                     const Tensor& room) const override {
    const Tensor gradient = with_whole_rows(as_matrix(given));
    const Tensor& bordered = copies_.bordered;
    Tensor dx = room;
    Tensor low_gradient;
    if (for_dx == nullptr || !bordered.defined()) {
      low_gradient = gradient.mm(copies_.ups);
      if (for_dx != nullptr) dx = for_dx->backward(gradient, {low_gradient, copies_.downs}, room);
    } else if (const Tensor both = out_ <= 2 * in_ ? claim_spare_columns(given, ranks_) : Tensor(); both.defined()) {
      low_gradient = both.narrow(1, out_, ranks_);
      at::mm_out(low_gradient, gradient, copies_.ups);
      if (!dx.defined()) dx = gradient.new_empty({gradient.size(0), in_});
      at::mm_out(dx, both, bordered.narrow(0, 0, out_ + ranks_).narrow(1, 0, in_));
    } else {
      const Tensor wider = gradient.mm(bordered.narrow(0, 0, out_));
      low_gradient = wider.narrow(1, in_, ranks_);
      dx = wider.narrow(1, 0, in_).addmm_(low_gradient, copies_.downs);
    }
    add_gradients(gradient, with_whole_rows(as_matrix(x)), low, low_gradient);
    return {dx};
  }

 private:
  /// Adds scale * thin' x wide to `into`, which is [rank, columns] or a transposed view.
  struct Term {
    Tensor thin, wide, into;
    double scale;
  };

  void add_gradients(const Tensor& gradient, const Tensor& x, const Tensor& low, const Tensor& low_gradient) const {
    // Beyond this the kernel would read the wide matrix too often.
    constexpr int64_t highest_rank = 64;
    tiles::LoraGradients kernel{.tokens = static_cast<int>(x.size(0))};
    const auto add = [&](const Term& term) {
      const auto& [thin, wide, into, scale] = term;
      if (!tensor_cores_ || x.element_size() != 2 || thin.size(1) > highest_rank || thin.stride(0) % 2 != 0 ||
          thin.storage_offset() % 2 != 0 || !rows(wide).aligned)
        return void(into.add_(thin.t().mm(wide), scale));
      if (kernel.count == tiles::LoraGradients::most_jobs) {
        launch(kernel, x);
        kernel.count = 0;
      }
      kernel.jobs[kernel.count++] = {address(thin),
                                     address(wide),
                                     thin.stride(0),
                                     wide.stride(0),
                                     static_cast<int>(thin.size(1)),
                                     static_cast<int>(wide.size(1)),
                                     address<float>(into),
                                     into.stride(0),
                                     into.stride(1),
                                     static_cast<float>(scale)};
    };
    for (int64_t first = 0; const auto& [down, up, scale, first_row] : copies_.of) {
      const int64_t rank = down.size(0);
      const int64_t column = std::exchange(first, first + at::round_up(rank, LoraCopies::rank_step));
      if (!down.requires_grad()) continue;
      add({low_gradient.narrow(1, column, rank), x, down.grad(), 1});
      add({low.narrow(1, column, rank), gradient.narrow(1, first_row, up.size(0)), up.grad().t(), scale});
    }
    if (kernel.count > 0) launch(kernel, x);
  }

  Weight weight_;
  const LoraCopies& copies_;
  int64_t out_, in_, ranks_;
  bool tensor_cores_;
};

}  // namespace

std::shared_ptr<const Loras> copied_loras(const ops::Linear& op, const Settings& settings) {
  const auto same = [](const ops::Lora& one, const ops::Lora& other) {
    return one.down.is_same(other.down) && one.up.is_same(other.up) && one.scale == other.scale &&
           one.first_row == other.first_row;
  };
  const LoraCopies* copies = op.weight.lora_copies();
  if (copies == nullptr || !std::ranges::equal(op.loras, copies->of, same)) return nullptr;
  return std::make_shared<CopiedLoras>(op.weight, settings.tensor_cores);
}

}  // namespace fused
