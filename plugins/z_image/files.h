#pragma once

#include <gesso/family.h>

/// How Z-Image's denoiser is stored in a single file.
namespace z_image {

bool is_single_file(const gesso::ModelFiles& files);

/// Supplies the configs that a single file lacks, and says where its denoiser is. It does nothing for a folder.
void describe_single_file(gesso::ModelFiles& files, bool turbo);

gesso::NetworkSpec denoiser_spec();

}  // namespace z_image
