#pragma once

#include <gesso/family.h>
#include <gesso/runtime/network.h>

#include "config/config.h"
#include "model/model_source.h"

namespace gesso {

/// The networks of a model that adapters may change, as they are declared: names and shapes.
struct Skeleton {
  std::string name;  ///< for messages
  std::vector<std::shared_ptr<Network>> networks;
  /// Answers `Weight::get` for all their weights.
  std::shared_ptr<Residence> values;

  void use_values(std::shared_ptr<Residence> residence);
};

/// A family's miniature, from its configs alone.
Skeleton miniature_of(const Family& family, ModelInfo& info);

/// The miniature's network in `folder`, with `changes`, a JSON object, in its config. Null if the family refuses that.
/// It need not suit the other networks.
std::shared_ptr<Network> changed_network(const Family& family, const std::string& folder, const std::string& changes,
                                         bool replaces_config = false);

/// A model as it is on disk. Unlike one that is run, a single file may lack any part but the denoiser.
class StoredModel {
 public:
  explicit StoredModel(const Config& config);
  StoredModel(const StoredModel&) = delete;
  StoredModel& operator=(const StoredModel&) = delete;

  /// A weight's values are read from the files when they are asked for. A part that the file lacks has no weights.
  const Skeleton& skeleton() const { return skeleton_; }
  const ModelSource& source() const { return source_; }

 private:
  void declare_parts(const Family& family);

  ModelSource source_;
  Skeleton skeleton_;
};

}  // namespace gesso
