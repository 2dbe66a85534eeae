#include "plan/run_time.h"

#include "plan/disk.h"
#include "plan/forecast.h"
#include "step/objective_pass.h"

namespace gesso {
namespace {

/// Bytes in a second, of weights that are loaded and of what Gesso writes and syncs; and the seconds for each such
/// file.
constexpr double loading_rate = 1.5e9;
constexpr double writing_rate = 5e8;
constexpr double file_seconds = 0.005;
/// Pixels in a second, of a JPEG that is read and of a PNG that is written.
constexpr double decoding_rate = 1e8;
constexpr double compressing_rate = 1e7;

double count(int64_t number) { return static_cast<double>(number); }

double starting_seconds(const Plan& plan, const OpenedModel& opened) {
  const double libraries = plan.execution.on_gpu() ? 10 : 0.6;
  double values = 0;
  for (const auto& weight : opened.network(Role::denoiser).weights)
    values += count(c10::multiply_integers(weight->shape));
  return libraries + values * static_cast<double>(at::elementSize(plan.execution.type)) / loading_rate;
}

double encoding_seconds(const Plan& plan, const StepTime& time, double correction) {
  const Work& work = plan.forecast.work;
  const CacheEntries entries = cache_entries(plan);
  const double growth = count(entries.pixels) / count(entries.images) / count(work.shapes.bucket.area());
  const double image = std::max(correction * time.encoders(growth * work.image_encoding),
                                count(entries.original_pixels) / count(entries.images) / decoding_rate);
  const double swapping =
      plan.execution.swap_encoders
          ? count(work.encoder_bytes) / plan.forecast.pace.speeds.bus_bytes / count(plan.execution.captions_at_a_time())
          : 0;
  const double text =
      plan.data.caches_text ? correction * time.encoders(work.text_encoding) + swapping + file_seconds : 0;
  const double drawn = count(plan.schedule.steps) * count(plan.data.images_per_step());
  const auto made = [&](int64_t all) { return plan.config.cache_on_demand ? std::min(count(all), drawn) : count(all); };
  const double work_seconds = made(entries.images) * (image + file_seconds) +
                              (made(entries.texts) + count(std::ssize(plan.data.prompts))) * text;
  return count(work.encoder_bytes) / loading_rate + work_seconds / count(plan.execution.place.ranks);
}

/// Of one round.
double validation_seconds(const Plan& plan, const StepTime& time) {
  constexpr double timesteps = 4;
  const Work& work = plan.forecast.work;
  const Load loss = count(1 + evaluations_of(plan.config)) * work.forward;
  double seconds = 0;
  for (const Image& image : plan.data.manifest.images) {
    if (image.repeats == 0) seconds += timesteps * time.inference(loss, work.pixels, image.pixels());
  }
  return seconds / count(plan.execution.place.ranks);
}

/// Of one round, on the rank that has most to draw.
double sampling_seconds(const Plan& plan, const StepTime& time) {
  const Peaks& peaks = plan.forecast.peaks;
  if (peaks.sample_pixels == 0) return 0;
  const int64_t traced_area = std::ranges::max(plan.data.prompts, {}, pixels_of).size.area();
  std::vector<double> of_ranks(plan.execution.place.ranks);
  for (size_t i = 0; const SampleJob& job : plan.data.prompts) {
    of_ranks[i++ % of_ranks.size()] +=
        count(job.steps) * time.inference(peaks.sampler_step, peaks.sample_pixels, pixels_of(job)) +
        count(job.size.area()) * (time.encoders(peaks.decoding) / count(traced_area) + 1 / compressing_rate) +
        file_seconds;
  }
  return std::ranges::max(of_ranks);
}

double saving_seconds(const Plan& plan) {
  constexpr double files = 4;
  const Config::Output& output = plan.config.output;
  const double checkpoint = count(checkpoint_bytes(plan)) / count(plan.execution.sharding.ranks);
  const double written = checkpoint / writing_rate + files * file_seconds;
  const double midway = plan.execution.save_in_background ? checkpoint / plan.forecast.pace.speeds.bus_bytes : written;
  return written + count(times_due(plan, output.save_every) - 1) * midway +
         count(times_due(plan, output.export_every)) *
             (count(export_bytes(plan)) / writing_rate + files * file_seconds);
}

}  // namespace

RunTime run_time(const Plan& plan, const OpenedModel& opened) {
  const Config& config = plan.config;
  const StepTime time(plan, opened.network(Role::denoiser));
  const double calculated = time.mean_step();
  const double correction = plan.forecast.pace.correction(calculated);
  const int64_t validations = times_due(plan, config.train.validate_every.value_or(config.output.export_every));
  return {.measured = !plan.forecast.pace.runs.empty(),
          .step = correction * calculated,
          .starting = starting_seconds(plan, opened),
          .encoding = encoding_seconds(plan, time, correction),
          .steps = count(plan.schedule.steps) * correction * calculated,
          .validation = count(validations) * correction * validation_seconds(plan, time),
          .sampling = count(sample_rounds(plan)) * correction * sampling_seconds(plan, time),
          .saving = saving_seconds(plan)};
}

}  // namespace gesso
