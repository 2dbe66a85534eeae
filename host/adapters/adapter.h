#pragma once

#include <gesso/runtime/network.h>

#include "adapters/dropout.h"
#include "config/config.h"
#include "util/random.h"

namespace gesso {

/// An adapter that the host can train and store. Its tensors are fp32.
class HostAdapter : public Adapter {
 public:
  /// As in `adapter.name`.
  virtual std::string kind() const = 0;

  /// Readies an adapter from a file for training. The layer's weight is loaded.
  virtual void start_training(const LinearSite& /*layer*/) {}

  /// `dropout` must outlive the adapter, and `layer` tells it from the others.
  virtual void use_dropout(const Dropout& /*dropout*/, int64_t /*layer*/) {}

  /// By their suffixes in kohya's files, for ComfyUI's arithmetic. The layer's weight is loaded.
  virtual TensorMap to_kohya(const LinearSite& layer) const = 0;
};

/// A linear layer, and how the original layout has it.
struct Target {
  const LinearSite& layer;
  bool halves_swapped = false;
};

/// From a file: its tensors for one layer by their suffixes, on the device.
struct AdapterTensors {
  TensorMap tensors;
  double strength = 1;
  std::string name;  ///< for messages

  Tensor take(const std::string& suffix);
  /// alpha / rank, or 1 if there is no alpha.
  double take_scale(int64_t rank);
  [[noreturn]] void does_not_fit(const LinearSite& layer) const;
};

/// As a fresh linear layer is: uniform within 1 / sqrt(columns). It is drawn on the host, so every device starts alike.
Tensor random_matrix(int64_t rows, int64_t columns, Random& random, at::Device device);

std::shared_ptr<HostAdapter> new_lora(const Target& target, const AdapterSettings& settings, Random random,
                                      at::Device device);
std::shared_ptr<HostAdapter> new_lokr(const Target& target, const AdapterSettings& settings, Random random,
                                      at::Device device);

/// A LoRA, or a DoRA if there is a dora_scale.
std::shared_ptr<HostAdapter> read_lora(const Target& target, AdapterTensors& file);
std::shared_ptr<HostAdapter> read_lokr(const Target& target, AdapterTensors& file);

/// The update of a plain LoRA, in the declared layout.
ops::Lora lora_of(const Adapter& adapter);

}  // namespace gesso
