// Each LoRA's product is accumulated into the base product, both ways, so no tensor of the output's size is made twice.
// They share one product with the input, whose columns are their low-rank images.

#include "linear.h"

namespace fused {

using namespace gesso;

namespace {

class SeparateLoras final : public Loras {
 public:
  explicit SeparateLoras(std::vector<ops::Lora> loras) : loras_(std::move(loras)) {}

  Tensors forward(const Tensor& input, const Tensor& bias, const Products& products) const override {
    const Tensor x = as_matrix(input);
    const Tensor y = products.forward(x, bias, {});
    const Tensor low = loras_.empty() ? Tensor() : at::linear(x, downs(x.scalar_type()));
    each([&](const ops::Lora& lora, int64_t column) {
      own_rows(y, lora).addmm_(own_rank(low, lora, column), lora.up.to(x.scalar_type()).t(), 1, lora.scale);
    });
    return {y, low};
  }

  Gradients backward(const Tensor& given, const Tensor& x, const Tensor& low, const Products* for_dx,
                     const Tensor& room) const override {
    const Tensor gradient = as_matrix(given);
    const auto type = gradient.scalar_type();
    if (loras_.empty()) return {for_dx != nullptr ? for_dx->backward(gradient, {}, room) : Tensor()};

    const Tensor low_gradient = at::empty_like(low);
    each([&](const ops::Lora& lora, int64_t column) {
      own_rank(low_gradient, lora, column).addmm_(own_rows(gradient, lora), lora.up.to(type), 0, lora.scale);
    });
    Gradients result{for_dx != nullptr ? for_dx->backward(gradient, {}, room).addmm_(low_gradient, downs(type))
                                       : Tensor()};
    const Tensor of_downs = low_gradient.t().mm(as_matrix(x));
    each([&](const ops::Lora& lora, int64_t column) {
      result.of_loras.push_back(of_downs.narrow(0, column, lora.down.size(0)));
      result.of_loras.push_back(low.new_empty(lora.up.sizes())
                                    .addmm_(own_rows(gradient, lora).t(), own_rank(low, lora, column), 0, lora.scale));
    });
    return result;
  }

 private:
  static Tensor own_rows(const Tensor& y, const ops::Lora& lora) {
    return y.narrow(1, lora.first_row, lora.up.size(0));
  }
  static Tensor own_rank(const Tensor& low, const ops::Lora& lora, int64_t column) {
    return low.narrow(1, column, lora.down.size(0));
  }

  Tensor downs(at::ScalarType type) const {
    Tensors all;
    for (const ops::Lora& lora : loras_) all.push_back(lora.down);
    return (all.size() == 1 ? all[0] : at::cat(all)).to(type);
  }

  /// Calls `visit` with each LoRA, and the start of its low-rank columns.
  void each(const std::function<void(const ops::Lora&, int64_t)>& visit) const {
    for (int64_t column = 0; const ops::Lora& lora : loras_)
      visit(lora, std::exchange(column, column + lora.down.size(0)));
  }

  std::vector<ops::Lora> loras_;
};

}  // namespace

std::shared_ptr<const Loras> separate_loras(const ops::Linear& op) { return std::make_shared<SeparateLoras>(op.loras); }

}  // namespace fused
