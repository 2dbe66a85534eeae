// DoRA: a LoRA whose result's rows are then brought to lengths of their own.

#include "lora.h"

namespace adapters {
namespace {

Tensor row_lengths(const Weight& weight) { return at::linalg_vector_norm(weight.get(), 2, 1, false, at::kFloat); }

/// In training, as in PEFT, the magnitudes are divided by the lengths of the updated rows. ComfyUI divides a file's by
/// the lengths of the rows without the update, so they are converted on the way in and out.
class Dora final : public Lora {
 public:
  enum class Over : bool { plain_lengths, updated_lengths };

  /// A magnitude of NaN stands for a row that the file leaves alone.
  Dora(ops::Lora update, Tensor magnitude, Over over)
      : Lora(std::move(update)), magnitude_(std::move(magnitude)), over_(over) {}

  std::optional<ops::Lora> low_rank() const override { return std::nullopt; }

  TensorMap tensors() const override {
    TensorMap all = Lora::tensors();
    all["magnitude"] = magnitude_;
    return all;
  }

  void start_training(const AdapterSite& site) override {
    const Tensor updated = updated_lengths(site.weight);
    if (over_ == Over::plain_lengths) magnitude_ = magnitude_ * (updated / plain_lengths(site.weight));
    magnitude_ = at::where(rows_left_alone(), updated, magnitude_);
    over_ = Over::updated_lengths;
    training_ = true;
  }

  Tensor apply(ops::Linear layer, double strength, const Dropout& dropout) const override {
    const Weight bias = std::exchange(layer.bias, {});
    Tensor factor =
        magnitude_ / (over_ == Over::plain_lengths ? plain_lengths(layer.weight) : updated_lengths(layer.weight));
    if (!training_) factor = factor.masked_fill(rows_left_alone(), 1);
    Tensor y = Lora::apply(layer, 1, dropout);
    y = y + y * (factor - 1).to(y.scalar_type());  // bf16 would round a factor near 1 to 1
    if (strength != 1) y = at::lerp(ops::run(layer), y, strength);
    return bias ? y + bias.get() : y;
  }

  std::map<std::string, TensorMap> to_kohya(const AdapterSite& site) const override {
    auto all = Lora::to_kohya(site);
    all[""]["dora_scale"] = site.as_stored(
        site.rows.reordered(magnitude_ * plain_lengths(site.weight) / updated_lengths(site.weight)).unsqueeze(1));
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
  bool training_ = false;
};

class DoraKind final : public LoraKind {
 public:
  std::string summary() const override { return "DoRA: a LoRA, with a trained length for each row of the result"; }

  AdapterTraits traits(const Options& /*options*/) const override {
    return {.has_rank = true,
            .takes_dropout = true,
            .metadata = {{"ss_network_module", "lycoris.kohya"},
                         {"ss_network_args", R"({"algo": "lora", "dora_wd": "True"})"}}};
  }

  std::unique_ptr<LayerAdapter> create(const AdapterSite& site, const Uniform& uniform,
                                       const Options& options) const override {
    return std::make_unique<Dora>(fresh_update(site, uniform, options), row_lengths(site.weight),
                                  Dora::Over::plain_lengths);
  }

  std::map<std::string, std::string> suffixes() const override {
    auto all = LoraKind::suffixes();
    all.insert({{"dora_scale", "dora_scale"}, {"magnitude", "magnitude"}});
    for (const char* ending : {"", ".weight", ".default", ".default.weight"})
      all[concat("lora_magnitude_vector", ending)] = "magnitude";
    return all;
  }

  std::unique_ptr<LayerAdapter> read(const AdapterSite& site, std::vector<StoredUpdate>& updates) const override {
    const TensorMap& first = updates[0].tensors;
    if (!has_factors(updates[0]) || !has_magnitudes(updates[0])) return nullptr;
    if (first.contains("dora_scale") && first.at("dora_scale").sizes() == at::IntArrayRef{1, site.in})
      return read_column_dora(site, updates);
    const bool as_peft = first.contains("magnitude");
    const ops::Lora update = take_whole_update(site, updates);
    const Tensor magnitude = at::full({site.out}, NAN);
    for (StoredUpdate& part : updates) {
      const Tensor own = part.take(as_peft ? "magnitude" : "dora_scale");
      if (!own.defined() || own.numel() != part.rows.count) part.does_not_fit(site);
      magnitude.narrow(0, part.rows.first, part.rows.count).copy_(part.rows.reordered(own.flatten()));
    }
    return std::make_unique<Dora>(update, magnitude.to(site.device),
                                  as_peft ? Dora::Over::updated_lengths : Dora::Over::plain_lengths);
  }
};

}  // namespace

// |W + sBA|^2 = |W|^2 + 2s B.(WA') + s^2 B.(BAA'), by rows.
Tensor updated_row_lengths(const Tensor& weight, const ops::Lora& update) {
  const at::NoGradGuard no_grad;
  const Tensor up = update.up * update.scale;
  const Tensor& down = update.down;
  const Tensor cross = at::linear(weight, down.to(weight.scalar_type())).to(at::kFloat);
  const Tensor plain = at::linalg_vector_norm(weight, 2, 1, false, at::kFloat);
  return (plain.square() + (up * (2 * cross + up.mm(down.mm(down.t())))).sum(1)).clamp_min(1e-24).sqrt();
}

std::unique_ptr<AdapterKind> dora() { return std::make_unique<DoraKind>(); }

}  // namespace adapters
