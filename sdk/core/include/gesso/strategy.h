#pragma once

#include <gesso/component.h>
#include <gesso/kernel.h>

#include <filesystem>
#include <vector>

namespace gesso {

/// What a strategy is asked to work on. The device may be one that this machine lacks, when a plan is made for another.
struct Platform {
  at::Device device = at::kCPU;
  at::ScalarType type = at::kFloat;
  int capability = 0;                  ///< of a GPU that is present, such as 89; otherwise 0
  std::string description;             ///< the device's model and the libraries' versions
  std::filesystem::path cache_folder;  ///< where it may keep files between runs
};

/// What a strategy needs, and so what it cannot be combined with.
struct StrategyTraits {
  /// Why it cannot run on this platform with these options, naming them. Empty if it can.
  std::string obstacle;
  /// Whether weights and gradients must stay where they are, which rules out block swap, offloading and sharding.
  /// The host then counts a micro-batch's activations twice, for a pool of the strategy's own, but see `has_one_pool`.
  bool fixes_addresses = false;
  /// Whether frozen convolution weights should be stored with their channels last.
  bool channels_last = false;
  /// The value of `memory.quantize` that it needs, or empty.
  std::string frozen_format;
};

/// A strategy whose `extension` of this name is not null runs every micro-batch in its own pool, which then counts
/// once. The host may replace its runner, to have that memory for samples. Since SDK 1.1.
inline constexpr std::string_view has_one_pool = "gesso.one-pool/1";

/// Runs whole micro-batches. The host owns it, and destroys it before the weights.
class GESSO_API PassRunner : public Extensible {
 public:
  /// Forward and backward. It adds inputs.at("factor") times the gradients to those so far, and returns the loss.
  using Pass = std::function<Tensor(const TensorMap& inputs)>;

  /// `frequent` holds for at most 16 sets of shapes in a run.
  virtual Tensor run(const Pass& pass, const TensorMap& inputs, bool frequent) = 0;
};

/// A compile strategy: faster versions of ops, and perhaps of whole micro-batches.
class GESSO_API Strategy : public Component {
 public:
  /// `compile.name = "auto"` takes the highest that suits the plan. Plain ATen is 0.
  virtual int priority() const = 0;

  virtual StrategyTraits traits(const Platform& /*platform*/, const Options& /*options*/) const { return {}; }

  /// The best first, where an op has several. The planner runs them on meta tensors too, where they must allocate as
  /// they would on the device and compute nothing.
  virtual std::vector<Kernel> kernels(const Platform& platform, const Options& options) const = 0;

  /// Null leaves the micro-batches to the host.
  virtual std::unique_ptr<PassRunner> pass_runner(const Platform& /*platform*/, const Options& /*options*/) const {
    return nullptr;
  }
};

}  // namespace gesso
