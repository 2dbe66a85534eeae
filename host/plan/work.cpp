// What one image costs a step, whatever the memory settings.

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "cache/encoding.h"
#include "plan/cost.h"
#include "plan/forecast.h"
#include "plan/tracer.h"
#include "step/training_model.h"

namespace gesso {
namespace {

/// In `pass` every block is checkpointed, so those that backward reaches run again there. Returns what that adds.
Load find_forward_only_blocks(const Network& network, const std::function<void()>& pass) {
  std::vector<BlockBody> bodies;
  Load repeated;
  for (const auto& block : network.blocks) {
    block->forward_only = true;
    block->body = [&repeated, own = block.get(), body = bodies.emplace_back(block->body)](const Tensors& inputs) {
      if (torch::autograd::get_current_graph_task_id() < 0) return body(inputs);
      own->forward_only = false;
      const Load others = repeated - traced_load();  // so that the blocks inside this one count once
      Tensors outputs = body(inputs);
      repeated = others + traced_load();
      return outputs;
    };
  }
  const auto restore = c10::make_scope_exit([&] {
    for (size_t i = 0; i < bodies.size(); ++i) network.blocks[i]->body = std::move(bodies[i]);
  });
  pass();
  return repeated;
}

class WorkTracer : public Tracer {
 public:
  using Tracer::Tracer;

  Work work() {
    Work work;
    for (const TextEncoder* encoder : model_.text_encoders()) {
      const bool trained = is_trained(*encoder, plan_.config);
      const TensorMap outputs = trained ? TensorMap{{ids_name(*encoder), ids(*encoder, 1)}} : encode_text(*encoder, 1);
      if (!trained) work.text_encoding = work.text_encoding + encoding_load();
      for (const auto& [name, tensor] : outputs) work.shapes.text[name] = {tensor.sizes().vec(), tensor.scalar_type()};
    }
    work.shapes = with_text_rows(work.shapes, &TextRows::longest);
    const Image& image = *fullest_micro_batch(plan_.config.train.batch_size).first;
    work.shapes.bucket = image.bucket;
    work.shapes.latents = encode_image(image.bucket).sizes().vec();
    work.image_encoding = encoding_load();
    work.pixels = image.pixels();

    TrainingModel training(plan_.config, plan_.execution, opened_, world_, at::kMeta);
    note_sizes(training, work);
    const Batch batch = batch_of(image, work.shapes, 1);
    const auto trace_pass = [&](bool selective) {
      work.input_bytes = 0;
      for (const auto& block : opened_.network(Role::denoiser).blocks) {
        block->checkpointed = true;
        block->selective = selective;
        block->offload = [&](const Tensors& inputs) {
          for (const Tensor& input : inputs)
            work.input_bytes += input.defined() ? static_cast<double>(input.nbytes()) : 0;
          return Offloaded{.settle = [] {}, .give_back = [inputs] { return inputs; }};
        };
      }
      trace_.restart();
      const Tensor loss = training.forward(batch, plan_.config.objective.kind.options).sum;
      work.forward = one_evaluation();
      loss.backward();
    };
    const Load repeated =
        find_forward_only_blocks(opened_.network(Role::denoiser), [&] { trace_pass(/*selective=*/false); });
    const Load checkpointed = traced_load();
    work.pass = checkpointed - repeated;
    trace_pass(/*selective=*/true);
    work.selective_flops = work.forward.flops() - (checkpointed.flops() - trace_.flops());
    note_text_share(training, image, work);
    return work;
  }

 private:
  Load one_evaluation() const { return 1 / static_cast<double>(1 + evaluations_of(plan_.config)) * traced_load(); }

  /// Without the weights, which are allocated but not computed.
  Load encoding_load() const { return traced_load() - Load{.bytes = static_cast<double>(weight_bytes_)}; }

  /// From one more forward, on a much smaller image: one of the dataset's, or for a large model a made-up one.
  void note_text_share(TrainingModel& training, const Image& image, Work& work) {
    const Image* least = &image;
    for (const Image& one : plan_.data.manifest.images) {
      if (one.repeats > 0 && one.pixels() < least->pixels()) least = &one;
    }
    EncodedShapes shapes = work.shapes;
    shapes.bucket = least->bucket;
    int64_t pixels = least->pixels();
    const auto is_much_smaller = [&] { return 3 * pixels < 2 * work.pixels; };
    const bool stands_alone =
        least->inputs.empty() && !least->rejected && plan_.data.input_use != InputRules::inpainting;
    if (!is_much_smaller() && stands_alone && is_worth_timing(work)) {
      const int64_t multiple = model_.info().size_multiple;
      shapes.bucket.height = std::max(multiple, shapes.bucket.height / 2 / multiple * multiple);
      pixels = shapes.bucket.area();
    }
    if (!is_much_smaller()) return;
    shapes.latents[2] = shapes.latents[2] * shapes.bucket.height / image.bucket.height;
    shapes.latents[3] = shapes.latents[3] * shapes.bucket.width / image.bucket.width;

    const at::NoGradGuard no_grad;
    const Batch batch = batch_of(*least, shapes, 1);
    trace_.restart();
    training.forward(batch, plan_.config.objective.kind.options);
    const Load small = one_evaluation();
    const double ratio = static_cast<double>(pixels) / static_cast<double>(work.pixels);
    const auto share = [&](double left) { return std::clamp((left - ratio) / (1 - ratio), 0.0, 1.0); };
    work.text_share = share((small.flops() - small.attention) / (work.forward.flops() - work.forward.attention));
    if (work.forward.attention > 0)
      work.text_share_in_attention = share(std::sqrt(small.attention / work.forward.attention));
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
};

}  // namespace

Work trace_work(const Plan& plan, const OpenedModel& opened) { return WorkTracer(plan, opened).work(); }

}  // namespace gesso
