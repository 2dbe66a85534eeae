#pragma once

#include <gesso/component.h>
#include <gesso/tensor.h>

#include <cmath>
#include <functional>

namespace gesso {

/// What the host must know to plan for an optimizer.
struct OptimizerTraits {
  double default_rate = 1e-4;
  double lowest_rate = 0, highest_rate = 1;  ///< a rate outside these gets a warning
  /// Whether it reads the schedule's rate. One that sets its own is refused beside `optimizer.lr`.
  bool follows_rate = true;
  /// Whether no parameter's step depends on another's, so that the host may step a few of them at a time.
  bool steps_separately = true;
  /// Whether it is right on a run of a parameter's rows, if need be through `Update::sum_over_ranks`.
  bool takes_shards = false;
  /// Whether it takes bf16 parameters, computing in fp32 and rounding once, without bias.
  bool takes_bf16 = false;
};

/// One trained tensor in a step. All its tensors are contiguous, and on one device. They are the host's, and may be
/// elsewhere at the next step, so keep none.
struct Parameter {
  Tensor value, gradient;  ///< of one type; the optimizer may overwrite the gradient
  TensorMap state;
  double rate = 0;
  /// A seed for rounding at random: a function of the run's seed, the step and the parameter.
  uint64_t seed = 0;
  /// A shard is `value.size(0)` of the parameter's `rows`, from `first_row`. It may have none. Its first element's
  /// index in the whole is a multiple of `shard_alignment`.
  int64_t rows = 0, first_row = 0;
  bool is_shard = false;
};

inline constexpr int64_t shard_alignment = 256;

/// One step, or a part of it if the optimizer `steps_separately`.
struct Update {
  std::vector<Parameter> parameters;
  int64_t number = 1;  ///< how many steps have been applied, with this one
  /// The optimizer's own numbers, which are empty at first. The host saves them with each checkpoint.
  std::map<std::string, double>& numbers;
  /// Replaces a tensor that was computed from shards by its sum over all shards. All ranks must call it alike.
  std::function<void(const Tensor&)> sum_over_ranks;
};

/// An optimizer holds nothing. The host owns its state, and may save it, move it and shard it between steps.
/// Autograd is off in every call.
class GESSO_API Optimizer : public Component {
 public:
  virtual OptimizerTraits traits(const Options& options) const = 0;

  /// A parameter's state before its first step, on its device. The planner passes meta tensors to learn its size.
  /// For shards, each tensor must be either the same on all ranks, or a run of the whole state's first axis.
  virtual TensorMap initial_state(const Tensor& value, const Options& options) const = 0;

  /// Changes the values and their state in place.
  virtual void step(const Update& update, const Options& options) const = 0;

  /// For an optimizer that trains at one point and is meant to be used at another: that other value, from a
  /// parameter without a gradient. Otherwise undefined, for every parameter.
  virtual Tensor averaged(const Parameter& /*parameter*/, const Options& /*options*/) const { return {}; }
};

/// An optimizer's extension, with which the host queues the step before it has seen the loss or the gradients' norm.
/// Since SDK 1.1.
class GESSO_API StepsAhead {
 public:
  static constexpr std::string_view name = "gesso.steps-ahead/1";

  /// Each gradient counts as multiplied by `factor`. If their norm then exceeds `most_norm`, it also counts as
  /// multiplied by most_norm / (norm + 1e-6). Last, each element counts as clamped to ±most_value.
  struct Clipping {
    /// Two fp32 numbers on the device: the loss, and the sum of the squares of all gradients as they are. Unless both
    /// are finite, no tensor and no number may change.
    Tensor totals;
    double factor = 1, most_norm = INFINITY, most_value = INFINITY;
  };

  virtual ~StepsAhead() = default;

  /// As `Optimizer::step`. It may wait for the device once, when it has queued all its work.
  virtual void step_ahead(const Update& update, const Clipping& clipping, const Options& options) const = 0;
};

/// An optimizer's extension, with which the host moves many tensors' EMAs in one call. Since SDK 1.1.
class GESSO_API MovesAverages {
 public:
  static constexpr std::string_view name = "gesso.moves-averages/1";

  virtual ~MovesAverages() = default;

  /// Moves each fp32 average that `share` of the way to its parameter's `averaged` value, or else to its own.
  virtual void move_averages(const std::vector<Parameter>& parameters, const Tensors& averages, double share,
                             const Options& options) const = 0;
};

}  // namespace gesso
