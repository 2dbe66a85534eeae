#include "plan/forecast.h"

#include <gesso/runtime/meta_trace.h>
#include <gesso/runtime/op_table.h>
#include <gesso/strategy.h>

#include "train/learner.h"

namespace gesso {
namespace {

int64_t bytes_in(const TensorMap& tensors) {
  int64_t total = 0;
  for (const auto& [name, tensor] : tensors) total += static_cast<int64_t>(tensor.nbytes());
  return total;
}

/// A kernel that fails here will fail its trial too, so the trace follows the version that will run in its place.
std::vector<Kernel> yielding_on_failure(std::vector<Kernel> kernels) {
  for (Kernel& kernel : kernels) {
    kernel.fast = [fast = kernel.fast](const void* op) {
      try {
        return fast(op);
      } catch (const std::exception&) {
        return Tensor();
      }
    };
  }
  return kernels;
}

/// Shapes and types alone. What the encoders gave lies in the cache, and takes no device memory.
using Described = std::map<std::string, std::pair<Shape, at::ScalarType>>;

class Tracer {
 public:
  Tracer(const Plan& plan, const Pipeline& pipeline)
      : plan_(plan),
        pipeline_(pipeline),
        model_(pipeline.model()),
        compute_(at::device(at::kMeta).dtype(plan.type)),
        kernels_(yielding_on_failure(
            plan.config.strategy.component->kernels(plan.device.get().type(), plan.config.strategy.options))) {}

  Forecast run() && {
    // The bucket with the most pixels, and the one whose pass has the most.
    const auto buckets = plan_.buckets();
    const int64_t batch_size = std::min(plan_.config.train.batch_size, plan_.global_batch);
    const auto pass_size = [&](const auto& bucket) { return std::min(batch_size, bucket.second); };
    const auto widest = *std::ranges::max_element(buckets, {}, [](const auto& bucket) { return bucket.first.area(); });
    const auto fullest = *std::ranges::max_element(
        buckets, {}, [&](const auto& bucket) { return bucket.first.area() * pass_size(bucket); });

    trace_text();
    trace_picture(widest.first);
    const Shape latents = trace_picture(fullest.first);

    Learner learner(plan_.config, pipeline_, compute_, plan_.recompute);
    note_resident(learner);
    trace_sampling();
    trace_update(learner, latents, fullest.first, pass_size(fullest),
                 plan_.global_batch > batch_size || (buckets.size() > 1 && batch_size > 1));
    return result_;
  }

 private:
  void note_peak(int64_t& phase) { phase = std::max(phase, trace_.peak_bytes()); }

  TensorMap text() const {
    TensorMap tensors;
    for (const auto& [name, described] : text_)
      tensors[name] = at::empty(described.first, compute_.dtype(described.second));
    return tensors;
  }

  void trace_text() {
    const at::NoGradGuard no_grad;
    for (const TextEncoder* encoder : model_.text_encoders()) {
      if (is_trained(*encoder, plan_.config)) {
        text_[ids_name(*encoder)] = {{1, encoder->length()}, at::kLong};
        continue;
      }
      trace_.restart();
      const Loaded loaded = pipeline_.load(pipeline_.network(*encoder), compute_.dtype(plan_.encoder_type()));
      for (const auto& [name, tensor] : encoder->encode(at::empty({1, encoder->length()}, compute_.dtype(at::kLong)))) {
        text_[name] = {tensor.sizes().vec(), tensor.scalar_type()};
      }
      note_peak(result_.encoding);
    }
  }

  Shape trace_picture(Size size) {
    const at::NoGradGuard no_grad;
    trace_.restart();
    const Loaded loaded = pipeline_.load(pipeline_.network(Role::picture_encoder), compute_.dtype(plan_.encoder_type()));
    const Posterior posterior = model_.encode(at::empty({1, 3, size.height, size.width}, compute_.dtype(at::kFloat)));
    note_peak(result_.encoding);
    return posterior.mean.sizes().vec();
  }

  void note_resident(const Learner& learner) {
    result_.trained = bytes_in(learner.updater().values());
    result_.optimizer = bytes_in(learner.updater().state());
    for (const auto& [name, tensor] : learner.updater().values()) result_.parameters += tensor.numel();
    for (const auto& network : pipeline_.networks()) {
      for (const auto& weight : network->weights) {
        const Tensor& value = weight->value;
        if (value.defined() && !value.requires_grad()) result_.frozen += static_cast<int64_t>(value.nbytes());
        if (!value.defined())
          result_.encoders += c10::multiply_integers(weight->shape) * static_cast<int64_t>(at::elementSize(plan_.type));
      }
    }
    result_.saving = trace_.live_bytes();
  }

  void trace_sampling() {
    if (plan_.samples.empty()) return;
    const at::NoGradGuard no_grad;
    SampleJob job =
        std::ranges::max(plan_.samples, {}, [](const SampleJob& candidate) { return candidate.size.area(); });
    job.steps = 1;
    trace_.restart();
    const Loaded loaded = pipeline_.load(pipeline_.network(Role::picture_decoder), compute_.dtype(plan_.encoder_type()));
    model_.decode(sample_latents(model_, job, [&](const std::string&) { return text(); }, at::kMeta, [] {}));
    note_peak(result_.sampling);
  }

  void trace_update(Learner& learner, const Shape& latents, Size bucket, int64_t pictures, bool accumulates) {
    const auto make_batch = [&] {
      const Tensor empty = at::empty(latents, compute_.dtype(at::kFloat));
      const Batch one{.latents = empty,
                      .noise = empty,
                      .mask = empty.narrow(1, 0, 1), .levels = level_row({}), .seeds = at::zeros({1}, at::kLong),
                      .conditioning = conditioning_for(text(), 1, bucket, bucket)};
      return join_batches(std::vector(pictures, one), at::kMeta);
    };
    const Batch batch = make_batch();
    // A later pass starts with the gradients of the earlier ones.
    if (accumulates) {
      for (const auto& [name, tensor] : learner.updater().values()) tensor.mutable_grad() = at::empty_like(tensor);
    }
    trace_.restart();
    learner.accumulate(batch, 1);
    note_peak(result_.update);
    result_.flops = trace_.flops() * static_cast<double>(std::min(plan_.global_batch, plan_.order.samples())) /
                    static_cast<double>(pictures);
  }

  const Plan& plan_;
  const Pipeline& pipeline_;
  const Model& model_;
  at::TensorOptions compute_;
  ActiveKernels kernels_;
  MetaTrace trace_;
  Described text_;
  Forecast result_;
};

}  // namespace

Forecast forecast(const Plan& plan, const Pipeline& pipeline) { return Tracer(plan, pipeline).run(); }

}  // namespace gesso
