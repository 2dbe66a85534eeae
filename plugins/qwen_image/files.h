#pragma once

#include <gesso/family.h>

/// Which release the files hold, and how the denoiser is stored in a single file.
namespace qwen_image {

/// `plus` is 2509 and 2511, which take several images.
enum class Edit : uint8_t { none, first, plus };

/// An empty tensor that stands for `zero_cond_t` in a single file.
inline constexpr const char* zero_time_marker = "__index_timestep_zero__";

gesso::Option edit_option();

bool is_qwen_image(const gesso::ModelFiles& files);

/// Supplies the configs that a single file lacks, and says where its denoiser is. It changes them, and a folder's, to
/// what `model.edit` says.
Edit describe(gesso::ModelFiles& files, const gesso::Options& options);

gesso::NetworkSpec denoiser_spec();

}  // namespace qwen_image
