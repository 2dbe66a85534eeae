// LoRA, and DoRA, which is a LoRA whose result's rows are then brought to lengths of their own.

#include "adapters/adapter.h"
#include "model/layouts.h"

namespace gesso {
namespace {

Tensor row_lengths(const Weight& weight) { return at::linalg_vector_norm(weight.get(), 2, 1, false, at::kFloat); }

class Lora : public HostAdapter {
 public:
  Lora(ops::Lora update, bool halves_swapped) : update_(std::move(update)), halves_swapped_(halves_swapped) {}

  std::string kind() const override { return "lora"; }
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

  TensorMap to_kohya(const LinearSite& /*layer*/) const override {
    return {{"lora_down.weight", update_.down},
            {"lora_up.weight", in_original_order(update_.up)},
            {"alpha", at::scalar_tensor(update_.scale * static_cast<double>(update_.down.size(0)))}};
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
  Dora(const Lora& lora, Tensor magnitude_in_file, double strength)
      : Lora(lora), magnitude_(std::move(magnitude_in_file)), strength_(strength) {}

  std::string kind() const override { return "dora"; }
  std::optional<ops::Lora> low_rank() const override { return std::nullopt; }

  TensorMap tensors() const override {
    TensorMap all = Lora::tensors();
    all["magnitude"] = magnitude_;
    return all;
  }

  void start_training(const LinearSite& layer) override {
    magnitude_ = magnitude_ * (updated_lengths(layer.weight) / plain_lengths(layer.weight));
    training_ = true;
  }

  Tensor apply(ops::Linear base) const override {
    const Weight bias = std::exchange(base.bias, {});
    const Tensor factor = magnitude_ / (training_ ? updated_lengths(base.weight) : plain_lengths(base.weight));
    Tensor y = Lora::apply(base);
    y = y + y * (factor - 1).to(y.scalar_type());  // bf16 would round a factor near 1 to 1
    if (strength_ != 1) y = at::lerp(ops::run(base), y, strength_);
    return bias ? y + bias.get() : y;
  }

  TensorMap to_kohya(const LinearSite& layer) const override {
    TensorMap all = Lora::to_kohya(layer);
    all["dora_scale"] =
        in_original_order(magnitude_ * plain_lengths(layer.weight) / updated_lengths(layer.weight)).unsqueeze(1);
    return all;
  }

 private:
  /// A row of zeros, which merged and pruned models have, must not give NaN.
  static constexpr double shortest = 1e-12;

  static Tensor plain_lengths(const Weight& weight) { return row_lengths(weight).clamp_min(shortest); }

  /// |W + sBA|^2 = |W|^2 + 2s B.(WA') + s^2 B.(BAA'), by rows, which never forms a matrix of W's size.
  Tensor updated_lengths(const Weight& weight) const {
    const at::NoGradGuard no_grad;
    const Tensor up = update().up * update().scale;
    const Tensor& down = update().down;
    const Tensor cross = at::linear(weight.get(), down.to(weight.type())).to(at::kFloat);
    return (row_lengths(weight).square() + (up * (2 * cross + up.mm(down.mm(down.t())))).sum(1))
        .clamp_min(shortest * shortest)
        .sqrt();
  }

  Tensor magnitude_;
  double strength_;
  bool training_ = false;
};

}  // namespace

std::shared_ptr<HostAdapter> new_lora(const Target& target, const AdapterSettings& settings, Random random,
                                      at::Device device) {
  const Lora lora({.down = random_matrix(settings.rank, target.layer.in, random, device),
                   .up = at::zeros({target.layer.out, settings.rank}, at::device(device)),
                   .scale = settings.alpha / static_cast<double>(settings.rank)},
                  target.halves_swapped);
  if (settings.name == "dora") return std::make_shared<Dora>(lora, row_lengths(target.layer.weight), 1);
  return std::make_shared<Lora>(lora);
}

std::shared_ptr<HostAdapter> read_lora(const Target& target, AdapterTensors& file) {
  const LinearSite& layer = target.layer;
  const auto declared_order = [&](const Tensor& rows) { return target.halves_swapped ? swap_halves(rows) : rows; };
  const Tensor down = file.take("lora_down.weight");
  const Tensor up = file.take("lora_up.weight");
  const Tensor magnitude = file.take("dora_scale");
  if (!up.defined() || down.dim() != 2 || down.size(1) != layer.in ||
      up.sizes() != at::IntArrayRef{layer.out, down.size(0)})
    file.does_not_fit(layer);
  if (magnitude.defined() && (magnitude.numel() != layer.out || magnitude.size(0) != layer.out)) {
    fail(file.name, " is a DoRA along the input axis, which Gesso does not read. Use one along the output axis.");
  }
  const double scale = file.take_scale(down.size(0)) * (magnitude.defined() ? 1 : file.strength);
  const Lora lora({.down = down, .up = declared_order(up), .scale = scale}, target.halves_swapped);
  if (magnitude.defined()) return std::make_shared<Dora>(lora, declared_order(magnitude.flatten()), file.strength);
  return std::make_shared<Lora>(lora);
}

ops::Lora lora_of(const Adapter& adapter) { return dynamic_cast<const Lora&>(adapter).update(); }

}  // namespace gesso
