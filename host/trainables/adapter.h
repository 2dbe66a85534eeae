#pragma once

#include <gesso/adapter.h>

#include "model/opened_model.h"
#include "trainables/dropout.h"

namespace gesso {

/// What all adapters in training follow, and what changes from one forward to the next.
struct AdapterControl {
  Dropout dropout;
  double strength = 1;
};

/// A plugin's adapter on a layer, under the host's strength and dropout.
class AttachedAdapter final : public Adapter {
 public:
  AttachedAdapter(std::string kind, std::unique_ptr<LayerAdapter> own, AdapterSite site, double strength = 1)
      : kind_(std::move(kind)), own_(std::move(own)), site_(std::move(site)), strength_(strength) {}

  Tensor apply(ops::Linear base) const override;
  std::optional<ops::Lora> low_rank() const override;
  TensorMap tensors() const override { return own_->tensors(); }

  /// The layer's weight is loaded. `control` must outlive the adapter, and `layer` tells it from the others.
  void start_training(const AdapterControl& control, int64_t layer);

  /// As in `adapter.name`.
  const std::string& kind() const { return kind_; }
  const LayerAdapter& own() const { return *own_; }
  std::map<std::string, TensorMap> to_kohya() const { return own_->to_kohya(site_); }
  /// For a kind whose traits promise it. It is without the strength.
  ops::Lora update() const;

 private:
  double strength() const { return control_ != nullptr ? control_->strength : strength_; }
  bool drops() const { return control_ != nullptr && control_->dropout.seeds.defined(); }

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
