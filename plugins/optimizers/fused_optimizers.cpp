// AdamW and Lion, with their state in fp32 or in 8 bits.

#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

template <class Rule>
class Fused : public OptimizerOfPasses {
 public:
  explicit Fused(StateBits bits) : eight_(bits == StateBits::eight) {}

  TensorMap initial_state(const Tensor& value, const Options& /*options*/) const override {
    TensorMap state;
    const auto add = [&](const std::string& name, at::ScalarType code) {
      state[name] = at::zeros(value.sizes(), value.options().dtype(eight_ ? code : at::kFloat));
      if (eight_) state[name + ".scale"] = fp32_zeros(value, blocks_of(value));
    };
    add("mean", at::kChar);
    if (Rule::has_square) add("square", at::kByte);
    return state;
  }

 protected:
  std::string described(const std::string& algorithm) const {
    return algorithm + (eight_ ? ", with its state in 8 bits" : "");
  }

  void run(const Rule& rule, const Update& update, const Clipping& clipping) const {
    run_pass(eight_ ? StepKernel(EightBit<Rule>{rule}) : Plain<Rule>{rule}, update.parameters, clipping);
  }

 private:
  bool eight_;
};

class AdamWOptimizer final : public Fused<AdamW> {
 public:
  using Fused::Fused;

  std::string summary() const override { return described("Adam with decoupled weight decay"); }
  std::vector<Option> options() const override { return {betas(0.9, 0.999), epsilon(), weight_decay(0.01)}; }
  OptimizerTraits traits(const Options& /*options*/) const override { return with_rates(1e-4, 1e-7, 2e-2); }

  void step_ahead(const Update& update, const Clipping& clipping, const Options& options) const override {
    run(adamw_rule(update.number, options), update, clipping);
  }
};

class LionOptimizer final : public Fused<Lion> {
 public:
  using Fused::Fused;

  std::string summary() const override { return described("Steps by the sign of the momentum"); }
  std::vector<Option> options() const override { return {betas(0.9, 0.99), weight_decay(0)}; }
  OptimizerTraits traits(const Options& /*options*/) const override { return with_rates(2e-5, 1e-8, 3e-3); }

  void step_ahead(const Update& update, const Clipping& clipping, const Options& options) const override {
    const auto& beta = options.get<std::vector<double>>("betas");
    run({.step_share = narrow(1 - beta[0]),
         .mean_share = narrow(1 - beta[1]),
         .decay = narrow(options.get<double>("weight_decay"))},
        update, clipping);
  }
};

}  // namespace

std::unique_ptr<Optimizer> adamw(StateBits bits) { return std::make_unique<AdamWOptimizer>(bits); }
std::unique_ptr<Optimizer> lion(StateBits bits) { return std::make_unique<LionOptimizer>(bits); }

}  // namespace optimizers
