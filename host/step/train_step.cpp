#include "step/train_step.h"

#include <c10/util/ScopeExit.h>
#include <gesso/fast_path.h>
#include <gesso/log.h>
#include <gesso/runtime/on_host.h>
#include <gesso/runtime/op_table.h>

#include "files/changes.h"
#include "files/digest.h"
#include "files/safetensors.h"
#include "memory/transfer.h"
#include "util/progress.h"
#include "util/signals.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr int64_t longest_streak = 3;
constexpr int64_t steps_before_doubling = 2000;

/// A digest of the first values of each tensor in training.
std::string glimpse(const OptimizerState& optimizer) {
  const OnHost host;
  Digest sum;
  for (const Trained& one : optimizer.trained())
    sum.add(bytes_of(one.value.as_strided({std::min<int64_t>(one.value.numel(), 4096)}, {1}).cpu()));
  return sum.hex();
}

std::string shapes_of(const Batch& batch) {
  std::string shapes;
  for (const auto& [name, tensor] : batch.tensors) shapes += concat(tensor.sizes());
  return shapes;
}

}  // namespace

TrainStep::TrainStep(TrainingModel& model, const BatchBuilder& builder, const RunSchedule& schedule,
                     int64_t optimizer_bytes, Counters& counters)
    : model_(model),
      execution_(model.execution()),
      world_(model.world()),
      builder_(builder),
      data_(builder.data()),
      schedule_(schedule),
      optimizer_bytes_(optimizer_bytes),
      counters_(counters),
      metric_names_(objective_traits(model.config()).metrics),
      prefetcher_(builder, execution_.device.get()) {
  std::multimap<int64_t, Size, std::greater<>> by_samples;
  for (const auto& [bucket, samples] : data_.buckets()) by_samples.emplace(samples, bucket);
  for (const auto& [samples, bucket] : by_samples) {
    if (frequent_.size() < frequent_buckets)
      frequent_.emplace(bucket, std::min(samples, execution_.memory.micro_batch));
  }
}

Json TrainStep::run(int64_t step, const std::function<void(bool)>& changing) {
  const Stopwatch watch;
  note_activity(concat("in step ", step));
  execution_.device.restart_peak();
  Attempt attempt{.scale = first_scale(), .kernel_by_kernel = awaits_every_kernel()};
  const auto end_doubt = c10::make_scope_exit([&] { attempt.doubted ? take_kernel_back(*attempt.doubted) : void(); });
  typical_ = true;

  if (!counters_.moved && unmoved_.empty()) unmoved_ = glimpse(model_.optimizer());
  Gradients found = try_step(step, attempt, changing);
  while (tries_again(step, found, attempt)) {
    model_.optimizer().drop_gradients();
    found = try_step(step, attempt, changing);
  }
  found.finite() ? note_applied(step, found) : world_.together([&] { skip(step, found); });
  return metrics(step, found, attempt.scale, watch.seconds());
}

std::vector<double> TrainStep::rates_at(int64_t step) const {
  std::vector<double> rates;
  std::ranges::transform(model_.config().trainables, std::back_inserter(rates),
                         [&](const Trainable& one) { return schedule_.rate(step, one); });
  return rates;
}

// The host waits once, to see whether the step is finite. Where it can, it has queued the optimizer by then.
TrainStep::Gradients TrainStep::try_step(int64_t step, const Attempt& attempt,
                                         const std::function<void(bool)>& changing) {
  const Tensor totals = accumulate_gradients(step, attempt);
  if (!totals.defined()) return {.void_by_kernel = true};
  const std::function<Tensor()> read_totals = read_later(totals);
  // If the optimizer's memory is not there, that must show while the step can still be repeated.
  world_.together([&] {
    require_intact_mappings();
    at::empty({optimizer_bytes_}, at::device(execution_.device.get()).dtype(at::kByte)).reset();
  });
  const Config& config = model_.config();
  const std::vector<double> rates = rates_at(step);
  const auto limit = [](double setting) { return setting > 0 ? setting : INFINITY; };
  const double most = limit(config.train.max_grad_norm);

  OptimizerState& optimizer = model_.optimizer();
  changing(true);
  if (optimizer.can_step_ahead())
    optimizer.step_ahead({totals.slice(0, 0, 2), 1 / attempt.scale, most, limit(config.train.max_grad_value)}, rates,
                         counters_);
  Tensor on_host;
  world_.together([&] { on_host = read_totals(); });  // a collective that was aborted ends the wait too
  Gradients found{.loss = on_host[0].item<double>() / static_cast<double>(data_.order.draws_of(step).size()),
                  .norm = std::sqrt(on_host[1].item<double>()) / attempt.scale};
  for (int64_t i = 2; i < on_host.size(0); ++i) found.metrics.push_back(on_host[i].item<double>() / attempt.scale);
  if (!found.finite()) {
    changing(false);
  } else if (optimizer.can_step_ahead()) {
    optimizer.finish_step(counters_);
  } else {
    optimizer.step(std::min(1.0, most / (found.norm + 1e-6)) / attempt.scale, rates, counters_);
  }
  return found;
}

