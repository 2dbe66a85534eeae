// DoRA along the input axis: the columns of the updated matrix are brought to lengths of their own.

#include "lora.h"

namespace adapters {
namespace {

struct Term {
  ops::Lora update;  ///< on `rows` alone
  Tensor magnitude;
  RowSpan rows;
};

/// Each part of a fused matrix scales the input in its own way, so each takes a product of its own.
class ColumnDora final : public LayerAdapter {
 public:
  explicit ColumnDora(std::vector<Term> terms) : terms_(std::move(terms)) {}

  std::optional<RankAndScale> rank() const override {
    return RankAndScale{terms_[0].update.down.size(0), terms_[0].update.scale};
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

  Tensor apply(ops::Linear layer, double strength, const Dropout& /*dropout*/) const override {
    const Weight bias = std::exchange(layer.bias, {});
    const int64_t out = layer.weight.shape()[0];
    const bool replaces_all =
        strength == 1 && std::transform_reduce(terms_.begin(), terms_.end(), out, std::plus(),
                                               [](const Term& term) { return -term.rows.count; }) == 0;
    const Tensor plain = replaces_all ? Tensor() : ops::run(layer);
    Tensors pieces;
    int64_t row = 0;
    for (const Term& term : terms_) {
      if (term.rows.first > row) pieces.push_back(plain.slice(-1, row, term.rows.first));
      row = term.rows.first + term.rows.count;
      const Tensor y = result_of(term, layer);
      pieces.push_back(strength == 1 ? y : at::lerp(plain.slice(-1, term.rows.first, row), y, strength));
    }
    if (row < out) pieces.push_back(plain.slice(-1, row));
    const Tensor y = at::cat(pieces, -1);
    return bias ? y + bias.get() : y;
  }

  std::map<std::string, TensorMap> to_kohya(const AdapterSite& site) const override {
    std::map<std::string, TensorMap> all;
    for (const auto& [update, magnitude, rows] : terms_) {
      all[rows.part] = kohya_tensors(update, site, rows);
      all[rows.part]["dora_scale"] = site.as_stored(magnitude.unsqueeze(0));
    }
    return all;
  }

 private:
  static Tensor result_of(const Term& term, ops::Linear layer) {
    const auto& [update, magnitude, rows] = term;
    const Tensor lengths = updated_row_lengths(layer.weight.get().narrow(0, rows.first, rows.count).t(),
                                               {.down = update.up.t(), .up = update.down.t(), .scale = update.scale});
    const at::ScalarType type = layer.x.scalar_type();
    layer.x = (layer.x * (magnitude / lengths)).to(type);
    const Tensor change = at::linear(at::linear(layer.x, update.down.to(type)), update.up.to(type));
    return ops::run(layer).narrow(-1, rows.first, rows.count).add(change, update.scale);
  }

  std::vector<Term> terms_;
};

}  // namespace

std::unique_ptr<LayerAdapter> read_column_dora(const AdapterSite& site, std::vector<StoredUpdate>& updates) {
  std::vector<Term> terms;
  for (StoredUpdate& file : updates) {
    const ops::Lora update = take_update(site, file);
    const Tensor magnitude = file.take("dora_scale");
    if (!magnitude.defined() || magnitude.sizes() != at::IntArrayRef{1, site.in}) file.does_not_fit(site);
    terms.push_back(
        {.update = {.down = update.down.to(site.device), .up = update.up.to(site.device), .scale = update.scale},
         .magnitude = magnitude.flatten().clone().to(site.device),
         .rows = file.rows});
  }
  return std::make_unique<ColumnDora>(std::move(terms));
}

}  // namespace adapters
