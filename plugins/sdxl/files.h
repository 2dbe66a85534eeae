#pragma once

#include <gesso/family.h>

#include "unet.h"

/// How SDXL's UNet is stored in Stability AI's layout.
namespace sdxl {

/// An `Error` for the relatives that share its layout: SD 1 and 2, the refiner, and EDM models.
bool is_single_file(const gesso::ModelFiles& files);

/// Supplies the configs that a single file lacks, and says where its UNet is. It does nothing for a folder.
void describe_single_file(gesso::ModelFiles& files);

gesso::NetworkSpec denoiser_spec(const Sizes& sizes);

}  // namespace sdxl
