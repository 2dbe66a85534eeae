#include "task.h"

#include <gesso/parts/single_file.h>

namespace sdxl {

using namespace gesso;

std::optional<Task> task_of(int64_t in_channels, int64_t latent_channels) {
  if (in_channels == latent_channels) return Task::text_to_image;
  if (in_channels == 2 * latent_channels) return Task::editing;
  if (in_channels == 2 * latent_channels + 1) return Task::inpainting;
  return std::nullopt;
}

const char* name_of(Task task) {
  if (task == Task::text_to_image) return "text-to-image";
  return task == Task::inpainting ? "inpainting" : "InstructPix2Pix";
}

std::string pipeline_of(Generation generation, Task task) {
  return concat("StableDiffusion", generation == Generation::sdxl ? "XL" : "",
                task == Task::inpainting ? "Inpaint" : "", task == Task::editing ? "InstructPix2Pix" : "", "Pipeline");
}

Option image_guidance_option() {
  return {.name = "image_guidance",
          .type = OptionType::number,
          .fallback = 1.5,
          .help = "The image CFG scale in an InstructPix2Pix model's samples; higher keeps more of the source",
          .min = 1,
          .max = 100};
}

TaskInput::TaskInput(Generation generation, int64_t latent_channels, ModelFiles& files, const Options& options)
    : sizes_(Sizes::of_unet(files.config("unet/config.json"), generation)),
      vae_scaling_(files.config("vae/config.json").number("scaling_factor", 0.18215)),
      image_guidance_(options.get<double>("image_guidance")) {
  const ConfigFile config = files.config("unet/config.json");
  const std::optional<Task> stored = task_of(sizes_.in_channels, latent_channels);
  if (!stored) {
    config.reject("in_channels", concat(latent_channels, " to match the VAE, ", 2 * latent_channels,
                                        " for InstructPix2Pix, or ", 2 * latent_channels + 1, " for inpainting"));
  }
  task_ = *stored;
  const bool* may_grow = options.find<bool>(may_grow_inputs);
  if (task_ != Task::text_to_image || may_grow == nullptr || !*may_grow) return;

  task_ = Task::editing;
  sizes_.in_channels *= 2;
  files.describe("unet/config.json", config.dump(parts::json_object({{"in_channels", sizes_.in_channels}})));
  if (const std::string index = "model_index.json"; files.has(index))
    files.describe(index,
                   files.config(index).dump(parts::json_object({{"_class_name", pipeline_of(generation, task_)}})));
}

std::optional<ImageInputs> TaskInput::images() const {
  if (task_ == Task::text_to_image) return std::nullopt;
  return ImageInputs{.use = task_ == Task::inpainting ? ImageInputs::Use::inpainting : ImageInputs::Use::source};
}

Tensor TaskInput::joined(const Tensor& noisy, const Conditioning& given) const {
  if (task_ == Task::text_to_image) return noisy;
  const Tensor& image = given.at(image_name(0));
  if (task_ == Task::editing) return at::cat({noisy, image / vae_scaling_}, 1);
  return at::cat({noisy, at::upsample_nearest2d(given.at(inpainting_mask), noisy.sizes().slice(2)), image}, 1);
}

SampleRequest TaskInput::with_draws(SampleRequest request) const {
  if (task_ != Task::inpainting) return request;
  Tensor& masked = request.prompt.at(image_name(0));
  masked = masked + request.prompt.at(image_deviation) * request.noise(masked.sizes().vec());
  if (request.negative) request.negative->at(image_name(0)) = masked;
  return request;
}

parts::Denoiser TaskInput::guided(const Model& model, const SampleRequest& request) const {
  if (task_ != Task::editing || image_guidance_ == 1 || !request.negative || request.guidance <= 1)
    return parts::guided(model, request);
  Conditioning nothing = *request.negative;
  nothing.at(image_name(0)) = at::zeros_like(nothing.at(image_name(0)));
  return [&model, &request, nothing, scale = image_guidance_](const Tensor& x, const Tensor& time) {
    const Tensor both = model.predict(x, time, request.prompt);
    const Tensor image = model.predict(x, time, *request.negative);
    const Tensor neither = model.predict(x, time, nothing);
    return neither + request.guidance * (both - image) + scale * (image - neither);
  };
}

}  // namespace sdxl
