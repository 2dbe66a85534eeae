#pragma once

#include <gesso/image_inputs.h>

#include "config/config.h"
#include "data/manifest.h"
#include "model/opened_model.h"

/// What a model and an objective ask of the data.
namespace gesso {

/// Null if it takes none.
inline const ImageInputs* image_inputs(const Model& model) {
  return static_cast<const ImageInputs*>(model.extension(ImageInputs::name));
}

InputRules input_rules(const OpenedModel& opened);

ScanSettings scan_settings(const Config& config, const OpenedModel& opened);

/// An `Error` for a dataset with folders that the model or the objective has no use for, or without those that it
/// needs.
void require_suited_data(const Config& config, const OpenedModel& opened);

}  // namespace gesso
