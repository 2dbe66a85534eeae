#include "train/trainer.h"

#include <gesso/log.h>
#include <gesso/runtime/on_host.h>
#include <gesso/runtime/op_table.h>

#include "checkpoint/export.h"
#include "checkpoint/resume.h"
#include "checkpoint/suspects.h"
#include "data/pixels.h"
#include "memory/tiles.h"
#include "plan/cost.h"
#include "report/progress.h"
#include "report/watchdog.h"
#include "util/errors.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Nothing for a model so small that launching its kernels is all that takes time.
std::optional<double> predicted_seconds(const Plan& plan, const Pipeline& pipeline) {
  if (plan.work.flops < 1e11) return std::nullopt;
  Speeds speeds = nominal_speeds(plan.device.get());
  speeds.flops = measure_flops(plan.compute());
  return update_seconds(plan, pipeline.network(Role::denoiser), plan.levers, speeds);
}

}  // namespace

Trainer::Trainer(const Plan& plan, const Pipeline& pipeline, const Encoded& encoded, RunFolder* folder,
                 const std::optional<Checkpoint>& from)
    : plan_(plan),
      pipeline_(pipeline),
      encoded_(encoded),
      world_(*plan.world),
      folder_(folder),
      learner_(plan, pipeline, plan.device.get()),
      state_(initial_state(plan)),
      updates_(plan, pipeline.model(), encoded, learner_, state_.counters),
      pace_(predicted_seconds(plan, pipeline)) {
  if (!from) return;
  world_.together([&] { from->restore(learner_.updater().snapshot()); });
  state_.counters = from->state().counters;
  state_.step = from->state().step;
  if (from->belongs_to(plan.config.output.dir)) saved_step_ = state_.step;
}

void Trainer::run() {
  try {
    train();
  } catch (const Stopped&) {
    throw;
  } catch (const std::exception& error) {
    std::string message = message_of(error);
    const bool in_step = world_.failed_together();
    if (ends_the_device(error)) {
      message +=
          note_suspect(plan_.config.output.dir, plan_.traits.fixes_addresses ? plan_.strategy.name : last_kernel());
    } else if (in_step) {
      rescue();
    }
    if (saved_step_ > 0) message += concat("\nThe checkpoint of step ", saved_step_, " is safe.");
    if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr && in_step && between_updates_ &&
        saved_step_ == state_.step)
      throw NeedsLessMemory(message);
    throw RunFailure(message);
  }
}

void Trainer::train() {
  // A checkpoint from another folder has nothing to do with the steps that this one holds.
  world_.on_leader([&] { folder_->rewind(saved_step_); });
  const Config::Output& output = plan_.config.output;
  if (state_.step > 0) {
    save();
    const bool due = state_.step > plan_.updates || plan_.due(output.export_every, state_.step);
    if (due && world_.least(world_.leads() && !has_exports(plan_.config, state_.step) ? 0 : 1) == 0) export_weights();
  }
  between_updates_ = true;

  Progress progress("Training", state_.step, plan_.updates);
  std::optional<double> recent_loss;
  int signal = world_.agreed_stop_signal();
  for (; state_.step < plan_.updates && signal == 0; signal = world_.agreed_stop_signal()) {
    const Json metrics = update();
    if (const double loss = metrics["loss"]; std::isfinite(loss))
      recent_loss = std::lerp(recent_loss.value_or(loss), loss, 0.1);
    progress.advance(
        concat("loss ", with_digits(recent_loss.value_or(NAN), 4), "  ", format_bytes(metrics["peak_bytes"])));
    if (world_.leads()) check_pace(metrics["seconds"]);

    if (plan_.due(output.save_every, state_.step)) save_and_prune();
    if (plan_.due(output.export_every, state_.step)) export_weights();
    if (!plan_.samples.empty() && plan_.due(plan_.config.sample.every, state_.step)) draw_samples();
  }
  if (signal == 0) return;
  save_and_prune();
  log::info(concat("Stopped after step ", state_.step, " of ", plan_.updates, ". To continue: gesso train ",
                   (output.dir / "config.toml").string()));
  throw Stopped(signal);
}

Json Trainer::update() {
  Json metrics = updates_.run(state_.step + 1, [&] { between_updates_ = false; });
  ++state_.step;
  if (plan_.held_out() > 0 &&
      plan_.due(plan_.config.train.holdout_every.value_or(plan_.config.output.export_every), state_.step)) {
    note_activity("measuring the held-out loss");
    double own = 0;
    learner_.with_weights(Weights::plain, [&] { own = holdout_loss(plan_, pipeline_.model(), encoded_); });
    metrics["holdout_loss"] = world_.sum(own);
    log::info(concat("The held-out loss at step ", state_.step, " is ", with_digits(metrics["holdout_loss"], 5)));
  }
  if (world_.leads()) folder_->add_metrics(metrics);
  between_updates_ = true;
  return metrics;
}

