#include <gesso/optimizer.h>
#include <gesso/plugin.h>

namespace {

using namespace gesso;

class AdamWStepper final : public Stepper {
 public:
  AdamWStepper(Tensors parameters, const Options& options)
      : parameters_(std::move(parameters)),
        steps_(at::zeros({}, parameters_.at(0).options().dtype(at::kFloat))),
        betas_(options.get<std::vector<double>>("betas")),
        epsilon_(options.get<double>("eps")),
        decay_(options.get<double>("weight_decay")) {
    for (const Tensor& parameter : parameters_) {
      means_.push_back(at::zeros_like(parameter));
      squares_.push_back(at::zeros_like(parameter));
    }
  }

  void step(const Tensors& gradients, double rate) override {
    steps_.add_(1);
    at::_fused_adamw_(parameters_, gradients, means_, squares_, {}, Tensors(parameters_.size(), steps_), rate,
                      betas_[0], betas_[1], decay_, epsilon_, /*amsgrad=*/false, /*maximize=*/false);
  }

  TensorMap state() override {
    TensorMap state{{"steps", steps_}};
    for (size_t i = 0; i < parameters_.size(); ++i) {
      state[concat("mean.", i)] = means_[i];
      state[concat("square.", i)] = squares_[i];
    }
    return state;
  }

 private:
  Tensors parameters_, means_, squares_;
  Tensor steps_;
  std::vector<double> betas_;
  double epsilon_, decay_;
};

class AdamW final : public Optimizer {
 public:
  std::string summary() const override { return "Adam with decoupled weight decay"; }
  double default_rate() const override { return 1e-4; }

  std::vector<Option> options() const override {
    return {
        {.name = "betas",
         .type = OptionType::numbers,
         .fallback = std::vector{0.9, 0.999},
         .help = "How slowly the averages of the gradient and of its square move",
         .min = 0,
         .max = 0.999999},
        {.name = "eps", .type = OptionType::number, .fallback = 1e-8, .help = "Added to the denominator", .min = 1e-30},
        {.name = "weight_decay",
         .type = OptionType::number,
         .fallback = 0.01,
         .help = "Each update shrinks the weights by this times the rate",
         .min = 0}};
  }

  std::unique_ptr<Stepper> start(const Tensors& parameters, const Options& options) const override {
    return std::make_unique<AdamWStepper>(parameters, options);
  }
};

}  // namespace

GESSO_PLUGIN("optimizers", GESSO_VERSION, "optimizer:adamw") { registry.add("adamw", std::make_unique<AdamW>()); }
