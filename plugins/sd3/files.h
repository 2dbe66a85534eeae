#pragma once

#include <gesso/family.h>

/// How SD3's denoiser is stored in Stability AI's layout.
namespace sd3 {

bool is_single_file(const gesso::ModelFiles& files);

/// Supplies the configs that a single file lacks, and says where its denoiser is. It does nothing for a folder.
void describe_single_file(gesso::ModelFiles& files, bool with_t5);

gesso::NetworkSpec denoiser_spec(int64_t depth);

}  // namespace sd3
