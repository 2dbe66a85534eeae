#pragma once

#include <gesso/optimizer.h>

/// For trained tensors that are not all stepped alike. Since SDK 1.1.
namespace gesso {

/// Where a trained tensor is in the model.
struct ParameterPlace {
  /// Its network's folder, or for a new word's rows their name.
  std::string group;
  /// Whether it, or the layer that it adapts, is in a block. Embeddings and a network's first and last layers are not.
  bool in_block = true;
};

/// An optimizer's extension, whose functions the host calls in place of `initial_state`, `step` and `step_ahead`.
class GESSO_API ReadsPlaces {
 public:
  static constexpr std::string_view name = "gesso.reads-places/1";

  virtual ~ReadsPlaces() = default;

  virtual TensorMap initial_state_at(const Tensor& value, const ParameterPlace& place,
                                     const Options& options) const = 0;

  /// There is a place for each of the update's parameters.
  virtual void step_at(const Update& update, const std::vector<ParameterPlace>& places,
                       const Options& options) const = 0;
};

/// An adapter kind's extension, for LoRA+.
class GESSO_API HasUpMatrices {
 public:
  static constexpr std::string_view name = "gesso.has-up-matrices/1";

  virtual ~HasUpMatrices() = default;

  /// By its name among `LayerAdapter::tensors`.
  virtual bool is_up_matrix(const std::string& tensor) const = 0;

  /// Their learning rate over that of the adapter's other tensors.
  virtual double rate_ratio(const Options& options) const = 0;
};

}  // namespace gesso
