// Learning from pairs of a liked and a rejected image, which share their caption, noise and timestep.

#include "objectives.h"

namespace objectives {
namespace {

/// A micro-batch as two copies: the liked images, and then the rejected ones.
class Pairs {
 public:
  explicit Pairs(ObjectivePass& pass) : pass_(pass), conditioning_(joined({pass.conditioning(), pass.conditioning()})) {
    const TensorMap& batch = pass.batch();
    const Level level(batch);
    const Tensor latents = at::stack({batch.at("latents"), batch.at("rejected")});
    noisy_ = level.noised(latents, batch.at("noise")).flatten(0, 1);
    target_ = level.target(latents, batch.at("noise"));
    time_ = at::cat({level.time, level.time});
  }

  /// The usual losses of both, each [B].
  Tensors base_losses() const { return losses(pass_.evaluate(noisy_, time_, conditioning_, 0)); }
  Tensors trained_losses() const { return losses(pass_.predict(noisy_, time_, conditioning_)); }

 private:
  Tensors losses(const Tensor& prediction) const {
    return masked_mean((prediction.unflatten(0, {2, -1}) - target_).square(), pass_).unbind();
  }

  ObjectivePass& pass_;
  Conditioning conditioning_;
  Tensor noisy_, target_, time_;
};

class Preference : public Objective {
 public:
  std::map<std::string, double> draw(const Model& model, double position, uint64_t /*seed*/,
                                     const Options& /*options*/) const final {
    return numbers_of(model.noise_level(position));
  }

 protected:
  static ObjectiveTraits with_pairs(ObjectiveTraits traits) {
    traits.takes_pairs = true;
    traits.metrics = {"margin", "accuracy"};
    return traits;
  }

  /// -log sigmoid(scale * margin), where the margin is how much better the liked image is denoised.
  static Tensor ranking_loss(ObjectivePass& pass, const Tensor& margin, double scale) {
    pass.report("margin", margin);
    pass.report("accuracy", (margin.sign() + 1) / 2);
    return at::softplus(-scale * margin);
  }
};

class Dpo final : public Preference {
 public:
  std::string summary() const override {
    return "Diffusion-DPO: prefers the liked image of a pair, more than the base model does";
  }

  std::vector<Option> options() const override {
    return {{"beta", OptionType::number, 5000.0, "Higher stays closer to the base model", 1e-6, 1e9}};
  }

  ObjectiveTraits traits(const Options& /*options*/) const override {
    return with_pairs({.evaluations = 1, .needs_base = true});
  }

  // The default multiplies the margin's rounding by 2,500, and a tiny latent has too few elements to average that out.
  std::map<std::string, Value> for_checks() const override { return {{"beta", 10.0}}; }

  Tensor loss(ObjectivePass& pass, const Options& options) const override {
    const Pairs pairs(pass);
    const Tensors base = pairs.base_losses();
    const Tensors own = pairs.trained_losses();
    return ranking_loss(pass, (base[0] - base[1]) - (own[0] - own[1]), options.get<double>("beta") / 2);
  }
};

class Orpo final : public Preference {
 public:
  std::string summary() const override {
    return "ORPO: the usual loss on the liked image of a pair, and a preference for it";
  }

  std::vector<Option> options() const override {
    return {{"beta", OptionType::number, 0.1, "The weight of the preference", 0, 1e9}};
  }

  ObjectiveTraits traits(const Options& /*options*/) const override { return with_pairs({}); }

  Tensor loss(ObjectivePass& pass, const Options& options) const override {
    const Tensors own = Pairs(pass).trained_losses();
    return own[0] + options.get<double>("beta") * ranking_loss(pass, own[1] - own[0], 1);
  }
};

}  // namespace

std::unique_ptr<Objective> dpo() { return std::make_unique<Dpo>(); }
std::unique_ptr<Objective> orpo() { return std::make_unique<Orpo>(); }

}  // namespace objectives
