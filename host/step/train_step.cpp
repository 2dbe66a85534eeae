#include "step/train_step.h"

#include <c10/util/ScopeExit.h>
#include <gesso/fast_path.h>
#include <gesso/log.h>
#include <gesso/runtime/on_host.h>
#include <gesso/runtime/op_table.h>

#include "files/changes.h"
#include "files/digest.h"
#include "files/safetensors.h"
#include "util/progress.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr int64_t longest_streak = 3;
constexpr int64_t steps_before_doubling = 2000;
constexpr size_t frequent_buckets = 16;

/// A digest of the first values of each tensor in training.
std::string glimpse(const OptimizerState& optimizer) {
  const OnHost host;
  Digest sum;
  for (const Trained& one : optimizer.trained())
    sum.add(bytes_of(one.value.as_strided({std::min<int64_t>(one.value.numel(), 4096)}, {1}).cpu()));
  return sum.hex();
}

}  // namespace

TrainStep::TrainStep(const Plan& plan, const Model& model, const EncoderCache& encoded, TrainingModel& training,
                     Counters& counters)
    : plan_(plan), training_(training), counters_(counters), prefetcher_(plan, model, encoded) {
  std::multimap<int64_t, Size, std::greater<>> by_samples;
  for (const auto& [bucket, samples] : plan.buckets()) by_samples.emplace(samples, bucket);
  for (const auto& [samples, bucket] : by_samples) {
    if (frequent_.size() < frequent_buckets) frequent_.emplace(bucket, std::min(samples, plan.memory.micro_batch));
  }
}

// Each rank has a run of the update's images, since neighbours mostly share a bucket.
std::vector<Draws> TrainStep::micro_batches_of(int64_t step, int64_t rank) const {
  const Draws draws = plan_.order.update(step);
  const int64_t ranks = plan_.world->place().ranks;
  const auto start = [&](int64_t of) { return draws.begin() + (of * std::ssize(draws) + ranks - 1) / ranks; };
  return plan_.order.micro_batches({start(rank), start(rank + 1)}, plan_.memory.micro_batch);
}

// The host waits for the device once, at the end, to see whether the update is finite.
TrainStep::Gradients TrainStep::run_passes(int64_t step, double scale) {
  const World::Mesh& mesh = training_.mesh();
  const auto images = static_cast<double>(plan_.order.update(step).size());
  int64_t most_micro_batches = 0;
  for (int64_t rank = 0; rank < mesh.all.size(); ++rank)
    most_micro_batches = std::max(most_micro_batches, std::ssize(micro_batches_of(step, rank)));
  std::vector<Draws> micro_batches = micro_batches_of(step, mesh.all.rank());
  const std::vector<Draws> following =
      step < plan_.steps ? micro_batches_of(step + 1, mesh.all.rank()) : std::vector<Draws>();
  micro_batches.push_back(following.empty() ? Draws() : following[0]);

  Tensors losses{at::zeros({}, at::device(plan_.device.get()))};
  training_.find_gradients(most_micro_batches, [&] {
    for (size_t i = 0; i + 1 < micro_batches.size(); ++i, note_progress()) {
      const std::pair shape(plan_.manifest.images[micro_batches[i][0].image].bucket, micro_batches[i].size());
      typical_ &= !met_.insert(shape).second;
      const bool frequent = frequent_.contains(shape) && !kernel_by_kernel_;
      losses.push_back(training_.accumulate(prefetcher_.take(micro_batches[i], micro_batches[i + 1]), scale / images,
                                            {.frequent = frequent, .last = i + 2 == micro_batches.size()}));
    }
  });
  // Each tensor counts on one rank, so that all of them get the same norm to the bit.
  const auto counts = [&](const Trained& one) { return (one.shard ? mesh.replicas : mesh.all).rank() == 0; };
  const Tensor both = at::stack({at::stack(losses).sum(), training_.optimizer().squared_norm(counts)});
  mesh.all.sum(both)();
  const Tensor on_host = both.cpu();
  return {
      .loss = on_host[0].item<double>() / images, .norm = std::sqrt(on_host[1].item<double>()) / scale, .scale = scale};
}

// In fp16, an update whose gradients overflow is repeated at a lower scale, so no image is lost to the scaling.
TrainStep::Gradients TrainStep::find_scaled_gradients(int64_t step) {
  const bool scales = plan_.type == at::kHalf;
  for (double scale = scales ? counters_.loss_scale : 1;; training_.optimizer().drop_gradients()) {
    Gradients found;
    try {
      found = run_passes(step, scale);
    } catch (const Repeat&) {
      continue;
    }
    if (found.finite() && scales) {
      counters_.updates_at_scale =
          scale < counters_.loss_scale ? 0 : (counters_.updates_at_scale + 1) % steps_before_doubling;
      counters_.loss_scale = scale == counters_.loss_scale && counters_.updates_at_scale == 0 ? 2 * scale : scale;
    }
    if (found.finite() || !std::isfinite(found.loss) || scale <= 1) return found;
    scale /= 2;
  }
}

