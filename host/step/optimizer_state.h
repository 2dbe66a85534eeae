#pragma once

#include <gesso/parameter_groups.h>

#include <list>
#include <span>

#include "config/config.h"
#include "memory/side_copy.h"
#include "parallel/sharding.h"
#include "parallel/world.h"
#include "step/counters.h"
#include "step/flat_tensors.h"
#include "step/pieces.h"
#include "util/random.h"

namespace gesso {

/// A tensor in training.
struct Trained {
  std::string name;
  Tensor value;
  Tensor leaf;  ///< what autograd gives the gradient to; for a shard, only a place to keep it
  std::optional<Rows> shard;
  size_t trainable = 0;   ///< its place in the config's list
  double rate_ratio = 1;  ///< its rate over that trainable's
  ParameterPlace place;
  bool value_on_host = false, average_on_host = false;
  TensorMap state;
  Tensor average;  ///< the EMA, in fp32

  /// With the optimizer on the host: the step's gradient there, and its norm on the device if it has one yet.
  Tensor gradient, norm;

  /// Its size, or for a shard one that is the same on all ranks.
  int64_t padded_values() const {
    return shard ? shard->most * c10::multiply_integers(value.sizes().slice(1)) : value.numel();
  }
};

/// Which values the model has while it is sampled, measured or exported.
enum class Weights : bool { plain, ema };

inline std::vector<Weights> exported_weights(const Config& config) {
  return config.train.ema_decay > 0 ? std::vector{Weights::plain, Weights::ema} : std::vector{Weights::plain};
}

/// Turns gradients into new values: their norm, the optimizer with its state, and the moving average.
class OptimizerState {
 public:
  struct Setup {
    at::Device device = at::kCPU;
    /// Gradients go to the host as they finish. They come back with their state for the step, a few at a time.
    bool on_host = false;
    /// Whether the device, which may be a trace, goes on with its work while tensors leave.
    bool copies_beside = false;
    /// Gradients keep their addresses, and are zeroed in place of being freed.
    bool fixed_gradients = false;
    /// The tensors, which are in fp32 on the device, move into one buffer. So do their gradients and averages.
    bool flat = false;
    Group shards;
    /// If set, it is told the index of each tensor whose gradient backward has finished.
    std::function<void(size_t)> arrived;
  };

  OptimizerState(const Config& config, std::vector<Trained> trained, Setup setup);
  OptimizerState(const OptimizerState&) = delete;
  OptimizerState& operator=(const OptimizerState&) = delete;

  const std::vector<Trained>& trained() const { return trained_; }
  TensorMap values() const;
  TensorMap gradients();
  /// The optimizer's, and the moving average. These are the live tensors.
  TensorMap state() const;
  /// The values and that state, with their places in the whole tensors.
  Snapshot snapshot() const;

  /// Undefined unless they are flat.
  const Tensor& flat_gradients() const { return gradients_; }
  /// On the device.
  Tensor gradient(size_t index) { return gradient_of(trained_[index]); }
  /// These take a tensor on the device, which they may keep.
  void add_gradient(size_t index, const Tensor& gradient);
  void replace_gradient(size_t index, const Tensor& gradient);

  /// Frees the gradients that have been leaving for the host. The device's later work comes after their copies.
  void await_gradients() { leaving_.clear(); }

  /// The sum of the squares of the gradients of those tensors that count.
  Tensor squared_norm(const std::function<bool(const Trained&)>& counts);
  void drop_gradients();
  /// For a trace: acts as if a micro-batch had run.
  void pretend_gradients();

  /// Multiplies the gradients by `factor`, applies them, and drops them. `rates` has one for each trainable.
  void step(double factor, const std::vector<double>& rates, Counters& counters);

  /// The same in two parts, between which the host learns whether the gradients are finite. The first changes nothing
  /// unless they are, and the second must then be left out.
  bool can_step_ahead() const { return ahead_ != nullptr; }
  void step_ahead(const StepsAhead::Clipping& clipping, const std::vector<double>& rates, Counters& counters);
  void finish_step(Counters& counters);

  /// Calls `use` while the model has the weights that are meant for use, which for some optimizers are not those in
  /// training. Afterwards it has the same bits as before.
  void with_weights(Weights which, const std::function<void()>& use) const;

 private:
  /// What goes back to the host.
  struct Results {
    Tensors homes, on_device;

    void add(const Tensor& home, const Tensor& result) {
      homes.push_back(home);
      on_device.push_back(result);
    }
  };

  void flatten();
  TensorMap initial_state(const Tensor& value, const ParameterPlace& place) const;
  void note_gradient(Trained& trained);
  void move_gradient_to_host(Trained& trained);
  Tensor gradient_of(Trained& trained);
  /// On the device, without its gradient.
  Parameter parameter(const Trained& trained) const;
  /// Calls `use` with all the tensors, or if they pass `through_host` with as many at a time as the largest has values.
  void in_turns(bool through_host, const std::function<Results(std::span<Trained>)>& use);
  Update update_of(std::span<Trained> some, const std::vector<double>& rates, Random& seeds, Counters& counters);
  void apply(const Update& update, std::span<Trained> some) const;
  void scale_and_clamp(const Update& update, double factor) const;
  Results move_averages(std::span<Trained> some, const std::vector<Parameter>& stepped, int64_t applied) const;

  const Config& config_;
  std::vector<Trained> trained_;
  Setup setup_;
  int64_t largest_ = 0;  ///< tensor's values
  std::optional<c10::Stream> stream_;
  std::list<std::pair<const Trained*, SideCopy>> leaving_;
  const ReadsPlaces* placed_ = nullptr;
  const StepsAhead* ahead_ = nullptr;
  bool uses_other_values_ = false;        ///< whether the optimizer has `averaged` ones
  Tensor values_, gradients_, averages_;  ///< the buffers, if they are flat
};

}  // namespace gesso
