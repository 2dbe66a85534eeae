#include "run/trainer.h"

#include <gesso/log.h>
#include <gesso/runtime/op_table.h>

#include "cache/encoding.h"
#include "checkpoint/export.h"
#include "checkpoint/export_metadata.h"
#include "checkpoint/job.h"
#include "checkpoint/resume.h"
#include "checkpoint/run_status.h"
#include "checkpoint/suspects.h"
#include "data/pixels.h"
#include "files/changes.h"
#include "memory/tiles.h"
#include "plan/cost.h"
#include "plan/disk.h"
#include "step/sampling.h"
#include "util/errors.h"
#include "util/outcome.h"
#include "util/signals.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

/// Nothing for a model so small that launching its kernels is all that takes time.
std::optional<double> predicted_seconds(const Plan& plan, const OpenedModel& opened) {
  if (!is_worth_timing(plan)) return std::nullopt;
  return step_seconds(plan, opened.network(Role::denoiser), plan.execution.memory, measure_speeds(plan));
}

}  // namespace

Trainer::Trainer(const Plan& plan, const OpenedModel& opened, const EncoderCache& encoded, World& world,
                 RunFolder* folder, const Trackers& trackers, const std::optional<Checkpoint>& from)
    : plan_(plan),
      opened_(opened),
      encoded_(encoded),
      world_(world),
      folder_(folder),
      trackers_(trackers),
      training_(plan.config, plan.execution, opened, world, plan.execution.device.get()),
      state_(initial_state(plan)),
      of_dataset_(dataset_metadata(plan.data)),
      batches_(plan.config.objective, plan.data, opened, encoded),
      train_step_(training_, batches_, plan.schedule, plan.forecast.peaks.optimizer_bytes, state_.counters),
      pace_(predicted_seconds(plan, opened)),
      pace_recorder_(plan, opened),
      time_limit_(checkpoint_bytes(plan) / plan.execution.sharding.ranks) {
  state_.model = model_digest(opened);
  state_.variants = opened.source().variants();
  if (!from) return;
  if (plan.config.is_frozen(Role::denoiser) && from->state().model != state_.model && world_.leads())
    log::warn("The model's files have changed since the checkpoint. The adapter goes on training on the new ones.");
  world_.together([&] { from->restore(training_.optimizer().snapshot(), unused_names(opened)); });
  state_.counters = from->state().counters;
  state_.step = from->state().step;
  if (from->belongs_to(plan.config.output.dir)) saved_step_ = state_.step;
}

void Trainer::train(Attempt attempt) {
  const BeforeAbort in_a_destructor([&](const std::exception& error) { end_if_fatal(error); });
  try {
    const int64_t last_awaited = last_awaited_step(plan_.config.output.dir);
    await_every_kernel(state_.step < last_awaited);
    take_over(attempt);
    Progress progress("Training", state_.step, plan_.schedule.steps);
    int signal = world_.agreed_stop_signal();
    while (state_.step < plan_.schedule.steps && signal == 0) {
      await_every_kernel(state_.step < last_awaited);
      const Json metrics = train_step_.run(state_.step + 1, [&](bool changing) { between_steps_ = !changing; });
      ++state_.step;
      record(metrics, progress);
      write_files();
      signal = world_.agreed_stop_signal();
      if (signal == 0) require_next_entries();
    }
    if (signal != 0) stop(signal);
  } catch (const Stopped&) {
    throw;
  } catch (const NeedsEncoding&) {
    throw;
  } catch (const std::exception& error) {
    give_up(error);
  }
}

void Trainer::take_over(Attempt attempt) {
  // Without a checkpoint of its own, nothing in the folder need be of this job, not even the samples of step 0.
  world_.on_leader([&] { folder_->rewind(saved_step_ == 0 && attempt == Attempt::first ? -1 : saved_step_); });
  trackers_.resumed(state_.step);
  trackers_.hub.push_earlier();
  if (state_.step > 0) make_missed_files();
  if (state_.step == 0 && lacks(has_samples)) draw_samples();
  between_steps_ = true;
  plan_.execution.device.release_unused();
}