// Attention's libraries have faults that give NaN for some sizes and values, so such an update gets a second opinion.
TrainStep::Gradients TrainStep::find_gradients(int64_t step) {
  kernel_by_kernel_ = awaits_every_kernel();
  typical_ = !kernel_by_kernel_;
  const Gradients first = find_scaled_gradients(step);
  if (first.finite()) return first;
  const std::string doubted = set_kernel_aside(ops::Attention::name);
  if (plan_.world->least(doubted.empty() ? 1 : 0) == 1) return first;

  kernel_by_kernel_ = true;
  typical_ = false;
  training_.optimizer().drop_gradients();
  auto restore = c10::make_scope_exit([&] { take_kernel_back(doubted); });
  const Gradients second = find_scaled_gradients(step);
  if (!second.finite() || doubted.empty()) return second;
  restore.release();
  training_.renew_runner();
  fast_path::failed(doubted, concat("Step ", step, " is not finite with the ", doubted,
                                    ", but it is with the next version, which runs from now on."));
  return second;
}

void TrainStep::apply(const Gradients& found, Rates rates) {
  const double most = plan_.config.train.max_grad_norm;
  // Decay alone is not training, and neither is a step so small that it is rounded away.
  const bool watches = !counters_.moved && found.norm > 0;
  const std::string before = watches ? glimpse(training_.optimizer()) : "";
  training_.optimizer().step((most > 0 ? std::min(1.0, most / (found.norm + 1e-6)) : 1) / found.scale, rates,
                             counters_);
  training_.limit_adapter_norms();
  if (watches) {
    plan_.device.synchronize();
    counters_.moved = plan_.world->least(glimpse(training_.optimizer()) == before ? 1 : 0) == 0;
  }
  counters_.skipped_in_a_row = 0;
}

void TrainStep::skip(int64_t step, const Gradients& found, const std::vector<std::string>& images) {
  training_.optimizer().drop_gradients();
  require_intact_mappings();
  const std::string what = concat("Step ", step, " gave a loss of ", found.loss, " and a gradient norm of ", found.norm,
                                  " (on ", join_some(images, 3), ")");
  if (counters_.skipped_in_a_row + 1 >= longest_streak) {
    fail(what, ". That is ", longest_streak, " in a row that are not finite. Lower optimizer.lr, ",
         plan_.type == at::kHalf ? "use another train.precision than fp16, " : "", "and check the model's weights.");
  }
  ++counters_.skipped_in_a_row;
  ++counters_.skipped;
  if (plan_.world->leads()) log::warn(concat(what, ", so it is skipped (", counters_.skipped, " so far)."));
}

Json TrainStep::run(int64_t step, const std::function<void()>& about_to_step) {
  const Stopwatch watch;
  note_activity(concat("in update ", step));
  plan_.device.restart_peak();
  std::vector<std::string> images;
  for (const Draw& draw : plan_.order.update(step)) images.push_back(plan_.manifest.images[draw.image].path);

  const Gradients found = find_gradients(step);
  const Rates rates{.denoiser = plan_.rate(step), .text_encoders = plan_.text_encoder_rate(step)};
  if (found.finite()) {
    // If the step's memory is not there, that must show while the update can still be repeated.
    plan_.world->together([&] {
      require_intact_mappings();
      at::empty({plan_.forecast.step_bytes}, at::device(plan_.device.get()).dtype(at::kByte)).reset();
    });
    about_to_step();
    apply(found, rates);
  } else {
    plan_.world->together([&] { skip(step, found, images); });
  }
  plan_.device.synchronize();

  Json line{{"step", step},
            {"epoch", plan_.order.epoch(step)},
            {"loss", found.loss},
            {"lr", rates.denoiser},
            {"grad_norm", found.norm},
            {"seconds", watch.seconds()},
            {"peak_bytes", plan_.device.peak_bytes()},
            {"samples", images}};
  if (plan_.device.get().is_cuda()) line["reserved_bytes"] = plan_.device.peak_reserved_bytes();
  if (!found.finite()) line["skipped"] = true;
  if (plan_.type == at::kHalf) line["loss_scale"] = found.scale;
  if (!counters_.optimizer.empty()) line["optimizer"] = counters_.optimizer;
  return line;
}

}  // namespace gesso
