#pragma once

#include "files/safetensors.h"
#include "model/opened_model.h"

/// A whole fine-tuned model. Trained weights are written as `type`, and the rest comes from the files that it was
/// trained with.
namespace gesso {

void write_model_folder(const fs::path& folder, const OpenedModel& opened, at::ScalarType type);

/// diffusers would look for a part that model_index.json lists, so one that `folder` lacks becomes null.
std::string index_of_parts(const std::string& index, const fs::path& folder);

/// For its diffusers class's from_pretrained.
void write_side_network(const fs::path& folder, const OpenedModel& opened, at::ScalarType type);

/// In the original layout, with the parts that the family's single files have.
void write_single_file(const fs::path& file, const OpenedModel& opened, at::ScalarType type, const Metadata& metadata);

}  // namespace gesso
