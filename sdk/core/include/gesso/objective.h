#pragma once

#include <gesso/model.h>

/// Objectives: what is minimised. Since SDK 1.1.
namespace gesso {

/// What the host must know to plan for an objective.
struct ObjectiveTraits {
  /// The most calls of `evaluate` in one `loss`. FSDP gathers the model so many times more.
  int64_t evaluations = 0;
  /// Whether it evaluates at a strength other than 1, which needs a model whose own weights are frozen.
  bool needs_base = false;
  /// Whether each image comes with a less liked one, from `data.rejected`.
  bool takes_pairs = false;
  /// More prompts, by names of its own. Nothing stands for what the model's CFG steers away from by default.
  std::map<std::string, std::optional<std::string>> prompts;
  /// What it passes to `report`. Their means over a step join metrics.jsonl.
  std::vector<std::string> metrics;
};

/// One micro-batch of B images, and the model in training. It is valid during `Objective::loss`.
class GESSO_API ObjectivePass {
 public:
  virtual ~ObjectivePass() = default;

  /// In fp32 on the device: "latents" and "noise", [B, channels, height, width]; "mask", [B, 1, height, width], the
  /// weight that the user gives to each place; each number that `draw` gave, as [B, 1, 1, 1]; and for pairs "rejected",
  /// the other latents.
  virtual const TensorMap& batch() const = 0;

  /// Of the images' captions. A text encoder that is being trained has not run yet, and has only its ids in there.
  virtual const Conditioning& conditioning() const = 0;

  /// The same with one of the traits' prompts for every caption. Those of all the prompts have the same shapes.
  virtual Conditioning conditioning_with(const std::string& prompt) const = 0;

  /// The denoiser, without gradients and without dropout. `strength` scales the adapters, so 0 gives the base model.
  /// `time` has one value for each row of `noisy`.
  virtual Tensor evaluate(const Tensor& noisy, const Tensor& time, const Conditioning& conditioning,
                          double strength) = 0;

  /// The denoiser, with gradients. Call it once, and after any `evaluate`, since checkpointed blocks run again in
  /// backward. Its rows are one or more whole copies of the batch. `strengths` scales the adapters in each copy; empty
  /// is 1 for all.
  virtual Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& conditioning,
                         const std::vector<double>& strengths) = 0;
  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& conditioning) {
    return predict(noisy, time, conditioning, {});
  }

  /// One value for each image.
  virtual void report(const std::string& metric, const Tensor& values) = 0;
};

/// For rows that are several copies of a batch.
inline Conditioning joined(const std::vector<Conditioning>& copies) {
  Conditioning all;
  for (const auto& [name, first] : copies.at(0)) {
    Tensors parts;
    for (const Conditioning& copy : copies) parts.push_back(copy.at(name));
    all[name] = at::cat(parts);
  }
  return all;
}

/// The host draws each image's latent, noise and position in the noise process, as [objective] says. It weighs the
/// losses by their datasets' weights, and takes their mean over the whole optimizer step.
class GESSO_API Objective : public Component {
 public:
  virtual ObjectiveTraits traits(const Options& /*options*/) const { return {}; }

  /// Why it cannot train this model with these options, or nothing.
  virtual std::string obstacle(const Model& /*model*/, const Options& /*options*/) const { return ""; }

  /// The numbers of one image, under the same names for every image, as a pure function of the arguments. `position`
  /// is for `Model::noise_level`. It may run on a second thread during any other call.
  virtual std::map<std::string, double> draw(const Model& model, double position, uint64_t seed,
                                             const Options& options) const = 0;

  /// Each image's loss, [B]. None may depend on another image, so that any micro-batch size and any number of ranks
  /// give the same gradients. It must read no value, since the planner runs it on meta tensors.
  virtual Tensor loss(ObjectivePass& pass, const Options& options) const = 0;

  /// The options under which the validation loss is measured. Reset those that would make runs hard to compare.
  virtual Options for_validation(const Options& options) const { return options; }

  /// The options that `gesso check-plugin` sets: those without a default, and those whose default suits no tiny model.
  virtual std::map<std::string, Value> for_checks() const { return {}; }
};

}  // namespace gesso
