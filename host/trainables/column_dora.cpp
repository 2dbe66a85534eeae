// DoRA along the input axis: the columns of the updated matrix are brought to lengths of their own.

#include "trainables/adapter.h"

namespace gesso {
namespace {

struct Term {
  ops::Lora update;  ///< on `rows` alone
  Tensor magnitude;
  RowSpan rows;
};

/// Each part of a fused matrix scales the input in its own way, so each takes a product of its own.
class ColumnDora final : public HostAdapter {
 public:
  ColumnDora(std::vector<Term> terms, double strength) : terms_(std::move(terms)), strength_(strength) {}

  std::string kind() const override { return "dora"; }
  std::optional<RankAndAlpha> rank() const override {
    return RankAndAlpha::from_scale(terms_[0].update.down.size(0), terms_[0].update.scale);
  }

  TensorMap tensors() const override {
    TensorMap all;
    for (const auto& [update, magnitude, rows] : terms_) {
      all[concat("lora_down.", rows.first)] = update.down;
      all[concat("lora_up.", rows.first)] = update.up;
      all[concat("magnitude.", rows.first)] = magnitude;
    }
    return all;
  }

  Tensor apply(ops::Linear base) const override {
    const Weight bias = std::exchange(base.bias, {});
    const int64_t out = base.weight.shape()[0];
    const bool replaces_all =
        strength_ == 1 && std::transform_reduce(terms_.begin(), terms_.end(), out, std::plus(),
                                                [](const Term& term) { return -term.rows.count; }) == 0;
    const Tensor plain = replaces_all ? Tensor() : ops::run(base);
    Tensors pieces;
    int64_t row = 0;
    for (const Term& term : terms_) {
      if (term.rows.first > row) pieces.push_back(plain.slice(-1, row, term.rows.first));
      row = term.rows.first + term.rows.count;
      const Tensor y = result_of(term, base);
      pieces.push_back(strength_ == 1 ? y : at::lerp(plain.slice(-1, term.rows.first, row), y, strength_));
    }
    if (row < out) pieces.push_back(plain.slice(-1, row));
    const Tensor y = at::cat(pieces, -1);
    return bias ? y + bias.get() : y;
  }

  KohyaTensors to_kohya(const LinearSite& /*layer*/) const override {
    KohyaTensors all;
    for (const auto& [update, magnitude, rows] : terms_) {
      all[rows.part] = {{"lora_down.weight", update.down},
                        {"lora_up.weight", rows.reordered(update.up)},
                        {"alpha", at::scalar_tensor(update.scale * static_cast<double>(update.down.size(0)))},
                        {"dora_scale", magnitude.unsqueeze(0)}};
    }
    return all;
  }

 private:
  static Tensor result_of(const Term& term, ops::Linear base) {
    const auto& [update, magnitude, rows] = term;
    const Tensor lengths = updated_row_lengths(base.weight.get().narrow(0, rows.first, rows.count).t(),
                                               {.down = update.up.t(), .up = update.down.t(), .scale = update.scale});
    const at::ScalarType type = base.x.scalar_type();
    base.x = (base.x * (magnitude / lengths)).to(type);
    const Tensor change = at::linear(at::linear(base.x, update.down.to(type)), update.up.to(type));
    return ops::run(base).narrow(-1, rows.first, rows.count).add(change, update.scale);
  }

  std::vector<Term> terms_;
  double strength_;
};

}  // namespace

std::shared_ptr<HostAdapter> read_column_dora(const LinearSite& layer, FileUpdates updates, at::Device device) {
  std::vector<Term> terms;
  for (AdapterTensors& file : updates) {
    const ops::Lora update = file.take_lora(layer);
    const Tensor magnitude = file.take("dora_scale");
    if (!magnitude.defined() || magnitude.sizes() != at::IntArrayRef{1, layer.in}) file.does_not_fit(layer);
    terms.push_back({.update = {.down = update.down.to(device), .up = update.up.to(device), .scale = update.scale},
                     .magnitude = magnitude.flatten().clone().to(device),
                     .rows = file.rows});
  }
  return std::make_shared<ColumnDora>(std::move(terms), updates[0].strength);
}

}  // namespace gesso
