#pragma once

#include <gesso/runtime/network.h>
#include <gesso/side_networks.h>

#include "model/file_tensor.h"
#include "model/model_source.h"

namespace gesso {

/// A side network that is to be opened with a model.
struct SideChoice {
  std::string kind;  ///< empty for whichever the files hold
  Options options;
  fs::path path;  ///< a folder or a file; empty for a new one
  double scale = 1;
  int64_t seed = 0;
  std::string family;  ///< its name, for messages
};

/// Null if it has none.
const SideNetworks* side_networks_of(const Family& family);

/// Tells `files` where it is. An `Error` if the family has no such network.
SideRequest request_for(const SideChoice& choice, const Family& family, ModelSource& files);

/// The first values of a new one.
FileTensors starting_tensors(const Network& side, const FileTensors& denoiser, const SideNetworks& family,
                             const std::string& kind, int64_t seed);

}  // namespace gesso
