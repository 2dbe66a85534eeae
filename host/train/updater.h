#pragma once

#include <gesso/optimizer.h>

#include "config/config.h"
#include "train/counters.h"

namespace gesso {

/// The rates of one update.
struct Rates {
  double denoiser = 0, text_encoders = 0;
};

/// A tensor in training.
struct Trained {
  std::string name;
  Tensor value;
  bool in_text_encoder = false;
  TensorMap state;
  Tensor average;  ///< the EMA, in fp32
};

/// Which values the model has while it is sampled, measured or exported.
enum class Weights : bool { plain, ema };

/// Turns gradients into new values: clipping, the optimizer with its state, and the moving average.
class Updater {
 public:
  Updater(const Config& config, std::vector<Trained> trained);

  TensorMap values() const;
  TensorMap gradients() const;
  /// The optimizer's, and the moving average. These are the live tensors.
  TensorMap state() const;

  Tensor gradient_norm() const;
  void drop_gradients() const;

  /// Multiplies the gradients by `factor`, applies them, and frees them.
  void step(double factor, Rates rates, Counters& counters) const;

  /// Calls `use` while the model has the weights that are meant for use, which for some optimizers are not those in
  /// training. Afterwards it has the same bits as before.
  void with_weights(Weights which, const std::function<void()>& use) const;

 private:
  Parameter parameter(const Trained& trained) const;
  /// Undefined if that is the value in training.
  Tensor for_use(const Trained& trained) const;

  const Config& config_;
  std::vector<Trained> trained_;
};

}  // namespace gesso
