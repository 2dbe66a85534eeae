#pragma once

#include <gesso/parameter_groups.h>

#include "adapters.h"

/// LoRA, and what DoRA takes from it.
namespace adapters {

class Lora : public LayerAdapter {
 public:
  explicit Lora(ops::Lora update) : update_(std::move(update)) {}

  TensorMap tensors() const override { return {{"lora_down", update_.down}, {"lora_up", update_.up}}; }
  Tensor apply(ops::Linear layer, double strength, const Dropout& dropout) const override;
  Tensor added_to(const ops::Convolution& layer, const Dropout& dropout) const override;
  std::optional<ops::Lora> low_rank() const override { return update_; }
  std::optional<RankAndScale> rank() const override { return RankAndScale{update_.down.size(0), update_.scale}; }
  std::map<std::string, TensorMap> to_kohya(const AdapterSite& site) const override;

 protected:
  const ops::Lora& update() const { return update_; }

 private:
  ops::Lora update_;
};

class LoraKind : public AdapterKind, public HasUpMatrices {
 public:
  std::string summary() const override { return "LoRA: a product of two thin matrices is added to each weight"; }
  std::vector<Option> options() const override;
  AdapterTraits traits(const Options& options) const override;
  std::unique_ptr<LayerAdapter> create(const AdapterSite& site, const Uniform& uniform,
                                       const Options& options) const override;
  std::map<std::string, std::string> suffixes() const override;
  std::unique_ptr<LayerAdapter> read(const AdapterSite& site, std::vector<StoredUpdate>& updates) const override;
  int64_t rows_in(const TensorMap& tensors) const override { return rows_of(tensors, "lora_up.weight"); }

  bool is_up_matrix(const std::string& tensor) const final { return tensor.starts_with("lora_up"); }
  double rate_ratio(const Options& options) const final { return options.get<double>("lr_ratio"); }
  const void* extension(std::string_view wanted) const final {
    return wanted == HasUpMatrices::name ? static_cast<const HasUpMatrices*>(this) : nullptr;
  }
};

inline bool has_factors(const StoredUpdate& stored) {
  return stored.tensors.contains("lora_down.weight") || stored.tensors.contains("lora_up.weight");
}

inline bool has_magnitudes(const StoredUpdate& stored) {
  return stored.tensors.contains("magnitude") || stored.tensors.contains("dora_scale");
}

ops::Lora fresh_update(const AdapterSite& site, const AdapterKind::Uniform& uniform, const Options& options);

/// For its rows alone, in the layer's order, on the CPU.
ops::Lora take_update(const AdapterSite& site, StoredUpdate& stored);
/// For the whole layer, on its device.
ops::Lora take_whole_update(const AdapterSite& site, std::vector<StoredUpdate>& updates);

TensorMap kohya_tensors(const ops::Lora& update, const AdapterSite& site, const RowSpan& rows);

/// Of the rows of `weight` + `update`, which is never formed. A row of zeros, as pruned models have, gives a tiny
/// length.
Tensor updated_row_lengths(const Tensor& weight, const ops::Lora& update);

/// A DoRA with a magnitude for each input, as OneTrainer's are by default.
std::unique_ptr<LayerAdapter> read_column_dora(const AdapterSite& site, std::vector<StoredUpdate>& updates);

}  // namespace adapters
