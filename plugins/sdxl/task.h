#pragma once

#include <gesso/image_inputs.h>
#include <gesso/parts/guidance.h>

#include "unet.h"

/// Inpainting and InstructPix2Pix, whose UNets take an image in more input channels.
namespace sdxl {

enum class Task : uint8_t { text_to_image, inpainting, editing };

std::optional<Task> task_of(int64_t in_channels, int64_t latent_channels);
const char* name_of(Task task);
/// Its class in diffusers.
std::string pipeline_of(Generation generation, Task task);

gesso::Option image_guidance_option();

/// What follows the noisy latents in the UNet's input.
class TaskInput {
 public:
  /// Where the options let a text-to-image model grow, it describes the configs of an editing model.
  TaskInput(Generation generation, int64_t latent_channels, gesso::ModelFiles& files, const gesso::Options& options);

  Task task() const { return task_; }
  const Sizes& sizes() const { return sizes_; }
  std::optional<gesso::ImageInputs> images() const;

  Tensor joined(const Tensor& noisy, const gesso::Conditioning& given) const;

  /// With the masked image's latents drawn, which the pipelines do after the first noise.
  gesso::SampleRequest with_draws(gesso::SampleRequest request) const;
  /// As `parts::guided`. An editing model is also guided towards its image.
  gesso::parts::Denoiser guided(const gesso::Model& model, const gesso::SampleRequest& request) const;

 private:
  Sizes sizes_;
  Task task_ = Task::text_to_image;
  double vae_scaling_, image_guidance_;
};

}  // namespace sdxl
