#include "plan/step_time.h"

namespace gesso {
namespace {

/// A tensor is written once, and read about twice.
constexpr double crossings_of_a_tensor = 3;

/// The host's seconds for each tensor that it makes, and a GPU's for starting and draining the kernel that fills it.
constexpr double cpu_dispatch = 12e-6;
constexpr double gpu_dispatch = 20e-6;
constexpr double gpu_launch = 8e-6;

}  // namespace

StepTime::StepTime(const Plan& plan, const Network& denoiser) : StepTime(plan, denoiser, plan.execution.memory) {}

StepTime::StepTime(const Plan& plan, const Network& denoiser, const MemorySettings& settings)
    : plan_(plan),
      settings_(settings),
      speeds_(plan.forecast.pace.speeds),
      bytes_(block_bytes(plan, denoiser, settings)),
      blocks_(static_cast<double>(std::max<size_t>(1, denoiser.blocks.size()))),
      product_flops_(plan.execution.traits.frozen_format.empty() ? speeds_.flops : speeds_.eight_bit_flops) {
  if (settings.quantize == "none") bytes_.widened = 0;  // the trace has seen that of a quantised file
  // Files that the system can keep in RAM are not read again, but they still pass through a staging buffer.
  if (plan.execution.on_gpu() && bytes_.swapped < static_cast<double>(plan.execution.budgets.host.value_or(INT64_MAX)))
    speeds_.disk_bytes = std::min(speeds_.bus_bytes, nominal_speeds(at::kCPU).memory_bytes);
  double mean = 0;
  double longest = 0;
  for (const auto& [folder, rows] : plan.data.text_rows) {
    mean += rows.mean;
    longest += static_cast<double>(rows.longest);
  }
  if (longest > 0 && settings.micro_batch == 1) text_length_ = std::min(1.0, mean / longest);
}

StepTime StepTime::with_8_bit_products(double flops) const {
  StepTime other = *this;
  other.product_flops_ = flops;
  other.bytes_.widened = 0;
  return other;
}

Load StepTime::grown(const Load& load, double growth) const {
  const Work& work = plan_.forecast.work;
  const double tokens = std::lerp(growth, text_length_, work.text_share);
  Load result = tokens * load;
  result.attention = load.attention * std::pow(std::lerp(growth, text_length_, work.text_share_in_attention), 2);
  result.tensors = load.tensors;
  return result;
}

double StepTime::arithmetic(const Load& load, double product_flops, double convolution_flops) const {
  return load.products / product_flops + load.convolutions / convolution_flops +
         load.attention / speeds_.attention_flops + crossings_of_a_tensor * load.bytes / speeds_.memory_bytes;
}

// Unlike the VAE's, its convolutions have many filters for few pixels, and so get less of the rate.
double StepTime::in_denoiser(const Load& load) const { return arithmetic(load, product_flops_, 0.78 * speeds_.flops); }

// A GPU's host runs ahead of it, so the slower of the two decides.
double StepTime::launched(double seconds, double launches, bool replayed) const {
  if (!plan_.execution.on_gpu()) return seconds + launches * cpu_dispatch;
  return std::max(seconds + launches * gpu_launch, replayed ? 0 : launches * gpu_dispatch);
}

double StepTime::step(double images, double pixels) const {
  const Work& work = plan_.forecast.work;
  const auto ranks = static_cast<double>(plan_.execution.place.ranks);
  const double own_images = std::ceil(images / ranks);
  const double micro_batches = std::ceil(own_images / static_cast<double>(settings_.micro_batch));

  // A selective block makes all its tensors again, but repeats only some products.
  const double selective = static_cast<double>(settings_.selective) / blocks_;
  const Load selectively{
      .products = work.selective_flops, .bytes = work.forward.bytes, .tensors = work.forward.tensors};
  const double wholly = static_cast<double>(settings_.checkpointed) / blocks_ - selective;
  const Load image =
      grown(work.pass + wholly * work.forward + selective * selectively, pixels / static_cast<double>(work.pixels));

  Transfers moving = transfers(plan_, settings_, bytes_, blocks_, speeds_, own_images);
  if (!plan_.execution.sharded()) moving.beside += 2 * (1 - 1 / ranks) * work.trained_bytes / speeds_.peer_bytes;
  const double computing = launched(own_images * in_denoiser(image) + moving.reading, micro_batches * image.tensors,
                                    plan_.execution.traits.fixes_addresses);

  // The optimizer reads and writes the values and its state, and the gradients are cleared, summed and read.
  const Load& optimizer = plan_.forecast.peaks.optimizer;
  const double stepping = (arithmetic(optimizer, speeds_.flops, speeds_.flops) +
                           (5 * work.trained_bytes + 2 * work.optimizer_bytes) / speeds_.memory_bytes) /
                          static_cast<double>(plan_.execution.sharding.ranks);
  return moving.step_with(computing, plan_.execution.on_gpu()) + launched(stepping, optimizer.tensors, false);
}

// A step ends with its epoch, so the last one may be short.
double StepTime::mean_step(std::optional<int64_t> resolution) const {
  std::map<int64_t, int64_t> by_pixels;
  for (const Image& image : plan_.data.manifest.images) {
    const int64_t pixels = image.pixels();
    by_pixels[resolution ? pixels * *resolution * *resolution / image.bucket.area() : pixels] += image.repeats;
  }
  const int64_t steps = std::min(plan_.schedule.steps, plan_.schedule.steps_per_epoch);
  const int64_t full = plan_.data.images_per_step();
  const int64_t last = std::min(full, plan_.data.order.samples() - (steps - 1) * full);
  double seconds = 0;
  double samples = 0;
  for (const auto& [pixels, count] : by_pixels) {
    const auto of = [&, own = static_cast<double>(pixels)](int64_t images) {
      return step(static_cast<double>(images), own);
    };
    seconds += static_cast<double>(count) * std::lerp(of(full), of(last), 1 / static_cast<double>(steps));
    samples += static_cast<double>(count);
  }
  return seconds / samples;
}

double StepTime::inference(const Load& traced, int64_t traced_pixels, int64_t pixels) const {
  const Work& work = plan_.forecast.work;
  const auto forward_at = [&](int64_t size) {
    return grown(work.forward, static_cast<double>(size) / static_cast<double>(work.pixels));
  };
  // As many runs of the denoiser as the trace amounts to: two under CFG.
  const double runs = traced.flops() / forward_at(traced_pixels).flops();
  const double fetches = std::max(1.0, std::round(runs));
  const auto own = 1 / static_cast<double>(plan_.execution.sharding.ranks);
  const double source = streams_from_disk(plan_, settings_) ? speeds_.disk_bytes : speeds_.bus_bytes;
  const Transfers moving{
      .reading = fetches * (bytes_.stored + 2 * bytes_.widened) / speeds_.memory_bytes,
      .beside = fetches * (own * bytes_.swapped / source + (1 - own) * bytes_.stored / speeds_.peer_bytes)};
  const double computing = runs * in_denoiser(forward_at(pixels)) + moving.reading;
  return moving.step_with(launched(computing, traced.tensors, false), plan_.execution.on_gpu());
}

double StepTime::encoders(const Load& load) const {
  return launched(arithmetic(load, speeds_.encoder_flops, speeds_.encoder_flops), load.tensors, false);
}

}  // namespace gesso
