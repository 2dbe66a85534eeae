#pragma once

#include "import/trainers.h"

/// The parts of the import from diffusers' example scripts.
namespace gesso::import {

void import_diffusers_adapter(Import& out, const Keys& args);
/// New tokens. Their rate is left to the optimizer.
void import_diffusers_embeddings(Import& out, const Keys& args);
void import_diffusers_samples(Import& out, const Keys& args);
void import_diffusers_datasets(Import& out, const Keys& args);
void import_diffusers_objective(Import& out, const Keys& args);

}  // namespace gesso::import
