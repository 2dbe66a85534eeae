#pragma once

#include <gesso/family.h>
#include <gesso/parts/layout.h>

#include "unet.h"

/// How the UNet is stored in Stability AI's layout.
namespace sdxl {

/// Which a single file holds, if either. An `Error` for the relatives that share the layout: SD 2, SDXL's refiner, and
/// EDM models.
std::optional<Generation> generation_of(const gesso::ModelFiles& files);

/// Supplies the configs that a single file lacks, and says where its UNet is. It does nothing for a folder.
void describe_single_file(gesso::ModelFiles& files, Generation generation);

/// A level's entry in a config's transformer_layers_per_block: one number where all agree.
std::string depths_json(const gesso::Shape& depths);

/// From diffusers' names to the original ones, for the levels that `sizes` has.
std::vector<gesso::parts::Layout::Rule> original_names(const Sizes& sizes);

gesso::NetworkSpec denoiser_spec(const Sizes& sizes);

}  // namespace sdxl
