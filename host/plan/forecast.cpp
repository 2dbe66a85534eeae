// What each phase of a run takes of VRAM and of RAM.

#include "plan/forecast.h"

#include "cache/encoding.h"
#include "memory/gpu_allocator.h"
#include "memory/tiles.h"
#include "memory/transfer.h"
#include "plan/tracer.h"
#include "step/sampling.h"
#include "step/training_model.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

/// What the pinned copies of these blocks' weights take beyond their values.
int64_t pinned_rounding(const std::vector<BlockState*>& blocks) {
  int64_t rounding = 0;
  for (const BlockState* block : blocks) {
    for (const auto& weight : block->weights) {
      for (const Tensor& held : {weight->value, weight->scales}) {
        const auto bytes = held.defined() ? static_cast<int64_t>(held.nbytes()) : 0;
        rounding += bytes > 0 ? pinned_size(bytes) - bytes : 0;
      }
    }
  }
  return rounding;
}

class EncodingTracer : public Tracer {
 public:
  using Tracer::Tracer;

  Phase encoding() {
    Phase most;
    const auto note = [&] {
      const Phase phase = peak({.device = {.weights = weight_bytes_}});
      if (phase.device.total() > most.device.total()) most = phase;
    };
    for (const TextEncoder* encoder : model_.text_encoders()) {
      if (is_trained(*encoder, plan_.config)) continue;
      encode_text(*encoder, plan_.execution.captions_at_a_time());
      note();
    }
    encode_image(largest_image());
    note();
    return most;
  }

 private:
  Size largest_image() const {
    std::vector<Size> sizes;
    for (const Image& image : plan_.data.manifest.images) {
      sizes.push_back(image.bucket);
      std::ranges::copy(image.input_sizes(), std::back_inserter(sizes));
    }
    for (const SampleJob& job : plan_.data.prompts) std::ranges::copy(sizes_of(job.images), std::back_inserter(sizes));
    return std::ranges::max(sizes, {}, &Size::area);
  }
};

class TrainingTracer : public Tracer {
 public:
  using Tracer::Tracer;

  Peaks training() {
    const auto [image, images] = fullest_micro_batch(plan_.execution.memory.micro_batch);
    const Size bucket = image->bucket;
    EncodedShapes shapes = plan_.forecast.work.shapes;
    if (std::exchange(shapes.bucket, bucket) != bucket) shapes.latents = encode_image(bucket).sizes().vec();
    TrainingModel training(plan_.config, plan_.execution, opened_, world_, at::kMeta);
    const Phase resident = resident_split(training);
    Peaks result;
    trace_step(training, resident, *image, shapes, images, result);

    restart();
    training.with_weights(plan_.config.train.ema_decay > 0 ? Weights::ema : Weights::plain, [] {});
    result.saving = peak(resident);
    result.saving.host.activations += 2 * largest_trained_;
    if (!plan_.data.prompts.empty()) trace_sampling(training, resident, result);
    if (plan_.execution.traits.fixes_addresses) add_pool(result);
    return result;
  }

 private:
  /// The strategy's pool stays, beside whatever else runs. Without expandable segments it cannot be reused for another
  /// bucket's sizes, and so counts twice as well.
  void add_pool(Peaks& peaks) const {
    const Split pool = peaks.step.device;
    const auto beside_pool = [&](Phase phase) {
      phase.device.activations += phase.device.total() > 0 ? pool.activations : 0;
      phase.device.overhead += phase.device.total() > 0 ? pool.overhead : 0;
      return phase;
    };
    const auto fits = [&](const Phase& phase) {
      return plan_.execution.budgets.hold({beside_pool(phase).device.total()});
    };
    peaks.saving = beside_pool(peaks.saving);
    if (plan_.execution.strategy.component->extension(has_one_pool) == nullptr || !gpu_allocator::expands()) {
      peaks.step = beside_pool(peaks.step);
    } else {
      // Validation needs less than a step.
      peaks.frees_pool = !fits(peaks.sampling) || (plan_.data.validation_images() > 0 && !fits(peaks.step));
      // Each graph has inputs of its own.
      const size_t shapes = plan_.data.text_rows.empty() ? plan_.data.batch_shapes()
                                                         : plan_.data.manifest.images.size() * plan_.data.variants;
      const auto graphs = static_cast<int64_t>(std::min(frequent_buckets, shapes));
      const int64_t inputs = (graphs + 1) * batch_bytes_;
      peaks.saving.device.activations += inputs;
      peaks.step.device.activations += inputs + peaks.optimizer_bytes;
      peaks.step.device.overhead += cublas_bytes() + two_pages;
    }
    if (!peaks.frees_pool) peaks.sampling = beside_pool(peaks.sampling);
  }

