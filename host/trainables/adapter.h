#pragma once

#include <gesso/adapter.h>

#include "model/opened_model.h"
#include "trainables/dropout.h"

namespace gesso {

/// What all adapters in training follow, and what changes from one forward to the next.
struct AdapterControl {
  Dropout dropout;
  double strength = 1;
  Tensor row_strengths;  ///< in its place, if it differs between the rows of a batch
};

/// A plugin's adapter on a layer, under the host's strength and dropout.
class AttachedAdapter final : public Adapter {
 public:
  AttachedAdapter(std::string kind, std::unique_ptr<LayerAdapter> own, AdapterSite site, double strength = 1)
      : kind_(std::move(kind)), own_(std::move(own)), site_(std::move(site)), strength_(strength) {}

  bool is_on() const override { return strength() != 0; }
  Tensor apply(ops::Linear base) const override;
  Tensor added_to(const ops::Convolution& base) const override;
  std::optional<ops::Lora> low_rank() const override;
  TensorMap tensors() const override { return own_->tensors(); }

  /// The layer's weight is loaded. `control` must outlive the adapter, and `layer` tells it from the others.
  void start_training(const AdapterControl& control, int64_t layer);
  /// For one that is frozen. Its strength is then that of `control`, which must outlive it.
  void follow(const AdapterControl& control) { control_ = &control; }

  /// As in `adapter.name`.
  const std::string& kind() const { return kind_; }
  const LayerAdapter& own() const { return *own_; }
  std::map<std::string, TensorMap> to_kohya() const { return own_->to_kohya(site_); }
  TensorMap to_diffusers() const { return own_->to_diffusers(site_); }
  /// For a kind whose traits promise it. It is without the strength.
  ops::Lora update() const;

 private:
  double strength() const { return control_ != nullptr ? control_->strength : strength_; }
  bool drops() const { return control_ != nullptr && control_->dropout.seeds.defined(); }
  bool differs_by_row() const { return control_ != nullptr && control_->row_strengths.defined(); }
  LayerAdapter::Dropout dropout() const;
  /// Times each row's strength.
  Tensor by_row(const Tensor& change) const;

  std::string kind_;
  std::unique_ptr<LayerAdapter> own_;
  AdapterSite site_;
  double strength_;
  const AdapterControl* control_ = nullptr;
  int64_t layer_ = 0;
};

/// Null if the layer has none.
inline AttachedAdapter* adapter_on(const LinearSite& layer) {
  return dynamic_cast<AttachedAdapter*>(layer.adapter.get());
}

/// Autograd is off meanwhile.
void for_each_adapter(const OpenedModel& opened,
                      const std::function<void(const Network&, const LinearSite&, const AttachedAdapter&)>& visit);

}  // namespace gesso
