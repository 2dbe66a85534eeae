// What one image costs a step, whatever the memory settings.

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "cache/encoding.h"
#include "plan/forecast.h"
#include "plan/tracer.h"
#include "step/training_model.h"

namespace gesso {
namespace {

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

class WorkTracer : public Tracer {
 public:
  using Tracer::Tracer;

  Work work() {
    Work work;
    for (const TextEncoder* encoder : model_.text_encoders()) {
      const TensorMap outputs = is_trained(*encoder, plan_.config) ? TensorMap{{ids_name(*encoder), ids(*encoder, 1)}}
                                                                   : encode_text(*encoder, 1);
      for (const auto& [name, tensor] : outputs) work.shapes.text[name] = {tensor.sizes().vec(), tensor.scalar_type()};
    }
    work.shapes = with_text_rows(work.shapes, &TextRows::longest);
    const Image& image = *fullest_micro_batch(plan_.config.train.batch_size).first;
    work.shapes.bucket = image.bucket;
    work.shapes.latents = encode_image(image.bucket).sizes().vec();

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

 private:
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