  /// What stays between steps, with the gradients that a step adds to it.
  Phase resident_split(const TrainingModel& training) {
    Phase phase;
    int64_t rounding = 0;  // of pinned buffers
    const auto add = [&](int64_t Split::* part, bool on_host, const Tensor& tensor) {
      const auto bytes = static_cast<int64_t>(tensor.nbytes());
      Split& place = on_host ? phase.host : phase.device;
      place.*part += bytes;
      if (on_host) rounding += pinned_size(bytes) - bytes;
    };
    const bool offloaded = plan_.execution.memory.optimizer_on_host;
    for (const Trained& one : training.optimizer().trained()) {
      largest_trained_ = std::max(largest_trained_, static_cast<int64_t>(one.value.nbytes()));
      for (const auto& [name, tensor] : one.state) add(&Split::optimizer, offloaded, tensor);
      if (one.average.defined()) add(&Split::optimizer, one.average_on_host, one.average);
      if (plan_.config.trainables[one.trainable].kind != Trainable::Kind::weights)
        add(&Split::adapters, /*on_host=*/false, one.value);
      if (one.gradient.defined() || one.leaf.grad().defined()) add(&Split::gradients, offloaded, one.value);
    }
    const MemorySettings& memory = plan_.execution.memory;
    if (!memory.mapped) rounding += pinned_rounding(swapped_blocks(opened_.network(Role::denoiser), memory.swapped));
    phase.device.weights = trace_.live_bytes() - phase.device.tensors();
    if (phase.device.adapters > 0) {  // the rest is their copies
      phase.device.adapters += phase.device.weights - training.weight_bytes();
      phase.device.weights = training.weight_bytes();
    }
    phase.host.weights = trace_.live_host_bytes() - phase.host.tensors();
    if (allocator_ && keeps_state_on_host(plan_.config, plan_.execution))
      phase.host.overhead = pinned_for_batches + rounding;
    return phase;
  }

  void trace_step(TrainingModel& training, Phase resident, const Image& image, const EncodedShapes& shapes,
                  int64_t images, Peaks& result) {
    // A later micro-batch starts with the gradients of the earlier ones.
    const bool accumulates = plan_.images_per_rank() > plan_.execution.memory.micro_batch ||
                             (plan_.data.batch_shapes() > 1 && plan_.images_per_rank() > 1);
    if (accumulates) training.optimizer().pretend_gradients();
    restart(margin_for_varied_sizes);
    {  // the batch is gone before the optimizer runs
      const Batch batch = batch_of(image, shapes, images);
      batch_bytes_ = bytes_of_all(batch.tensors);
      training.forward_backward(batch, 1, {.last = true});
    }
    training.reduce_gradients(1);
    result.flops = trace_.flops() * static_cast<double>(plan_.data.images_per_step()) / static_cast<double>(images);
    const int64_t before_step = trace_.live_bytes();
    if (resident.device.gradients == 0) resident.device.gradients = before_step - resident.device.total();
    result.step = peak(resident);

    trace_.restart();
    std::optional<AllocatorModel> reserving = allocator_ ? std::optional(*allocator_) : std::nullopt;
    Counters counters;
    training.optimizer().step(1, std::vector<double>(plan_.config.trainables.size(), 1), counters);
    result.optimizer = traced_load();
    result.optimizer_bytes = trace_.peak_bytes() - before_step;
    Split stepping = peak(resident).device;
    if (reserving && result.optimizer_bytes > 0) {  // a run first takes the step's memory in one piece
      reserving->take(result.optimizer_bytes);
      stepping.overhead = std::max(stepping.overhead, overhead(stepping, reserving->held_bytes()));
    }
    Split& most = result.step.device;
    const int64_t total = std::max(most.total(), stepping.total());
    if (stepping.activations > most.activations) most = stepping;
    most.overhead += total - most.total();
  }

  void trace_sampling(const TrainingModel& training, const Phase& resident, Peaks& result) {
    SampleJob job = std::ranges::max(plan_.data.prompts, {}, pixels_of);
    result.sample_pixels = pixels_of(job);
    job.steps = 1;
    const EncodedShapes shapes = with_text_rows(plan_.forecast.work.shapes, &TextRows::longest_prompt);
    restart();
    training.with_weights(Weights::plain, [&] {
      const Tensor latents = sample_latents(model_, job, ShapeSource(shapes), at::kMeta, [] {});
      result.sampler_step = traced_load();
      training.release_weights();
      const Loaded loaded(opened_, opened_.network(Role::picture_decoder),
                          encoder_placement(plan_.execution, Role::picture_decoder, at::kMeta));
      const Load before = traced_load();
      decode_in_tiles(model_, latents, job.size.width, plan_.execution.decode_tile);
      result.decoding = traced_load() - before;
    });
    result.sampling = peak(resident);
  }

  int64_t largest_trained_ = 0, batch_bytes_ = 0;
};

}  // namespace

int64_t pixels_of(const SampleJob& job) {
  int64_t pixels = job.size.area();
  for (const Size size : sizes_of(job.images)) pixels += size.area();
  return pixels;
}

Phase trace_encoding(const Plan& plan, const OpenedModel& opened) { return EncodingTracer(plan, opened).encoding(); }
Peaks trace_training(const Plan& plan, const OpenedModel& opened) {
  note_progress();
  return TrainingTracer(plan, opened).training();
}

}  // namespace gesso
