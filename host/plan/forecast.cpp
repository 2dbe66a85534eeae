#include "plan/forecast.h"

#include <ATen/ceil_div.h>
#include <c10/util/ScopeExit.h>
#include <gesso/runtime/meta_trace.h>
#include <gesso/runtime/op_table.h>
#include <torch/csrc/autograd/graph_task.h>

#include "cache/encoding.h"
#include "memory/gpu_allocator.h"
#include "memory/tiles.h"
#include "memory/transfer.h"
#include "plan/allocator_model.h"
#include "step/sampling.h"
#include "step/training_model.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr int64_t two_pages = 40 << 20;

/// A kernel that fails here will fail its trial too, so the trace follows the version that will run in its place.
std::vector<Kernel> yielding_on_failure(std::vector<Kernel> kernels) {
  for (Kernel& kernel : kernels) {
    kernel.fast = [fast = kernel.fast](const void* op) {
      try {
        return fast(op);
      } catch (const std::exception& error) {
        fast_path::forbid_fallback("a kernel fails in the plan's trace with " + first_line(error));
        return Tensor();
      }
    };
  }
  return kernels;
}

int64_t bytes_of_all(const TensorMap& tensors) {
  int64_t total = 0;
  for (const auto& [name, tensor] : tensors) total += static_cast<int64_t>(tensor.nbytes());
  return total;
}

/// The bucket whose micro-batch has the most pixels, and the images in that micro-batch.
std::pair<Size, int64_t> fullest_micro_batch(const Plan& plan, int64_t micro_batch) {
  std::pair<Size, int64_t> fullest;
  for (const auto& [bucket, samples] : plan.data.buckets()) {
    const int64_t images = std::min({micro_batch, plan.images_per_rank(), samples});
    if (bucket.area() * images > fullest.first.area() * fullest.second) fullest = {bucket, images};
  }
  return fullest;
}

/// Null for a CPU.
std::shared_ptr<AllocatorModel> allocator_for(const Plan& plan) {
  return plan.execution.on_gpu() ? std::make_shared<AllocatorModel>(gpu_allocator::expands()) : nullptr;
}

TracedGpu traced_on(const std::shared_ptr<AllocatorModel>& allocator, const Plan& plan) {
  if (!allocator) return {};
  return {.allocate =
              [allocator](int64_t bytes) {
                return std::shared_ptr<void>(
                    nullptr, [allocator, block = allocator->take(bytes)](void*) { allocator->give_back(block); });
              },
          .deterministic = plan.execution.deterministic};
}

/// cuBLAS keeps a workspace for each of the two threads that multiply, on each stream. A card that is not here may be
/// one of those that get the larger size.
int64_t cublas_bytes(const Plan& plan) {
  const int capability = plan.execution.platform().capability;
  return int64_t{capability > 0 && capability < 90 ? 2 * 10 : 2 * 34} << 20;
}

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

/// In `pass` every block is checkpointed, so those that backward reaches run again there.
double find_forward_only_blocks(const Network& network, const std::function<double()>& pass) {
  std::vector<BlockBody> bodies;
  for (const auto& block : network.blocks) {
    block->forward_only = true;
    block->body = [own = block.get(), body = bodies.emplace_back(block->body)](const Tensors& inputs) {
      own->forward_only &= torch::autograd::get_current_graph_task_id() < 0;
      return body(inputs);
    };
  }
  const auto restore = c10::make_scope_exit([&] {
    for (size_t i = 0; i < bodies.size(); ++i) network.blocks[i]->body = std::move(bodies[i]);
  });
  return pass();
}

/// In place of the cache: empty tensors of the shapes that it would give.
class ShapeSource final : public BatchSource {
 public:
  explicit ShapeSource(EncodedShapes shapes) : shapes_(std::move(shapes)) {}

