#pragma once

#include <gesso/family.h>

#include "transformer.h"

/// How FLUX's denoiser is stored in Black Forest Labs' layout.
namespace flux {

/// Which generation a single file holds, if either.
std::optional<Generation> generation_of(const gesso::ModelFiles& files);

/// Supplies the configs that a single file lacks, and says where its denoiser is. It does nothing for a folder.
void describe_single_file(gesso::ModelFiles& files, Generation generation, bool distilled = false);

gesso::NetworkSpec denoiser_spec(Generation generation);

}  // namespace flux
