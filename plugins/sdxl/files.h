#pragma once

#include <gesso/family.h>

#include "unet.h"

/// How the UNet is stored in Stability AI's layout.
namespace sdxl {

/// Which a single file holds, if either. An `Error` for the relatives that share the layout: SD 2, SDXL's refiner, and
/// EDM and inpainting models.
std::optional<Generation> generation_of(const gesso::ModelFiles& files);

/// Supplies the configs that a single file lacks, and says where its UNet is. It does nothing for a folder.
void describe_single_file(gesso::ModelFiles& files, Generation generation);

gesso::NetworkSpec denoiser_spec(const Sizes& sizes);

}  // namespace sdxl
