#pragma once

#include <gesso/family.h>
#include <gesso/runtime/network.h>

#include "config/config.h"
#include "model/model_source.h"

namespace gesso {

/// An opened model with its networks. Opening reads config files and headers only.
class Pipeline final : private Networks {
 public:
  explicit Pipeline(const Config& config);

  const Model& model() const { return *model_; }
  const ModelInfo& info() const { return info_; }
  const ModelSource& source() const { return source_; }
  const std::vector<std::shared_ptr<Network>>& networks() const { return networks_; }

  Network& network(Role role) const;
  Network& network(const TextEncoder& encoder) const;

  /// Checks the weights' headers and the tokenizers, so that a fault shows before any slow work.
  void check_files() const;

 private:
  Scope add(NetworkSpec spec) override;

  ModelSource source_;
  std::vector<std::shared_ptr<Network>> networks_;
  std::unique_ptr<Model> model_;
  ModelInfo info_;
};

inline bool is_trained(const TextEncoder& encoder, const Config& config) {
  return config.train_text_encoders && encoder.trainable();
}

}  // namespace gesso
