#include "step/objective_pass.h"

#include <c10/util/ScopeExit.h>

namespace gesso {

HostPass::HostPass(const Chosen<Objective>& objective, const Batch& batch, const Model& model, AdapterControl& adapters,
                   Sharder* sharder)
    : objective_(objective),
      traits_(objective.component->traits(objective.options)),
      batch_(batch),
      model_(model),
      adapters_(adapters),
      sharder_(sharder),
      fields_(batch.fields()),
      conditioning_(batch.conditioning()),
      weights_(fields_.extract("weight").mapped().flatten()) {
  fields_.erase("seeds");
}

void HostPass::require(bool holds, const char* otherwise) const {
  if (!holds) fail("The objective ", objective_.name, " ", otherwise, ". Tell its author.");
}

Loss HostPass::loss(const Options& options) {
  const Tensor losses = objective_.component->loss(*this, options);
  require(prediction_.defined(), "never calls `predict`");
  require(losses.defined() && losses.sizes() == weights_.sizes(), "does not give one loss for each image");
  Loss found{.sum = (losses * weights_).sum(), .prediction = prediction_};
  for (const std::string& metric : traits_.metrics) {
    require(reported_.contains(metric), "does not report all the metrics in its traits");
    found.metrics.push_back(reported_.at(metric));
  }
  return found;
}

void HostPass::report(const std::string& metric, const Tensor& values) {
  require(std::ranges::count(traits_.metrics, metric) > 0, "reports a metric that is not in its traits");
  reported_[metric] = values.detach().sum(at::kFloat);
}

Conditioning HostPass::conditioning_with(const std::string& prompt) const {
  require(traits_.prompts.contains(prompt), "asks for a prompt that is not in its traits");
  return batch_.conditioning_with(prompt);
}

Tensor HostPass::forward(int64_t number, const Tensor& noisy, const Tensor& time, const Conditioning& conditioning) {
  require(!prediction_.defined(), "runs the denoiser again after `predict`");
  if (sharder_ != nullptr) sharder_->begin_forward(number);
  return model_.predict(noisy, time.flatten(), run_text_encoders(model_, conditioning));
}

Tensor HostPass::evaluate(const Tensor& noisy, const Tensor& time, const Conditioning& conditioning, double strength) {
  require(evaluated_ < traits_.evaluations, "evaluates more often than its traits say");
  require(strength == 1 || traits_.needs_base, "changes the adapters' strength without `needs_base` in its traits");
  const at::NoGradGuard no_grad;
  const auto restore = c10::make_scope_exit([this, before = adapters_] { adapters_ = before; });
  adapters_ = {.strength = strength};
  return forward(evaluated_++, noisy, time, conditioning);
}

Tensor HostPass::predict(const Tensor& noisy, const Tensor& time, const Conditioning& conditioning,
                         const std::vector<double>& strengths) {
  const int64_t images = weights_.size(0);
  require(noisy.size(0) % images == 0, "predicts for rows that are not whole copies of the batch");
  if (!strengths.empty()) {
    require(traits_.needs_base, "changes the adapters' strength without `needs_base` in its traits");
    require(std::ssize(strengths) * images == noisy.size(0), "does not give a strength for each copy of the batch");
    Tensors rows;
    for (const double strength : strengths) rows.push_back(at::full({images}, strength, noisy.options()));
    adapters_.row_strengths = at::cat(rows);
  }
  Tensor& seeds = adapters_.dropout.seeds;
  if (seeds.defined() && noisy.size(0) > images) seeds = seeds.repeat({noisy.size(0) / images});
  return prediction_ = forward(traits_.evaluations, noisy, time, conditioning);
}

}  // namespace gesso