void Trainer::record(Json metrics, Progress& progress) {
  const Interval validate_every = plan_.config.train.validate_every.value_or(plan_.config.output.export_every);
  if (plan_.data.validation_images() > 0 && plan_.schedule.due(validate_every, state_.step))
    add_validation_loss(metrics);
  between_steps_ = true;
  world_.on_leader([&] { folder_->add_metrics(metrics); });
  trackers_.updated(metrics);
  if (const double loss = metrics["loss"]; std::isfinite(loss))
    recent_loss_ = std::lerp(recent_loss_.value_or(loss), loss, 0.1);
  progress.advance(concat("loss ", with_digits(recent_loss_.value_or(NAN), 4), "  ",
                          format_bytes(metrics.value("reserved_bytes", metrics["peak_bytes"]))));
  time_limit_.note_step(metrics["seconds"]);
  if (world_.leads() && train_step_.was_typical()) check_pace(metrics["seconds"]);
  if (world_.leads()) pace_recorder_.add(state_.step, metrics["seconds"], train_step_.was_typical());
}

void Trainer::stop(int signal) {
  if (world_.sum(stopped_by_deadline() ? 1 : 0) > 0) log::info("The job's time limit is near.");
  save();
  if (state_.step > 0 && lacks(has_exports)) {
    log::info(concat("The checkpoint of step ", state_.step, " is safe, and is being exported."));
    try {
      export_weights();
    } catch (const std::exception& error) {
      if (ends_the_device(error) || !world_.failed_together()) throw;
      if (world_.leads())
        log::warn(concat("That export failed, and `gesso export` can make up for it: ", message_of(error)));
    }
  }
  log::info(concat("Stopped after step ", state_.step, " of ", plan_.schedule.steps, ". To continue: gesso train ",
                   (plan_.config.output.dir / "config.toml").string()));
  throw Stopped(signal);
}

void Trainer::give_up(const std::exception& error) {
  end_if_fatal(error);
  const bool in_step = world_.failed_together();
  if (in_step) rescue(/*device_works=*/true);
  const std::string message = message_of(error) + what_is_safe();
  if (in_step && world_.least(encoded_.take_fault() ? 0 : 1) == 0) throw NeedsEncoding(message, true);
  if (in_step && is_out_of_memory(error)) throw NeedsLessMemory(message);
  throw RunFailure(message);
}

// Nothing more is unwound, since LibTorch throws out of a destructor when it frees pinned memory beside a dead GPU.
void Trainer::end_if_fatal(const std::exception& error) {
  if (!ends_the_device(error)) return;
  const std::string advice = note_fatal_error(
      plan_.config.output.dir, {.kernel = faulty_kernel(),
                                .strategy = plan_.execution.traits.fixes_addresses ? plan_.execution.strategy.name : "",
                                .step = state_.step});
  if (world_.alone()) rescue(/*device_works=*/false);
  const std::string place = world_.alone() ? "" : concat("On rank ", world_.place().rank, ": ");
  world_.all().end_run(RunFailure(concat(place, first_line(error), advice, what_is_safe())));
}

bool Trainer::last_save_is_there() const { return Checkpoint::is_there(folder_path() / checkpoint_name(saved_step_)); }

std::string Trainer::what_is_safe() const {
  if (saved_step_ == 0) return "";
  return concat("\nThe checkpoint of step ", saved_step_, last_save_is_there() ? " is safe." : " is no longer there.");
}

void Trainer::write_files() {
  const Config& config = plan_.config;
  const auto take = [&](const char* what) {
    return world_.leads() && take_request(config.output.dir, what) ? what : "";
  };
  const std::string requests = world_.from_leader(concat(take("save"), take("sample")));
  const auto wanted = [&](const Interval& every, const char* request) {
    return plan_.schedule.due(every, state_.step) || requests.find(request) != std::string::npos;
  };
  if (wanted(config.output.save_every, "save"))
    save(plan_.execution.save_in_background && state_.step < plan_.schedule.steps ? Timing::background
                                                                                  : Timing::at_commit);
  if (wanted(config.output.export_every, "save")) {
    if (world_.agreed_stop_signal() != 0) save();  // a kill may follow, and a resume can make up for an export
    export_weights();
  }
  if (!plan_.data.prompts.empty() && wanted(config.sample.every, "sample")) draw_samples();
  if (writer_ && writer_->written()) finish_saving();
}

