#include "train/trainer.h"

#include <gesso/log.h>

#include "checkpoint/export.h"
#include "checkpoint/resume.h"
#include "data/pixels.h"
#include "report/progress.h"
#include "train/objective.h"
#include "train/update.h"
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
  from->restore(learner_.updater().values(), learner_.updater().state());
  state_.counters = from->state().counters;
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
    Json metrics = run_update(plan_, pipeline_.model(), encoded_, learner_, state_.step + 1, state_.counters, [&] { between_updates_ = false; });
    ++state_.step;
    if (plan_.held_out() > 0 && plan_.due(plan_.config.train.holdout_every.value_or(output.export_every), state_.step)) {
      learner_.updater().with_weights(Weights::plain, [&] { metrics["holdout_loss"] = holdout_loss(plan_, pipeline_.model(), encoded_); });
      log::info(concat("The held-out loss at step ", state_.step, " is ", with_digits(metrics["holdout_loss"], 5)));
    }
    folder_.add_metrics(metrics);
    between_updates_ = true;
    if (const double loss = metrics["loss"]; std::isfinite(loss)) recent_loss = std::lerp(recent_loss.value_or(loss), loss, 0.1);
    progress.advance(concat("loss ", with_digits(recent_loss.value_or(NAN), 4), "  ", format_bytes(metrics["peak_bytes"])));

    if (plan_.due(output.save_every, state_.step)) {
      save();
      folder_.prune("checkpoints", output.keep);
    }
    if (plan_.due(output.export_every, state_.step)) export_weights();
    if (!plan_.samples.empty() && plan_.due(plan_.config.sample.every, state_.step)) {
      learner_.updater().with_weights(Weights::plain, [&] { draw_samples(); });
    }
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

void Trainer::draw_samples() {
  try {
    const Model& model = pipeline_.model();
    const Loaded decoder = pipeline_.load(pipeline_.network(Role::picture_decoder), plan_.encoder_compute());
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
  for (const auto& [name, tensor] : learner_.updater().values()) {
    if (!tensor.isfinite().all().item<bool>())
      fail(name, " is not finite after step ", state_.step, ", so it was not saved. Lower optimizer.lr.");
  }
}

void Trainer::export_weights() {
  require_finite_weights();
  if (state_.step >= plan_.updates && !state_.counters.moved) {
    fail("No update changed the weights, so they are not exported. Check optimizer.lr, the warm-up, and the masks.");
  }
  for (const Weights which : exported_weights(plan_.config)) {
    learner_.updater().with_weights(which, [&] { write_exports(plan_, pipeline_, state_.step, which, folder_); });
  }
  folder_.prune("exports", plan_.config.output.keep_exports);
}

void Trainer::save() {
  if (state_.step == saved_step_) return;
  require_finite_weights();
  folder_.add(state_.step, checkpoint_name(state_.step), [&](const fs::path& path) {
    Checkpoint::write(path, state_, learner_.updater().values(), learner_.updater().state());
  });
  saved_step_ = state_.step;
}

}  // namespace gesso
