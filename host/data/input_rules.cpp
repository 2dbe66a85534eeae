#include "data/input_rules.h"

#include <gesso/objective.h>

#include "util/text.h"

namespace gesso {
namespace {

InputRules::Use use_for(ImageInputs::Use use) {
  switch (use) {
    case ImageInputs::Use::reference: return InputRules::references;
    case ImageInputs::Use::control_pixels: return InputRules::pixels;
    case ImageInputs::Use::inpainting: return InputRules::inpainting;
    default: return InputRules::latents;
  }
}

void require_suited_inputs(const Dataset& dataset, const OpenedModel& opened) {
  const InputRules rules = input_rules(opened);
  const int64_t folders = std::ssize(dataset.inputs);
  if (rules.use == InputRules::inpainting) {
    if (folders > 0) {
      fail(dataset.key, ".inputs is set, but ", rules.model,
           " inpaints the images themselves. Remove it, and name any masks in ", dataset.key, ".inpaint_masks.");
    }
  } else if (!dataset.inpaint_masks.empty()) {
    fail(dataset.key, ".inpaint_masks is set, but ", rules.model, " is not an inpainting model. Use one that is, or ",
         dataset.key, ".masks to weight the loss.");
  } else if (folders > rules.most) {
    fail(dataset.key, ".inputs has ", counted(folders, "folder"), ", but ", rules.describe(), ". ",
         rules.most > 0 ? "Remove some." : "Use an editing model, or an adapter.name that trains on control images.");
  } else if (folders == 0 && rules.least > 0) {
    fail(rules.describe(), ", but ", dataset.key,
         ".inputs is not set. Set it to a list of folders, whose images have the names of the dataset's.");
  }
  const ImageInputs* inputs = image_inputs(opened.model());
  if (dataset.input_dropout > 0 && (inputs == nullptr || inputs->use != ImageInputs::Use::source)) {
    fail(dataset.key, ".input_dropout is set, but ", rules.model, " has no CFG on a source image. Remove it, or use ",
         dataset.key, ".captions.dropout.");
  }
}

}  // namespace

InputRules input_rules(const OpenedModel& opened) {
  const std::string& side = opened.side_kind();
  InputRules rules{.model = opened.info().name + (side.empty() ? "" : " with a " + side)};
  if (const ImageInputs* inputs = image_inputs(opened.model())) {
    rules.use = use_for(inputs->use);
    rules.least = inputs->least;
    rules.most = inputs->most;
  }
  return rules;
}

ScanSettings scan_settings(const Config& config, const OpenedModel& opened) {
  return {.default_resolution = opened.info().resolution,
          .size_multiple = opened.info().size_multiple,
          .cache_folder = config.cache_dir,
          .inputs = input_rules(opened)};
}

void require_suited_data(const Config& config, const OpenedModel& opened) {
  const Chosen<Objective>& objective = config.objective.kind;
  const bool takes_pairs = objective.component->traits(objective.options).takes_pairs;
  for (const Dataset& dataset : config.data) {
    require_suited_inputs(dataset, opened);
    if (takes_pairs && dataset.rejected.empty()) {
      fail("objective.name is \"", objective.name, "\", which compares pairs, but ", dataset.key,
           ".rejected is not set. Set it to the folder of the less liked images.");
    }
    if (!takes_pairs && !dataset.rejected.empty()) {
      fail(dataset.key, ".rejected is set, but objective.name is \"", objective.name,
           "\", which takes no pairs. Change one.");
    }
  }
}

}  // namespace gesso