// The run may have been cut off between this step's checkpoint and its other files.
void Trainer::make_missed_files() {
  const Config& config = plan_.config;
  const auto missed = [&](const Interval& every, bool (*has)(const Config&, int64_t)) {
    return (state_.step > plan_.schedule.steps || plan_.schedule.due(every, state_.step)) && lacks(has);
  };
  save();
  if (plan_.schedule.due(config.output.save_every, state_.step))
    world_.on_leader([&] { folder_->prune("checkpoints", config.output.keep); });
  if (missed(config.output.export_every, has_exports)) export_weights();
  if (missed(config.sample.every, has_samples)) draw_samples();
}

bool Trainer::lacks(bool (*has)(const Config&, int64_t)) const {
  return world_.least(world_.leads() && !has(plan_.config, state_.step) ? 0 : 1) == 0;
}

void Trainer::require_next_entries() {
  if (!plan_.config.cache_on_demand || state_.step >= plan_.schedule.steps ||
      !plan_.schedule.due(plan_.config.output.save_every, state_.step))
    return;
  const bool cached = std::ranges::all_of(encoded_.keys(demand_after(plan_, state_.step)),
                                          [&](const std::string& key) { return encoded_.cache().has(key); });
  if (world_.least(cached ? 1 : 0) == 1) return;
  finish_saving();
  throw NeedsEncoding("", false);
}

void Trainer::add_validation_loss(Json& metrics) {
  note_activity("measuring the validation loss");
  std::optional<double> own;
  if (plan_.forecast.peaks.frees_pool) training_.renew_runner();
  training_.with_weights(Weights::plain, [&] { own = train_step_.validation_loss(); });
  if (world_.least(own ? 1 : 0) == 0) return;
  metrics["holdout_loss"] = world_.sum(own.value_or(0));
  log::info(concat("The validation loss at step ", state_.step, " is ", with_digits(metrics["holdout_loss"], 5)));
}

void Trainer::check_pace(double seconds) {
  double pixels = 0;
  const Draws draws = plan_.data.order.draws_of(state_.step);
  for (const Draw& draw : draws) pixels += static_cast<double>(plan_.data.image(draw).bucket.area());
  const auto most = static_cast<double>(plan_.data.images_per_step() * plan_.forecast.work.shapes.bucket.area());
  if (const auto warning = pace_.add(seconds, pixels / most)) log::warn(*warning);
}

// No older checkpoint is pruned for these: the weights may already be on their way to the failure.
void Trainer::rescue(bool device_works) {
  failed_ = true;
  const auto attempt = [](int64_t step, const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception& error) {
      log::warn(concat("Step ", step, " could not be saved: ", message_of(error)));
    }
  };
  if (writer_) attempt(writer_->step(), [&] { finish_saving(); });
  if (world_.leads()) {
    attempt(state_.step, [&] {
      if (const auto what_happened = folder_->find_again()) log::warn(*what_happened);
    });
    trackers_.moved(folder_->path());
  }
  if (!device_works) return;
  attempt(state_.step, [&] {
    training_.optimizer().drop_gradients();
    if (between_steps_) save();
  });
}

void Trainer::draw_sample(size_t index, int64_t tile) {
  const Model& model = opened_.model();
  const SampleJob& job = plan_.data.prompts[index];
  const auto step_done = [] {
    note_progress();
    stop_if_requested();
  };
  const Tensor latents = sample_latents(model, job, encoded_, plan_.execution.device.get(), step_done);
  training_.release_weights();
  const Loaded decoder(opened_, opened_.network(Role::picture_decoder),
                       encoder_placement(plan_.execution, Role::picture_decoder, plan_.execution.device.get()));
  const Tensor pixels = decode_in_tiles(model, latents, job.size.width, tile);
  require_intact_mappings();
  Json metadata = sample_metadata(job, opened_.info(), plan_.config.model);
  metadata.update(weights_metadata(plan_.config, state_.step));
  write_png(plan_.config.output.dir / sample_name(plan_.config, state_.step, index), pixels, metadata);
}