  TensorMap latents(const Image& /*image*/, const Framing& /*framing*/) const override {
    const Tensor empty = at::empty(shapes_.latents, at::kMeta);
    return {{"mean", empty}, {"deviation", empty}};
  }

  TensorMap text(const std::string& /*words*/) const override {
    const OnHost host;
    TensorMap tensors;
    for (const auto& [name, described] : shapes_.text)
      tensors[name] = at::empty(described.first, at::device(at::kMeta).dtype(described.second));
    return tensors;
  }

 private:
  EncodedShapes shapes_;
};

class Tracer {
 public:
  Tracer(const Plan& plan, const OpenedModel& opened)
      : plan_(plan),
        opened_(opened),
        model_(opened.model()),
        world_(Place{.ranks = plan.execution.place.ranks}),
        kernels_(yielding_on_failure(
            plan.execution.strategy.component->kernels(plan.execution.platform(), plan.execution.strategy.options))),
        allocator_(allocator_for(plan)),
        trace_(traced_on(allocator_, plan)) {}

  Work work() {
    Work work;
    for (const TextEncoder* encoder : model_.text_encoders()) {
      const TensorMap outputs = is_trained(*encoder, plan_.config) ? TensorMap{{ids_name(*encoder), ids(*encoder, 1)}}
                                                                   : encode_text(*encoder, 1);
      for (const auto& [name, tensor] : outputs) work.shapes.text[name] = {tensor.sizes().vec(), tensor.scalar_type()};
    }
    work.shapes = with_text_rows(work.shapes, &TextRows::longest);
    const Size bucket = work.shapes.bucket = fullest_micro_batch(plan_, plan_.config.train.batch_size).first;
    work.shapes.latents = encode_image(bucket).sizes().vec();

    TrainingModel training(plan_.config, plan_.execution, opened_, world_, at::kMeta);
    note_sizes(training, work);
    const Batch batch = batch_of(work.shapes, 1);
    const auto trace_pass = [&](bool selective) {
      work.input_bytes = 0;
      for (const auto& block : opened_.network(Role::denoiser).blocks) {
        block->checkpointed = true;
        block->selective = selective;
        block->offload = [&](const Tensors& inputs) {
          for (const Tensor& input : inputs) work.input_bytes += static_cast<double>(input.nbytes());
          return Offloaded{.settle = [] {}, .give_back = [inputs] { return inputs; }};
        };
      }
      trace_.restart();
      const Tensor loss = training.forward(batch, plan_.config.objective.kind.options).sum;
      work.forward_flops = trace_.flops() / static_cast<double>(1 + evaluations_of(plan_.config));
      loss.backward();
      return trace_.flops() - work.forward_flops;
    };
    work.flops =
        find_forward_only_blocks(opened_.network(Role::denoiser), [&] { return trace_pass(/*selective=*/false); });
    work.attention_share = trace_.attention_flops() / trace_.flops();
    work.selective_flops = work.forward_flops - (work.flops - trace_pass(/*selective=*/true));
    return work;
  }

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
    encode_image(std::ranges::max(plan_.data.manifest.images, {}, [](const Image& image) {
                   return image.bucket.area();
                 }).bucket);
    note();
    return most;
  }

  Peaks training() {
    const auto [bucket, images] = fullest_micro_batch(plan_, plan_.execution.memory.micro_batch);
    EncodedShapes shapes = plan_.forecast.work.shapes;
    if (std::exchange(shapes.bucket, bucket) != bucket) shapes.latents = encode_image(bucket).sizes().vec();
    TrainingModel training(plan_.config, plan_.execution, opened_, world_, at::kMeta);
    const Phase resident = resident_split(training);
    Peaks result;
    trace_step(training, resident, shapes, images, result);

    restart();
    training.with_weights(plan_.config.train.ema_decay > 0 ? Weights::ema : Weights::plain, [] {});
    result.saving = peak(resident);
    result.saving.host.activations += 2 * largest_trained_;
    if (!plan_.data.prompts.empty()) result.sampling = trace_sampling(training, resident);
    if (plan_.execution.traits.fixes_addresses) add_pool(result);
    return result;
  }

 private:
  Tensor ids(const TextEncoder& encoder, int64_t count) const {
    const int64_t length =
        as_unpadded(encoder) != nullptr ? plan_.data.text_rows.at(encoder.folder()).most_ids : encoder.length();
    return at::empty({count, length}, at::device(at::kMeta).dtype(at::kLong));
  }

  EncodedShapes with_text_rows(EncodedShapes shapes, int64_t TextRows::* which) const {
    for (const TextEncoder* encoder : model_.text_encoders()) {
      for (auto& [name, described] : shapes.text) {
        if (as_unpadded(*encoder) == nullptr || !is_output_of(encoder->folder(), name)) continue;
        described.first[1] =
            at::round_up(plan_.data.text_rows.at(encoder->folder()).*which, as_unpadded(*encoder)->row_multiple());
      }
    }
    return shapes;
  }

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
      const size_t shapes = plan_.data.text_rows.empty() ? plan_.data.buckets().size()
                                                         : plan_.data.manifest.images.size() * plan_.data.variants;
      const auto graphs = static_cast<int64_t>(std::min(frequent_buckets, shapes));
      const int64_t inputs = (graphs + 1) * batch_bytes_;
      peaks.saving.device.activations += inputs;
      peaks.step.device.activations += inputs + peaks.optimizer_bytes;
      peaks.step.device.overhead += cublas_bytes(plan_) + two_pages;
    }
    if (!peaks.frees_pool) peaks.sampling = beside_pool(peaks.sampling);
  }

  /// A run, too, empties the allocator's cache between its phases.
  void restart(int64_t margin_percent = 3) {
    margin_percent_ = margin_percent;
    trace_.restart();
    if (!allocator_) return;
    allocator_->release_unused();
    held_at_start_ = allocator_->held_bytes();
  }

  TensorMap encode_text(const TextEncoder& encoder, int64_t count) {
    const at::NoGradGuard no_grad;
    restart();
    const auto loaded =
        load_encoder(opened_, encoder, encoder_placement(plan_.execution, Role::text_encoder, at::kMeta));
    weight_bytes_ = trace_.live_bytes();
    return encoder.encode(ids(encoder, count));
  }

  Tensor encode_image(Size size) {
    const at::NoGradGuard no_grad;
    restart();
    const Loaded loaded(opened_, opened_.network(Role::picture_encoder),
                        encoder_placement(plan_.execution, Role::picture_encoder, at::kMeta));
    weight_bytes_ = trace_.live_bytes();
    return encode_in_tiles(model_, at::empty({1, 3, size.height, size.width}, at::kMeta), plan_.execution.encode_tile)
        .mean;
  }

  void note_sizes(const TrainingModel& training, Work& work) const {
    work.trained_bytes = static_cast<double>(bytes_of_all(training.optimizer().values()));
    work.optimizer_bytes = static_cast<double>(bytes_of_all(training.optimizer().state()));
    for (const auto& [name, tensor] : training.optimizer().values()) work.parameters += tensor.numel();
    work.trained_tensors = std::ssize(training.optimizer().trained());
    work.ranks = ranks_of(opened_);
    for (const BlockState* block : outermost_blocks(opened_.network(Role::denoiser))) {
      for (const auto& weight : block->weights) {
        const auto values = static_cast<double>(c10::multiply_integers(weight->shape));
        work.block_values += values;
        if (!weight->packing || !plan_.config.is_frozen(Role::denoiser)) continue;
        work.packed_values += values;
        work.packed_bytes += static_cast<double>(frozen_bytes(*weight, plan_.execution.type));
      }
    }
    for (const auto& network : opened_.networks()) {
      for (const auto& weight : network->weights) {
        if (!weight->value.defined())
          work.encoder_bytes +=
              c10::multiply_integers(weight->shape) * static_cast<int64_t>(at::elementSize(plan_.execution.type));
      }
    }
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
      if (plan_.config.trainables[one.trainable].kind == Trainable::Kind::adapter)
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

  /// The scratch space inside ops leaves other gaps than the trace's, and in a step so does each bucket. So what
  /// comes and goes in a phase gets a share on top, and the pools' ends get two pages.
  int64_t overhead(const Split& split, int64_t held) const {
    const int64_t margin = (held - held_at_start_) * margin_percent_ / 100 + two_pages;
    return held - split.tensors() + margin + cublas_bytes(plan_);
  }

  /// All of the peak that `known` does not explain is activations.
  Phase peak(Phase known) const {
    known.device.activations = trace_.peak_bytes() - known.device.tensors();
    known.host.activations = trace_.peak_host_bytes() - known.host.tensors();
    if (allocator_) known.device.overhead = overhead(known.device, allocator_->held_bytes());
    return known;
  }

  /// Of so many images in that bucket.
  Batch batch_of(const EncodedShapes& shapes, int64_t images) const {
    const std::vector<Image>& all = plan_.data.manifest.images;
    const auto image = std::ranges::find(all, shapes.bucket, &Image::bucket);
    const ShapeSource source(shapes);
    const Draws draws(images, {.image = static_cast<size_t>(image - all.begin())});
    return BatchBuilder(plan_.config.objective, plan_.data, opened_, source).build(draws).to(at::kMeta);
  }

  void trace_step(TrainingModel& training, Phase resident, const EncodedShapes& shapes, int64_t images, Peaks& result) {
    // A later micro-batch starts with the gradients of the earlier ones.
    const bool accumulates = plan_.images_per_rank() > plan_.execution.memory.micro_batch ||
                             (plan_.data.buckets().size() > 1 && plan_.images_per_rank() > 1);
    if (accumulates) training.optimizer().pretend_gradients();
    restart(/*margin_percent=*/6);
    {  // the batch is gone before the optimizer runs
      const Batch batch = batch_of(shapes, images);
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

  Phase trace_sampling(const TrainingModel& training, const Phase& resident) {
    SampleJob job =
        std::ranges::max(plan_.data.prompts, {}, [](const SampleJob& candidate) { return candidate.size.area(); });
    job.steps = 1;
    const ShapeSource source(with_text_rows(plan_.forecast.work.shapes, &TextRows::longest_prompt));
    restart();
    training.with_weights(Weights::plain, [&] {
      const Tensor latents =
          sample_latents(model_, job, [&](const std::string& words) { return source.text(words); }, at::kMeta, [] {});
      training.release_weights();
      const Loaded loaded(opened_, opened_.network(Role::picture_decoder),
                          encoder_placement(plan_.execution, Role::picture_decoder, at::kMeta));
      decode_in_tiles(model_, latents, job.size.width, plan_.execution.decode_tile);
    });
    return peak(resident);
  }

  const Plan& plan_;
  const OpenedModel& opened_;
  const Model& model_;
  World world_;
  ActiveKernels kernels_;
  std::shared_ptr<AllocatorModel> allocator_;
  MetaTrace trace_;
  int64_t weight_bytes_ = 0;  ///< of the encoder that ran last
  int64_t largest_trained_ = 0, batch_bytes_ = 0;
  int64_t held_at_start_ = 0, margin_percent_ = 0;  ///< of the phase
};

}  // namespace

Work trace_work(const Plan& plan, const OpenedModel& opened) { return Tracer(plan, opened).work(); }
Phase trace_encoding(const Plan& plan, const OpenedModel& opened) { return Tracer(plan, opened).encoding(); }
Peaks trace_training(const Plan& plan, const OpenedModel& opened) {
  note_progress();
  return Tracer(plan, opened).training();
}

}  // namespace gesso
