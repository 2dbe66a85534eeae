#include "plan/device_pace.h"

#include <ATen/Parallel.h>
#include <gesso/runtime/fast_path_log.h>
#include <gesso/runtime/op_table.h>

#include "plan/cost.h"
#include "util/place.h"
#include "util/system.h"

namespace gesso {
namespace {

/// Among how many ranks the launcher will share this process's threads.
int64_t sharing_threads(const Plan& plan) {
  const bool has_its_own = meeting_from_environment() || !variable("OMP_NUM_THREADS").empty();
  return has_its_own ? 1 : std::min<int64_t>(plan.execution.place.local_ranks, at::get_num_threads());
}

/// The model is known by its shapes, so that its fine-tunes share a record, and no weight is read.
std::string key_of(const Plan& plan, const OpenedModel& opened) {
  const Execution& execution = plan.execution;
  const int64_t threads = execution.on_gpu() ? 0 : at::get_num_threads() / sharing_threads(plan);
  std::string key = concat(execution.device.name(), '\n', threads, ' ', name_of(execution.type), ' ',
                           execution.traits.frozen_format, ' ', plan.config.family.name);
  for (const auto& weight : opened.network(Role::denoiser).weights)
    key += concat(' ', c10::multiply_integers(weight->shape));
  return key;
}

/// Of a layer's product by the strategy's own kernel, which may be much faster than the library's. The layer grows
/// until it takes long enough to be timed.
double product_rate(const Execution& execution) {
  constexpr int64_t tokens = 512;
  constexpr int64_t widest = 4096;
  constexpr double long_enough = 0.008;
  const at::NoGradGuard no_grad;
  const fast_path::Unnoted no_part_of_the_run;
  const fs::path no_cache = "/dev/null";  // a plan writes nothing
  const ActiveKernels kernels(execution.strategy.component->kernels(execution.device.platform(execution.type, no_cache),
                                                                    execution.strategy.options));
  for (int64_t width = 256;; width *= 2) {
    const Tensor x = at::ones({tokens, width}, execution.compute());
    const Weight weight(
        std::make_shared<WeightState>(WeightState{.shape = {width, width},
                                                  .value = at::ones({width, width}, execution.compute()),
                                                  .compute_type = execution.type}));
    const double seconds = execution.device.seconds_for([&] { ops::run(ops::Linear{.x = x, .weight = weight}); });
    if (seconds >= long_enough || width == widest) return static_cast<double>(2 * tokens * width * width) / seconds;
  }
}

Speeds cpu_speeds(const Plan& plan) {
  constexpr double mostly_overhead = 5e9;  // FLOPs
  Speeds speeds = nominal_speeds(at::kCPU);
  if (plan.forecast.work.pass.flops() < mostly_overhead) return speeds;
  const double rate = product_rate(plan.execution) / static_cast<double>(sharing_threads(plan));
  // More cores bring more bandwidth, but not in proportion.
  speeds.memory_bytes *= 2 * std::sqrt(std::max(1.0, rate / speeds.flops));
  speeds.flops = speeds.eight_bit_flops = speeds.encoder_flops = rate;
  speeds.attention_flops = 0.6 * rate;
  return speeds;
}

Speeds gpu_speeds(const Plan& plan) {
  const Execution& execution = plan.execution;
  const Speeds nominal = nominal_speeds(at::kCUDA);
  const Card* card = execution.device.card();
  if (card == nullptr)
    return execution.device.present() && is_worth_timing(plan) ? try_measuring_gpu(plan).value_or(nominal) : nominal;
  Speeds speeds = card_speeds(*card, execution.type, execution.traits.frozen_format);
  // The slot may be slower than the card. The choice of memory settings has timed it, if it matters.
  if (const double timed = plan.forecast.speeds.bus_bytes; timed != nominal.bus_bytes)
    speeds.bus_bytes = std::min(speeds.bus_bytes, timed);
  return speeds;
}

}  // namespace

PaceRecord find_pace(const Plan& plan, const OpenedModel& opened) {
  const fs::path file = plan.execution.device.present() ? pace_file(key_of(plan, opened)) : fs::path();
  if (auto record = read_pace(file)) return std::move(*record);
  return {.file = file, .speeds = plan.execution.on_gpu() ? gpu_speeds(plan) : cpu_speeds(plan)};
}

}  // namespace gesso
