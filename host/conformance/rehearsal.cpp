#include "conformance/rehearsal.h"

#include "cache/encoding.h"
#include "checkpoint/export.h"
#include "checkpoint/export_metadata.h"
#include "step/kernels.h"
#include "step/sampling.h"

namespace gesso::conformance {
namespace {

Plan fitting_plan(const Config& config, const OpenedModel& opened) {
  Plan plan = make_plan(config, opened);
  require_fit(plan);
  return plan;
}

}  // namespace

Rehearsal::Rehearsal(const Config& config, const std::function<void(const OpenedModel&)>& prepare)
    : opened_(open_model(config)),
      plan_(fitting_plan(config, opened_)),
      kernels_(start_device(plan_.execution)),
      encoded_(plan_.config, plan_.execution, opened_, plan_.forecast.work.shapes),
      builder_(plan_.config.objective, plan_.data, opened_, encoded_) {
  if (prepare) prepare(opened_);
  fill_cache(plan_.execution, alone_, opened_, encoded_, whole_demand(plan_.data), Verify::all);
  training_.emplace(plan_.config, plan_.execution, opened_, alone_, plan_.execution.device.get());
}

Rehearsal& Rehearsal::disturb() {
  at::manual_seed(0);
  for (const auto& [name, value] : training_->optimizer().values())
    value.add_((0.02 * at::randn(value.sizes())).to(value.device()));
  return *this;
}

std::vector<Batch> Rehearsal::batches() const {
  std::vector<Batch> all;
  for (const Draws& draws :
       plan_.data.order.micro_batches(plan_.data.order.draws_of(1), plan_.execution.memory.micro_batch))
    all.push_back(builder_.build(draws).to(plan_.execution.device.get()));
  return all;
}

TensorMap Rehearsal::gradients() {
  for (;; training_->optimizer().drop_gradients()) {
    try {
      for (const Batch& batch : batches())
        training_->forward_backward(batch, 1 / static_cast<double>(plan_.data.global_batch), {.frequent = true});
      return training_->optimizer().gradients();
    } catch (const Repeat&) {
      continue;
    }
  }
}

Tensor Rehearsal::prediction() {
  const at::NoGradGuard no_grad;
  return training_->forward(batches()[0], plan_.config.objective.kind.options).prediction;
}

Tensor Rehearsal::image(const std::string& sampler) const {
  const at::NoGradGuard no_grad;
  SampleJob job = plan_.data.prompts.at(0);
  job.sampler = sampler;
  job.steps = 2;
  const Tensor latents = sample_latents(opened_.model(), job, encoded_, plan_.execution.device.get(), [] {});
  const Loaded decoder(opened_, opened_.network(Role::picture_decoder),
                       encoder_placement(plan_.execution, Role::picture_decoder, plan_.execution.device.get()));
  return opened_.model().decode(latents);
}

std::vector<fs::path> Rehearsal::write_exports() const {
  RunFolder folder(plan_.config.output.dir);
  const Export what{1, plan_.export_type(), model_metadata(plan_.config, opened_.info(), plan_.forecast.work.ranks, 1)};
  training_->with_weights(Weights::plain,
                          [&] { gesso::write_exports(plan_.config, opened_, what, Weights::plain, folder); });
  std::vector<fs::path> paths = export_names(plan_.config, 1);
  for (fs::path& path : paths) path = folder.path() / path;
  return paths;
}

}  // namespace gesso::conformance
