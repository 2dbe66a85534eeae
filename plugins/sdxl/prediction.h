#pragma once

#include <gesso/model_files.h>
#include <gesso/options.h>

/// Whether the UNet predicts the noise or v. The weights do not show it, and training on the wrong one ruins a model.
namespace sdxl {

std::vector<gesso::Option> prediction_options();

/// Puts what the options and the model's marks say into the scheduler's config. Returns where that came from.
std::string settle_prediction(gesso::ModelFiles& files, const gesso::Options& options);

}  // namespace sdxl
