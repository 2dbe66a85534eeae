#include "step/sampling.h"

#include <ATen/CPUGeneratorImpl.h>
#include <gesso/log.h>

#include "data/input_rules.h"
#include "data/inspection.h"
#include "memory/transfer.h"
#include "step/conditioning.h"
#include "util/text.h"

namespace gesso {
namespace {

Partner inspect(const fs::path& file) {
  if (!fs::is_regular_file(file)) fail("The sample's image ", file.string(), " is not a file. Check that path.");
  const Inspection found = inspect_file(file);
  if (found.verdict != Inspection::image) fail(file.string(), ": ", found.reason, ". Use another image.");
  return {.path = file, .digest = found.digest, .original = found.size};
}

std::vector<Partner> checked_images(const Prompt& prompt, const InputRules& rules) {
  const int64_t count = std::ssize(prompt.images);
  if (count < rules.least || count > rules.most) {
    fail(rules.describe(), ", but the sample has ", count, ". ", count < rules.least ? "Add" : "Remove",
         " one with --image, or in a config in the prompt's `images`.");
  }
  if (prompt.mask.empty() == (rules.use == InputRules::inpainting)) {
    fail(rules.model,
         prompt.mask.empty() ? " is an inpainting model, but the sample has no mask. Add one"
                             : " is not an inpainting model, but the sample has a mask. Remove it",
         ": --mask, or in a config the prompt's `mask`.");
  }
  std::vector<Partner> files;
  std::ranges::transform(prompt.images, std::back_inserter(files), inspect);
  return files;
}

/// Its own if that is near the square's area, so that nothing is resampled.
Size size_like(Size image, Size square, int64_t multiple) {
  const Size own{.width = image.width / multiple * multiple, .height = image.height / multiple * multiple};
  if (2 * own.area() > square.area() && own.area() < 2 * square.area()) return own;
  return choose_bucket(image, square.width, multiple, true).value_or(square);
}

InputImage framed_for(const Partner& file, const Prompt& prompt, Size output, const OpenedModel& opened) {
  const ImageInputs& inputs = *image_inputs(opened.model());
  Size size = output;
  if (inputs.use == ImageInputs::Use::reference && inputs.reference_size) {
    const Extent own =
        inputs.reference_size({file.original.width, file.original.height}, {output.width, output.height});
    size = {own.width, own.height};
  }
  if (size.area() == 0) fail(file.path.string(), " is ", file.original, ", which is too small. Use a larger image.");
  InputImage input{.path = file.path,
                   .digest = file.digest,
                   .framing = frame(file.original, size),
                   .as_pixels = inputs.use == ImageInputs::Use::control_pixels};
  if (prompt.mask.empty()) return input;
  const Partner mask = inspect(prompt.mask);
  if (!same_shape(mask.original, file.original)) {
    fail("The mask ", mask.path.string(), " is ", mask.original, ", which is not the shape of its image (",
         file.original, "). Crop or scale one of them.");
  }
  input.mask = mask.path;
  input.mask_digest = mask.digest;
  return input;
}

}  // namespace

SampleJob settle(const Prompt& prompt, const OpenedModel& opened, int64_t resolution) {
  const ModelInfo& info = opened.info();
  const std::vector<Partner> files = checked_images(prompt, input_rules(opened));
  const int64_t multiple = info.size_multiple;
  const auto rounded = [&](int64_t side) { return std::max(multiple, side / multiple * multiple); };
  const Size square{.width = rounded(resolution), .height = rounded(resolution)};
  const Size shaped = files.empty() ? square : size_like(files[0].original, square, multiple);
  SampleJob job{
      .text = prompt.text,
      .negative = info.uses_negative_prompt && prompt.negative ? prompt.negative : info.default_negative_prompt,
      .size = prompt.size.value_or(shaped),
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
  for (const Partner& file : files) job.images.push_back(framed_for(file, prompt, job.size, opened));
  return job;
}

std::string public_name(const fs::path& file) {
  const fs::path last = (file.has_filename() ? file : file.parent_path()).filename();
  return last.extension() == ".safetensors" || last.extension() == ".gguf" ? last.stem() : last;
}

Json sample_metadata(const SampleJob& job, const ModelInfo& info, const fs::path& model) {
  Json metadata{{"prompt", job.text}};
  if (job.negative) metadata["negative_prompt"] = *job.negative;
  metadata.update({{"seed", job.seed}, {"sampler", job.sampler}, {"steps", job.steps}, {"cfg", job.guidance}});
  if (!info.uses_negative_prompt && !job.negative) metadata["distilled"] = true;
  metadata.update({{"width", job.size.width}, {"height", job.size.height}, {"model", public_name(model)}});
  return metadata;
}

Tensor sample_latents(const Model& model, const SampleJob& job, const PromptSource& source, at::Device device,
                      const std::function<void()>& step_done) {
  const at::NoGradGuard no_grad;
  TensorMap images = image_entries(job.images, source);
  for (auto& [name, tensor] : images) tensor = to_device(tensor, device);
  const auto condition = [&](const std::string& words) {
    Conditioning given =
        conditioning_for(source.text({words, job.images}), job.guidance, job.size, frame(job.size, job.size));
    for (auto& [name, tensor] : given) tensor = to_device(tensor, device);
    given.insert(images.begin(), images.end());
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
