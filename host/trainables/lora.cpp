// LoRA, and DoRA, which is a LoRA whose result's rows are then brought to lengths of their own.

#include "model/layouts.h"
#include "trainables/adapter.h"

namespace gesso {
namespace {

Tensor row_lengths(const Weight& weight) { return at::linalg_vector_norm(weight.get(), 2, 1, false, at::kFloat); }

class Lora : public HostAdapter {
 public:
  Lora(ops::Lora update, bool halves_swapped) : update_(std::move(update)), halves_swapped_(halves_swapped) {}

  std::string kind() const override { return "lora"; }
  std::optional<RankAndAlpha> rank() const override {
    return RankAndAlpha::from_scale(update_.down.size(0), update_.scale);
  }
  const ops::Lora& update() const { return update_; }
  TensorMap tensors() const override { return {{"lora_down", update_.down}, {"lora_up", update_.up}}; }

  std::optional<ops::Lora> low_rank() const override { return drops() ? std::nullopt : std::optional(update_); }

  void use_dropout(const Dropout& dropout, int64_t layer) override {
    dropout_ = &dropout;
    layer_ = layer;
  }

  Tensor apply(ops::Linear base) const override {
    if (drops()) {
      const Tensor low = (*dropout_)(at::linear(base.x, update_.down.to(base.x.scalar_type())), layer_);
      return ops::run(base).add(at::linear(low, update_.up.to(low.scalar_type())), update_.scale);
    }
    base.loras = {update_};
    return ops::run(base);
  }

  KohyaTensors to_kohya(const LinearSite& /*layer*/) const override {
    const TensorMap whole{{"lora_down.weight", update_.down},
                          {"lora_up.weight", in_original_order(update_.up)},
                          {"alpha", at::scalar_tensor(update_.scale * static_cast<double>(update_.down.size(0)))}};
    return {{"", whole}};
  }

 protected:
  Tensor in_original_order(const Tensor& rows) const { return halves_swapped_ ? swap_halves(rows) : rows; }

 private:
  bool drops() const { return dropout_ != nullptr && dropout_->seeds.defined(); }

  ops::Lora update_;
  bool halves_swapped_;
  const Dropout* dropout_ = nullptr;
  int64_t layer_ = 0;
};

/// In training, as in PEFT, the magnitudes are divided by the lengths of the updated rows. ComfyUI divides a file's by
/// the lengths of the rows without the update, so they are converted on the way in and out.
class Dora final : public Lora {
 public:
  enum class Over : bool { plain_lengths, updated_lengths };

  /// A magnitude of NaN stands for a row that the file leaves alone.
  Dora(const Lora& lora, Tensor magnitude, Over over, double strength)
      : Lora(lora), magnitude_(std::move(magnitude)), over_(over), strength_(strength) {}

  std::string kind() const override { return "dora"; }
  std::optional<ops::Lora> low_rank() const override { return std::nullopt; }

  TensorMap tensors() const override {
    TensorMap all = Lora::tensors();
    all["magnitude"] = magnitude_;
    return all;
  }

  void start_training(const LinearSite& layer) override {
    const Tensor updated = updated_lengths(layer.weight);
    if (over_ == Over::plain_lengths) magnitude_ = magnitude_ * (updated / plain_lengths(layer.weight));
    magnitude_ = at::where(rows_left_alone(), updated, magnitude_);
    over_ = Over::updated_lengths;
    training_ = true;
  }

  Tensor apply(ops::Linear base) const override {
    const Weight bias = std::exchange(base.bias, {});
    Tensor factor =
        magnitude_ / (over_ == Over::plain_lengths ? plain_lengths(base.weight) : updated_lengths(base.weight));
    if (!training_) factor = factor.masked_fill(rows_left_alone(), 1);
    Tensor y = Lora::apply(base);
    y = y + y * (factor - 1).to(y.scalar_type());  // bf16 would round a factor near 1 to 1
    if (strength_ != 1) y = at::lerp(ops::run(base), y, strength_);
    return bias ? y + bias.get() : y;
  }

  KohyaTensors to_kohya(const LinearSite& layer) const override {
    KohyaTensors all = Lora::to_kohya(layer);
    all[""]["dora_scale"] =
        in_original_order(magnitude_ * plain_lengths(layer.weight) / updated_lengths(layer.weight)).unsqueeze(1);
    return all;
  }

 private:
  /// A row of zeros, which merged and pruned models have, must not give NaN.
  static constexpr double shortest = 1e-12;

  static Tensor plain_lengths(const Weight& weight) { return row_lengths(weight).clamp_min(shortest); }

  /// A trace has no isnan.
  Tensor rows_left_alone() const { return magnitude_.ne(magnitude_); }

  Tensor updated_lengths(const Weight& weight) const { return updated_row_lengths(weight.get(), update()); }

  Tensor magnitude_;
  Over over_;
  double strength_;
  bool training_ = false;
};

/// The updates of a fused matrix's parts, as one pair. Parts with different down matrices add up their ranks.
ops::Lora joined(const LinearSite& layer, FileUpdates updates) {
  Tensors downs;
  Tensors ups;
  for (AdapterTensors& update : updates) {
    const ops::Lora part = update.take_lora(layer);
    const RowSpan& rows = update.rows;
    const Tensor up =
        at::constant_pad_nd(part.up * part.scale, {0, 0, rows.first, layer.out - rows.first - rows.count});
    if (!downs.empty() && downs.back().equal(part.down)) {
      ups.back() += up;
    } else {
      downs.push_back(part.down);
      ups.push_back(up);
    }
  }
  return {.down = at::cat(downs), .up = at::cat(ups, 1), .scale = 1};
}

}  // namespace

std::shared_ptr<HostAdapter> new_lora(const Target& target, const AdapterSettings& settings, Random random,
                                      at::Device device) {
  const Lora lora({.down = random_matrix(settings.rank, target.layer.in, random, device),
                   .up = at::zeros({target.layer.out, settings.rank}, at::device(device)),
                   .scale = settings.alpha / static_cast<double>(settings.rank)},
                  target.halves_swapped);
  if (settings.name == "dora")
    return std::make_shared<Dora>(lora, row_lengths(target.layer.weight), Dora::Over::plain_lengths, 1);
  return std::make_shared<Lora>(lora);
}

std::shared_ptr<HostAdapter> read_lora(const Target& target, FileUpdates updates, bool keeps_alpha, at::Device device) {
  const LinearSite& layer = target.layer;
  ops::Lora update = keeps_alpha ? updates[0].take_lora(layer) : joined(layer, updates);
  update.down = update.down.to(device);
  update.up = update.up.to(device);
  const bool as_peft = updates[0].tensors.contains("magnitude");
  if (!as_peft && !updates[0].tensors.contains("dora_scale")) {
    update.scale *= updates[0].strength;
    return std::make_shared<Lora>(update, target.halves_swapped);
  }
  const Tensor magnitude = at::full({layer.out}, NAN);
  for (AdapterTensors& part : updates) {
    const Tensor own = part.take(as_peft ? "magnitude" : "dora_scale");
    if (!own.defined() || own.numel() != part.rows.count) part.does_not_fit(layer);
    magnitude.narrow(0, part.rows.first, part.rows.count).copy_(part.rows.reordered(own.flatten()));
  }
  return std::make_shared<Dora>(Lora(update, target.halves_swapped), magnitude.to(device),
                                as_peft ? Dora::Over::updated_lengths : Dora::Over::plain_lengths, updates[0].strength);
}

ops::Lora lora_of(const Adapter& adapter) { return dynamic_cast<const Lora&>(adapter).update(); }

}  // namespace gesso
