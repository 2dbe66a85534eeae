#include "step/sampling.h"

#include <ATen/CPUGeneratorImpl.h>
#include <gesso/log.h>

#include "memory/transfer.h"
#include "step/batch.h"
#include "util/text.h"

namespace gesso {

SampleJob settle(const Prompt& prompt, const ModelInfo& info, int64_t resolution) {
  const int64_t multiple = info.size_multiple;
  const auto rounded = [&](int64_t side) { return std::max(multiple, side / multiple * multiple); };
  SampleJob job{
      .text = prompt.text,
      .negative = info.uses_negative_prompt && prompt.negative ? prompt.negative : info.default_negative_prompt,
      .size = prompt.size.value_or(Size{.width = rounded(resolution), .height = rounded(resolution)}),
      .seed = prompt.seed,
      .steps = prompt.steps.value_or(info.sampling_steps),
      .guidance = prompt.guidance.value_or(info.sampling_guidance),
      .sampler = prompt.sampler.value_or(info.samplers.at(0))};
  if (const Size fitting{.width = rounded(job.size.width), .height = rounded(job.size.height)}; job.size != fitting) {
    fail("The sample size is ", job.size, ", but ", info.name, " needs sides that are multiples of ", multiple,
         ". Use ", fitting, ".");
  }
  if (std::ranges::count(info.samplers, job.sampler) == 0) {
    fail(info.name, " has no sampler \"", job.sampler, "\". The choices are: ", join(info.samplers), ".");
  }
  if (!job.negative && !prompt.negative.value_or("").empty())
    log::warn(info.name + " takes no negative prompt, so it is not used.");
  return job;
}

Tensor sample_latents(const Model& model, const SampleJob& job,
                      const std::function<TensorMap(const std::string&)>& text, at::Device device,
                      const std::function<void()>& step_done) {
  const at::NoGradGuard no_grad;
  const auto condition = [&](const std::string& words) {
    Conditioning given = conditioning_for(text(words), job.guidance, job.size, frame(job.size, job.size));
    for (auto& [name, tensor] : given) tensor = to_device(tensor, device);
    return run_text_encoders(model, given);
  };
  const at::Generator generator = at::detail::createCPUGenerator(job.seed);
  return model.sample({.width = job.size.width,
                       .height = job.size.height,
                       .steps = job.steps,
                       .guidance = job.guidance,
                       .sampler = job.sampler,
                       .prompt = condition(job.text),
                       .negative = job.negative ? std::optional(condition(*job.negative)) : std::nullopt,
                       .noise = [&](const Shape& shape) { return at::randn(shape, generator).to(device); },
                       .step_done = step_done});
}

}  // namespace gesso
