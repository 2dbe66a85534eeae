#pragma once

#include "config/config.h"
#include "files/safetensors.h"
#include "model/opened_model.h"

namespace gesso {

/// One of the files or folders in which a run gives out what it has trained.
struct ExportForm {
  std::string ending;  ///< of its name
  std::function<void(const fs::path&, const OpenedModel&, at::ScalarType, const Metadata&)> write;
};

/// An adapter in kohya's form, and in diffusers' if it has one. Trained weights as a diffusers folder, and as a
/// single file if that was asked for. A file for each new word.
std::vector<ExportForm> export_forms(const Config& config);

/// The same in words.
std::string describe_exports(const Config& config);

}  // namespace gesso
