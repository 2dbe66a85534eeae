#include "conformance/rehearsal.h"

#include "checkpoint/export.h"
#include "conformance/suite.h"
#include "data/encoding.h"
#include "train/kernels.h"
#include "train/objective.h"

namespace gesso::conformance {
namespace {

Plan fitting_plan(const Config& config, const Pipeline& pipeline) {
  Plan plan = make_plan(config, pipeline);
  require_fit(plan);
  return plan;
}

}  // namespace

Rehearsal::Rehearsal(const Config& config, const std::function<void(const Pipeline&)>& prepare)
    : pipeline_(config),
      plan_(fitting_plan(config, pipeline_)),
      kernels_(start_device(plan_)),
      encoded_(plan_, pipeline_) {
  if (prepare) prepare(pipeline_);
  fill_cache(plan_, pipeline_, encoded_, whole_demand(plan_), Verify::all);
  learner_.emplace(plan_, pipeline_, plan_.device.get());
}

Rehearsal& Rehearsal::disturb() {
  at::manual_seed(0);
  for (const auto& [name, value] : learner_->updater().values())
    value.add_((0.02 * at::randn(value.sizes())).to(value.device()));
  return *this;
}

std::vector<Batch> Rehearsal::batches() const {
  std::vector<Batch> all;
  for (const Draws& pass : plan_.order.passes(plan_.order.update(1), plan_.levers.pass_size))
    all.push_back(draw_batch(plan_, pipeline_.model(), encoded_, pass).to(plan_.device.get()));
  return all;
}

Tensor Rehearsal::gradients() {
  for (;; learner_->updater().drop_gradients()) {
    try {
      for (const Batch& batch : batches())
        learner_->accumulate(batch, 1 / static_cast<double>(plan_.global_batch), {.frequent = true});
      return joined(learner_->updater().gradients());
    } catch (const Repeat&) {
      continue;
    }
  }
}

Tensor Rehearsal::prediction() const {
  const at::NoGradGuard no_grad;
  return predict(pipeline_.model(), batches()[0], "l2").value;
}

Tensor Rehearsal::picture(const std::string& sampler) const {
  const at::NoGradGuard no_grad;
  SampleJob job = plan_.samples.at(0);
  job.sampler = sampler;
  job.steps = 2;
  const Tensor latents = sample_latents(
      pipeline_.model(), job, [&](const std::string& text) { return encoded_.text(text); }, plan_.device.get(), [] {});
  const Loaded decoder(pipeline_, pipeline_.network(Role::picture_decoder),
                       encoder_placement(plan_, Role::picture_decoder, plan_.device.get()));
  return pipeline_.model().decode(latents);
}

std::vector<fs::path> Rehearsal::write_exports() const {
  RunFolder folder(plan_.config.output.dir);
  learner_->with_weights(Weights::plain, [&] { gesso::write_exports(plan_, pipeline_, 1, Weights::plain, folder); });
  std::vector<fs::path> paths = export_names(plan_.config, 1);
  for (fs::path& path : paths) path = folder.path() / path;
  return paths;
}

}  // namespace gesso::conformance