void Trainer::check_pace(double seconds) {
  double pixels = 0;
  const Draws draws = plan_.order.update(state_.step);
  for (const Draw& draw : draws) pixels += static_cast<double>(plan_.manifest.pictures[draw.picture].bucket.area());
  const auto most = static_cast<double>(std::min(plan_.global_batch, plan_.order.samples()) * plan_.work.bucket.area());
  if (const auto warning = pace_.add(seconds, pixels / most)) log::warn(*warning);
}

// No older checkpoint is pruned for this one: the weights may already be on their way to the failure.
void Trainer::rescue() {
  try {
    learner_.updater().drop_gradients();
    if (between_updates_) save();
  } catch (const std::exception& error) {
    log::warn(concat("Step ", state_.step, " could not be saved: ", message_of(error)));
  }
}

fs::path Trainer::sample_name(size_t index) const {
  return concat("samples/", plan_.config.output.name, "-", padded(state_.step), "-", index + 1, ".png");
}

void Trainer::draw_sample(size_t index, int64_t tile) {
  const Model& model = pipeline_.model();
  const SampleJob& job = plan_.samples[index];
  const auto step_done = [] {
    note_progress();
    stop_if_requested();
  };
  const Tensor latents = sample_latents(
      model, job, [&](const std::string& words) { return encoded_.text(words); }, plan_.device.get(), step_done);
  learner_.release_weights();
  const Loaded decoder(pipeline_, pipeline_.network(Role::picture_decoder),
                       encoder_placement(plan_, Role::picture_decoder, plan_.device.get()));
  const Tensor pixels = decode_in_tiles(model, latents, job.size.width, tile);
  write_png(plan_.config.output.dir / sample_name(index), pixels);
}

// The ranks share the prompts. Rank 0 first enters all of them in the ledger.
void Trainer::draw_samples() {
  note_activity("drawing samples");
  try {
    world_.on_leader([&] {
      for (size_t i = 0; i < plan_.samples.size(); ++i)
        folder_->add(state_.step, sample_name(i), [](const fs::path&) {});
    });
    learner_.with_weights(Weights::plain, [&] {
      for (size_t i = 0; i < plan_.samples.size(); ++i) {
        if (!world_.all().takes(i)) continue;
        try {
          draw_sample(i, plan_.decode_tile);
        } catch (const c10::OutOfMemoryError&) {
          log::warn("A sample ran out of memory, so it is drawn again in small tiles.");
          plan_.device.release_unused();
          draw_sample(i, plan_.samples[i].size.width / 4);
        }
      }
    });
  } catch (const Stopped&) {
    return;  // the loop sees the signal too, and saves
  } catch (const std::exception& error) {
    if (ends_the_device(error) || !world_.failed_together()) throw;
    if (world_.leads())
      log::warn(concat("The samples of step ", state_.step, " failed, and training goes on: ", message_of(error)));
  }
}

void Trainer::require_finite_weights() const {
  world_.together([&] {
    const OnHost host;
    for (const auto& [name, tensor] : learner_.updater().values()) {
      if (!std::isfinite(tensor.sum().item<double>()))
        fail(name, " is not finite after step ", state_.step, ", so it was not saved. Lower optimizer.lr.");
    }
  });
}

void Trainer::export_weights() {
  note_activity("exporting");
  require_finite_weights();
  world_.together([&] {
    if (state_.step >= plan_.updates && !state_.counters.moved)
      fail("No update changed the weights, so they are not exported. Check optimizer.lr, the warm-up, and the masks.");
  });
  for (const Weights which : exported_weights(plan_.config)) {
    learner_.with_weights(which, [&] {
      if (world_.leads()) write_exports(plan_, pipeline_, state_.step, which, *folder_);
    });
  }
  world_.on_leader([&] { folder_->prune("exports", plan_.config.output.keep_exports); });
}

void Trainer::save() {
  if (state_.step == saved_step_) return;
  note_activity("saving a checkpoint");
  require_finite_weights();
  const auto write = [&](const fs::path& path) {
    Checkpoint::write(path, state_, learner_.updater().snapshot(), world_, learner_.mesh());
  };
  world_.leads() ? void(folder_->add(state_.step, checkpoint_name(state_.step), write)) : write({});
  world_.together([] {});
  saved_step_ = state_.step;
}

void Trainer::save_and_prune() {
  save();
  world_.on_leader([&] { folder_->prune("checkpoints", plan_.config.output.keep); });
}

}  // namespace gesso
