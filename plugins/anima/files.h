#pragma once

#include <gesso/family.h>

/// How Anima's denoiser, with its text conditioner, is stored in a single file.
namespace anima {

inline constexpr const char* pipeline = "AnimaModularPipeline";
inline constexpr const char* hub_id = "circlestone-labs/Anima-Base-v1.0-Diffusers";
inline constexpr const char* conditioner_folder = "text_conditioner";

bool is_single_file(const gesso::ModelFiles& files);

/// Supplies the configs that a single file lacks, and says where its denoiser is. It does nothing for a folder.
void describe_single_file(gesso::ModelFiles& files);

/// The `_class_name` in a folder's modular_model_index.json, or else in its model_index.json.
std::string pipeline_class(const gesso::ModelFiles& files);

gesso::NetworkSpec denoiser_spec();
gesso::NetworkSpec conditioner_spec();

}  // namespace anima
