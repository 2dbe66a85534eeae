#include "train/trainer.h"

#include <gesso/log.h>

#include "checkpoint/export.h"
#include "checkpoint/resume.h"
#include "data/pixels.h"
#include "report/progress.h"
#include "train/objective.h"
#include "util/errors.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {

Trainer::Trainer(const Plan& plan, const Pipeline& pipeline, const Encoded& encoded, RunFolder& folder,
                 const std::optional<Checkpoint>& from)
    : plan_(plan),
      pipeline_(pipeline),
      encoded_(encoded),
      folder_(folder),
      learner_(plan.config, pipeline, plan.compute(), plan.recompute),
      state_(initial_state(plan)) {
  if (!from) return;
  from->restore(learner_.trained(), learner_.optimizer_state());
  state_.step = from->state().step;
  if (from->belongs_to(folder.path())) saved_step_ = state_.step;
}

void Trainer::run() {
  try {
    train();
  } catch (const Stopped&) {
    throw;
  } catch (const std::exception& error) {
    rescue();
    throw RunFailure(concat(message_of(error),
                            saved_step_ > 0 ? concat("\nThe checkpoint of step ", saved_step_, " is safe.") : ""));
  }
}

void Trainer::train() {
  // A checkpoint from another folder has nothing to do with the steps that this one holds.
  folder_.rewind(saved_step_);
  const Config::Output& output = plan_.config.output;
  if (state_.step > 0) {
    save();
    const bool due = state_.step > plan_.updates || plan_.due(output.export_every, state_.step);
    if (due && !has_exports(plan_.config, state_.step)) export_weights();
  }

  Progress progress("Training", state_.step, plan_.updates);
  std::optional<double> recent_loss;
  while (state_.step < plan_.updates && !stop_requested()) {
    const Json metrics = update();
    folder_.add_metrics(metrics);
    between_updates_ = true;
    recent_loss = std::lerp(recent_loss.value_or(metrics["loss"]), metrics["loss"].get<double>(), 0.1);
    progress.advance(concat("loss ", with_digits(*recent_loss, 4), "  ", format_bytes(metrics["peak_bytes"])));

    if (plan_.due(output.save_every, state_.step)) {
      save();
      folder_.prune("checkpoints", output.keep);
    }
    if (plan_.due(output.export_every, state_.step)) export_weights();
    if (plan_.due(plan_.config.sample.every, state_.step)) draw_samples();
  }
  if (!stop_requested()) return;
  save();
  folder_.prune("checkpoints", output.keep);
  log::info(concat("Stopped after step ", state_.step, " of ", plan_.updates, ". To continue: gesso train ",
                   (folder_.path() / "config.toml").string()));
  stop_if_requested();
}

// No older checkpoint is pruned for this one: the weights may already be on their way to the failure.
void Trainer::rescue() {
  try {
    if (between_updates_) save();
  } catch (const std::exception& error) {
    log::warn(concat("Step ", state_.step, " could not be saved: ", message_of(error)));
  }
}

Json Trainer::update() {
  const Stopwatch watch;
  plan_.device.restart_peak();
  const int64_t step = state_.step + 1;
  const Draws draws = plan_.order.update(step);

  Tensors shares;
  for (const Draws& pass : plan_.order.passes(draws, plan_.config.train.batch_size)) {
    shares.push_back(learner_.accumulate(draw_batch(plan_, pipeline_.model(), encoded_, pass), std::ssize(draws)));
  }
  const auto norm = learner_.clip(plan_.config.train.max_grad_norm).item<double>();
  const auto loss = at::stack(shares).sum().item<double>();

  std::vector<std::string> pictures;
  for (const Draw& draw : draws) pictures.push_back(plan_.manifest.pictures[draw.picture].path);
  if (!std::isfinite(loss) || !std::isfinite(norm)) {
    fail("Step ", step, " gave a loss of ", loss, " and a gradient norm of ", norm, " (on ", join_some(pictures, 3),
         "), so it was not applied. Lower optimizer.lr, and check the model's weights.");
  }
  const double rate = plan_.rate(step);
  between_updates_ = false;
  learner_.step(rate, plan_.text_encoder_rate(step));
  plan_.device.synchronize();
  state_.step = step;
  return {{"step", step},
          {"epoch", plan_.order.epoch(step)},
          {"loss", loss},
          {"lr", rate},
          {"grad_norm", norm},
          {"seconds", watch.seconds()},
          {"peak_bytes", plan_.device.peak_bytes()},
          {"samples", pictures}};
}

void Trainer::draw_samples() {
  if (plan_.samples.empty()) return;
  try {
    const Model& model = pipeline_.model();
    const Loaded decoder = pipeline_.load(pipeline_.network(Role::picture_decoder), plan_.compute());
    const at::NoGradGuard no_grad;
    const auto text = [&](const std::string& words) { return encoded_.text(words); };
    for (size_t i = 0; i < plan_.samples.size(); ++i) {
      const Tensor pixels =
          model.decode(sample_latents(model, plan_.samples[i], text, plan_.device.get(), stop_if_requested));
      folder_.add(state_.step,
                  concat("samples/", plan_.config.output.name, "-", padded(state_.step), "-", i + 1, ".png"),
                  [&](const fs::path& file) { write_png(file, pixels); });
    }
  } catch (const Stopped&) {
    return;  // the loop sees the signal too, and saves
  } catch (const std::exception& error) {
    log::warn(concat("The samples of step ", state_.step, " failed, and training goes on: ", message_of(error)));
  }
}

void Trainer::require_finite_weights() const {
  for (const auto& [name, tensor] : learner_.trained()) {
    if (!tensor.isfinite().all().item<bool>())
      fail(name, " is not finite after step ", state_.step, ", so it was not saved. Lower optimizer.lr.");
  }
}

void Trainer::export_weights() {
  require_finite_weights();
  write_exports(plan_, pipeline_, state_.step, folder_);
  folder_.prune("exports", plan_.config.output.keep_exports);
}

void Trainer::save() {
  if (state_.step == saved_step_) return;
  require_finite_weights();
  folder_.add(state_.step, checkpoint_name(state_.step), [&](const fs::path& path) {
    Checkpoint::write(path, state_, learner_.trained(), learner_.optimizer_state());
  });
  saved_step_ = state_.step;
}

}  // namespace gesso
