#pragma once

#include <gesso/adapter.h>

#include "files/paths.h"
#include "files/safetensors_header.h"
#include "util/json.h"

namespace gesso {

/// PEFT keeps alpha in a config. diffusers has that in the file's header, and PEFT itself in a file beside the weights.
class PeftConfig {
 public:
  PeftConfig(const fs::path& file, const Metadata& metadata);

  /// Gives an update, which is for the network in `folder`, its alpha and rank. Without a config it does nothing.
  void apply(StoredUpdate& update, const std::string& stem, const std::string& folder) const;

  /// The first word of a stem, if the config has settings for a network of that name. Otherwise it is empty.
  std::string folder_of(const std::string& stem) const;

 private:
  [[noreturn]] void damaged(const std::exception& error) const;

  std::string file_;
  Json keys_;
};

}  // namespace gesso