// The ranks share the prompts. Rank 0 first enters all of them in the ledger.
void Trainer::draw_samples() {
  note_activity("drawing samples");
  if (plan_.forecast.peaks.frees_pool) training_.renew_runner();
  plan_.execution.device.release_unused();  // the plan counts each phase's memory apart from the others'
  world_.on_leader([&] { folder_->require_in_place(); });
  try {
    world_.on_leader([&] {
      for (size_t i = 0; i < plan_.data.prompts.size(); ++i)
        folder_->add(state_.step, sample_name(plan_.config, state_.step, i), [](const fs::path&) {});
    });
    training_.with_weights(Weights::plain, [&] {
      for (size_t i = 0; i < plan_.data.prompts.size(); ++i) {
        if (!world_.all().takes(i)) continue;
        try {
          draw_sample(i, plan_.execution.decode_tile);
        } catch (const std::exception& error) {
          if (!is_out_of_memory(error)) throw;
          log::warn("A sample ran out of memory, so it is drawn again in small tiles.");
          plan_.execution.device.release_unused();
          draw_sample(i, plan_.data.prompts[i].size.width / 4);
        }
      }
    });
    plan_.execution.device.release_unused();
    world_.together([] {});
    for (size_t i = 0; i < plan_.data.prompts.size(); ++i)
      trackers_.sampled(state_.step, i, sample_name(plan_.config, state_.step, i));
  } catch (const Stopped&) {
    return;  // the loop sees the signal too, and saves
  } catch (const std::exception& error) {
    if (ends_the_device(error) || !world_.failed_together()) throw;
    if (world_.least(encoded_.has_fault() ? 0 : 1) == 0) throw;  // they are drawn after the repair
    if (world_.leads())
      log::warn(concat("The samples of step ", state_.step, " failed, and training goes on: ", message_of(error)));
  }
}

Metadata Trainer::metadata() const { return export_metadata(plan_, opened_.info(), of_dataset_, state_.step); }

void Trainer::export_weights() {
  note_activity("exporting");
  const Stopwatch watch;
  const Export what{.step = state_.step, .type = plan_.export_type(), .metadata = metadata()};
  world_.together([&] { require_exportable(training_.optimizer().values(), state_, what.type); });
  for (const Weights which : exported_weights(plan_.config)) {
    training_.with_weights(which, [&] {
      if (world_.leads()) write_exports(plan_.config, opened_, what, which, *folder_);
    });
  }
  time_limit_.note_export(watch.seconds());
  trackers_.hub.push(state_.step);
  world_.on_leader([&] {
    if (trackers_.hub.lets_prune()) folder_->prune("exports", plan_.config.output.keep_exports);
  });
  trackers_.exported(state_.step, export_names(plan_.config, state_.step));
}

void Trainer::save(Timing timing) {
  finish_saving();
  if (state_.step == saved_step_ &&
      (saved_step_ == 0 || world_.least(!world_.leads() || last_save_is_there() ? 1 : 0) == 1))
    return;
  note_activity("saving a checkpoint");
  world_.together([&] { require_finite(training_.optimizer().values(), state_.step, at::kFloat); });
  state_.metadata = metadata();
  state_.next_rate = plan_.schedule.rate(std::min(state_.step, plan_.schedule.steps) + 1);
  writer_ = std::make_unique<CheckpointWriter>(folder_path(), state_, training_.optimizer().snapshot(), world_,
                                               training_.mesh(), timing);
  if (timing == Timing::at_commit) finish_saving();
}

void Trainer::finish_saving() {
  const std::unique_ptr<CheckpointWriter> writer = std::move(writer_);
  if (!writer) return;
  note_activity("saving a checkpoint");
  writer->commit(folder_);
  saved_step_ = writer->step();
  time_limit_.note_save(writer->seconds());
  trackers_.saved(saved_step_);
  if (!failed_) world_.on_leader([&] { folder_->prune("checkpoints", plan_.config.output.keep); });
}

}  // namespace gesso
