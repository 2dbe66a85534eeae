#pragma once

#include <gesso/family.h>
#include <gesso/runtime/network.h>

#include "config/config.h"
#include "model/model_source.h"

namespace gesso {

/// An opened model with its networks. Opening reads config files and headers only.
class OpenedModel final : private Networks {
 public:
  using Variants = std::map<std::string, std::string>;

  /// A run that goes on gives the variants of the weight files that it began with, by their folders.
  explicit OpenedModel(const Config& config, const std::optional<Variants>& kept = {});

  const Model& model() const { return *model_; }
  const ModelInfo& info() const { return info_; }
  const ModelSource& source() const { return source_; }
  const std::vector<std::shared_ptr<Network>>& networks() const { return networks_; }

  /// The formats in the files of each quantised part, by its folder, the most used first.
  const std::map<std::string, std::vector<std::string>>& quantised_parts() const { return quantised_; }

  Network& network(Role role) const;
  Network& network(const TextEncoder& encoder) const;

  /// Whether the run changes the network's own weights.
  bool trains_weights_of(const Network& part, const Config& config) const;

  /// Checks the weights' headers and the tokenizers, so that a fault shows before any slow work.
  void check_files() const;

 private:
  Scope add(NetworkSpec spec) override;
  void wish_variants(const Config& config, const std::optional<Variants>& kept);
  void note_quantised(const Network& network);

  ModelSource source_;
  std::vector<std::shared_ptr<Network>> networks_;
  std::unique_ptr<Model> model_;
  ModelInfo info_;
  std::map<std::string, std::vector<std::string>> quantised_;
};

inline bool is_trained(const TextEncoder& encoder, const Config& config) {
  return config.train_text_encoders && encoder.trainable();
}

}  // namespace gesso