Tensor TrainStep::accumulate_gradients(int64_t step, const Attempt& attempt) {
  const World::Mesh& mesh = model_.mesh();
  const auto images = static_cast<double>(data_.order.draws_of(step).size());
  int64_t most = 0;
  for (int64_t rank = 0; rank < mesh.all.size(); ++rank)
    most = std::max(most, std::ssize(micro_batches_of(step, rank)));
  std::vector<Draws> own = micro_batches_of(step, mesh.all.rank());
  const std::vector<Draws> following = micro_batches_of(step + 1, mesh.all.rank());
  own.push_back(following.empty() ? Draws() : following[0]);

  const Tensor& metrics = model_.metric_sums();
  if (metrics.defined()) metrics.zero_();
  Tensors losses;
  try {
    world_.together([&] {
      try {
        for (size_t i = 0; i + 1 < own.size(); ++i, note_progress()) {
          const Batch batch = prefetcher_.take(own[i], own[i + 1]);
          const std::string shapes = shapes_of(batch);
          typical_ &= !met_.insert(shapes).second && !attempt.kernel_by_kernel;
          const TrainingModel::Turn turn{.frequent = is_frequent(own[i], shapes) && !attempt.kernel_by_kernel,
                                         .last = i + 2 == own.size()};
          losses.push_back(model_.forward_backward(batch, attempt.scale / images, turn));
        }
        model_.reduce_gradients(most);
      } catch (const std::exception& error) {
        rejoin_ranks(error, most);
        throw;
      }
    });
  } catch (const Repeat&) {
    return {};
  }
  if (losses.empty()) losses.push_back(at::zeros({}, at::device(execution_.device.get())));
  const Tensor loss = losses.size() == 1 ? losses[0] : at::stack(losses).sum();
  // Each tensor counts on one rank, so that all of them get the same norm to the bit.
  const auto counts = [&](const Trained& one) { return (one.shard ? mesh.replicas : mesh.all).rank() == 0; };
  Tensor all = at::stack({loss.to(at::kFloat), model_.optimizer().squared_norm(counts)});
  if (metrics.defined()) all = at::cat({all, metrics});
  mesh.all.sum(all)();
  return all;
}

// Where captions keep their own lengths, a bucket has several shapes. The first to come are likely the commonest.
bool TrainStep::is_frequent(const Draws& draws, const std::string& shapes) {
  if (!frequent_.contains({data_.image(draws[0]).bucket, draws.size()})) return false;
  if (frequent_shapes_.size() < frequent_buckets) frequent_shapes_.insert(shapes);
  return frequent_shapes_.contains(shapes);
}

// Each rank has a run of the step's images, since neighbours mostly share a bucket.
std::vector<Draws> TrainStep::micro_batches_of(int64_t step, int64_t rank) const {
  if (step > schedule_.steps) return {};
  const Draws draws = data_.order.draws_of(step);
  const int64_t ranks = world_.place().ranks;
  const auto start = [&](int64_t of) { return draws.begin() + (of * std::ssize(draws) + ranks - 1) / ranks; };
  return data_.order.micro_batches({start(rank), start(rank + 1)}, execution_.memory.micro_batch);
}

// The other ranks go on with the step's collectives, and would wait for this one for ever.
void TrainStep::rejoin_ranks(const std::exception& error, int64_t most_micro_batches) {
  if (world_.alone() || ends_the_device(error)) return;
  try {
    model_.optimizer().drop_gradients();
    model_.reduce_gradients(most_micro_batches);
  } catch (const std::exception& again) {
    model_.mesh().all.end_run(again);
  }
}

