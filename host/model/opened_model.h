#pragma once

#include <gesso/family.h>
#include <gesso/runtime/network.h>

#include "model/side_network.h"

namespace gesso {

/// An opened model with its networks. Opening reads config files and headers only.
class OpenedModel final : private Networks {
 public:
  using Variants = std::map<std::string, std::string>;

  /// Says which variant of a network's weight files to use. The model and its networks are there when it is called.
  using Wish = std::function<VariantWish(const OpenedModel&, const Network&)>;

  OpenedModel(const std::string& location, const fs::path& tokenizers, const Family& family, const Options& options,
              const Wish& wish, const std::optional<SideChoice>& side = {});

  const Model& model() const { return *model_; }
  const ModelInfo& info() const { return info_; }
  const ModelSource& source() const { return source_; }
  const std::vector<std::shared_ptr<Network>>& networks() const { return networks_; }

  /// The formats in the files of each quantised part, by its folder, the most used first.
  const std::map<std::string, std::vector<std::string>>& quantised_parts() const { return quantised_; }

  Network& network(Role role) const;
  Network& network(const TextEncoder& encoder) const { return *networks_of(encoder)[0]; }
  /// Its own, and any second one.
  std::vector<Network*> networks_of(const TextEncoder& encoder) const;

  /// Null, and empty, if it was opened without one.
  Network* side_network() const { return side_ ? &network(Role::side_network) : nullptr; }
  std::string side_kind() const { return side_ ? side_->kind : ""; }

  /// A network's weights by their declared names. Only headers are read.
  FileTensors tensors(const Network& network) const;

  /// Checks the weights' headers and the tokenizers, so that a fault shows before any slow work.
  void check_files() const;

 private:
  Scope add(NetworkSpec spec) override;
  void note_quantised(const Network& network);

  const Family& family_;
  ModelSource source_;
  std::optional<SideRequest> side_;
  int64_t side_seed_;
  std::vector<std::shared_ptr<Network>> networks_;
  std::unique_ptr<Model> model_;
  ModelInfo info_;
  std::map<std::string, std::vector<std::string>> quantised_;
};

/// The name under which a conditioning carries the ids for an encoder that runs in every micro-batch.
inline std::string ids_name(const TextEncoder& encoder) { return encoder.folder() + ".ids"; }

}  // namespace gesso