bool TrainStep::tries_again(int64_t step, const Gradients& found, Attempt& attempt) {
  if (found.void_by_kernel) return true;
  if (found.finite()) {
    note_working_scale(attempt.scale);
    if (const std::string faulty = std::exchange(attempt.doubted, std::nullopt).value_or(""); !faulty.empty()) {
      model_.renew_runner();
      fast_path::failed(faulty, concat("Step ", step, " is not finite with the ", faulty,
                                       ", but it is with the next version, which runs from now on."));
    }
    return false;
  }
  // In fp16, gradients that overflow are sought at a lower scale, so no image is lost to the scaling.
  if (std::isfinite(found.loss) && attempt.scale > 1) {
    attempt.scale /= 2;
    return true;
  }
  // Attention's libraries have faults that give NaN for some sizes and values, so the step gets a second opinion.
  if (attempt.doubted) return false;
  const std::string doubted = set_kernel_aside(ops::Attention::name);
  if (world_.least(doubted.empty() ? 1 : 0) == 1) return false;
  attempt = {.scale = first_scale(), .kernel_by_kernel = true, .doubted = doubted};
  return true;
}

void TrainStep::note_working_scale(double scale) {
  if (execution_.type != at::kHalf) return;
  counters_.updates_at_scale =
      scale < counters_.loss_scale ? 0 : (counters_.updates_at_scale + 1) % steps_before_doubling;
  counters_.loss_scale = scale == counters_.loss_scale && counters_.updates_at_scale == 0 ? 2 * scale : scale;
}

void TrainStep::note_applied(int64_t step, const Gradients& found) {
  model_.limit_norms(rates_at(step));
  // The host may read what the optimizer has sent to RAM.
  if (execution_.memory.optimizer_on_host || model_.config().train.ema_on_host) execution_.device.synchronize();
  // Decay alone is not training, and neither is a step so small that it is rounded away.
  if (!counters_.moved && found.norm > 0)
    counters_.moved = world_.least(glimpse(model_.optimizer()) == unmoved_ ? 1 : 0) == 0;
  counters_.skipped_in_a_row = 0;
}

void TrainStep::skip(int64_t step, const Gradients& found) {
  model_.optimizer().drop_gradients();
  require_intact_mappings();
  const std::string what = concat("Step ", step, " gave a loss of ", found.loss, " and a gradient norm of ", found.norm,
                                  " (on ", join_some(paths_of(step), 3), ")");
  if (counters_.skipped_in_a_row + 1 >= longest_streak) {
    fail(what, ". That is ", longest_streak, " in a row that are not finite. Lower optimizer.lr, ",
         execution_.type == at::kHalf ? "use another train.precision than fp16, " : "",
         "and check the model's weights.");
  }
  ++counters_.skipped_in_a_row;
  ++counters_.skipped;
  if (world_.leads()) log::warn(concat(what, ", so it is skipped (", counters_.skipped, " so far)."));
}

std::vector<std::string> TrainStep::paths_of(int64_t step) const {
  std::vector<std::string> paths;
  for (const Draw& draw : data_.order.draws_of(step)) paths.push_back(data_.image(draw).path);
  return paths;
}

Json TrainStep::metrics(int64_t step, const Gradients& found, double scale, double seconds) const {
  Json line{{"step", step},
            {"epoch", data_.order.epoch(step)},
            {"loss", found.loss},
            {"lr", schedule_.rate(step)},
            {"grad_norm", found.norm},
            {"seconds", seconds},
            {"peak_bytes", execution_.device.peak_bytes()},
            {"samples", paths_of(step)}};
  for (size_t i = 0; i < found.metrics.size(); ++i) line["objective"][metric_names_[i]] = found.metrics[i];
  if (execution_.on_gpu()) line["reserved_bytes"] = execution_.device.peak_reserved_bytes();
  if (!found.finite()) line["skipped"] = true;
  if (execution_.type == at::kHalf) line["loss_scale"] = scale;
  if (!counters_.optimizer.empty()) line["optimizer"] = counters_.optimizer;
  return line;
}

std::optional<double> TrainStep::validation_loss() const {
  constexpr int tries = 4;
  const at::NoGradGuard no_grad;
  const at::Device device = execution_.device.get();
  Tensors losses{at::zeros({}, at::device(device))};
  int64_t number = 0;
  for (size_t i = 0; i < data_.manifest.images.size(); ++i) {
    for (int turn = 0; data_.manifest.images[i].repeats == 0 && turn < tries; ++turn, ++number) {
      if (!world_.all().takes(number)) continue;
      if (stop_requested()) return std::nullopt;
      const Batch batch = builder_.build({{.image = i, .position = number, .quantile = (turn + 0.5) / tries}});
      losses.push_back(model_.forward(batch.to(device), builder_.validation_options()).sum);
      note_progress();
    }
  }
  return at::stack(losses).sum().item<double>() / static_cast<double>(number);
}

}  // namespace gesso
