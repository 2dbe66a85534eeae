#pragma once

#include <set>

#include "adapter_tools/skeleton.h"
#include "adapter_tools/survey.h"
#include "trainables/adapter_keys.h"

namespace gesso {

/// Stands in for a model that is not at hand. It is one model of a family, whose layers are patterns: a file may have
/// them in blocks of any number and at any size.
class Outline {
 public:
  /// How a file suits it.
  struct Fit {
    int64_t in_denoiser = 0;
    int64_t exact = 0;         ///< of those, the ones that its own model has, in that shape
    int64_t proportional = 0;  ///< the ones whose sides are in the pattern's ratio
    std::map<std::string, int64_t> by_folder;
  };

  /// `release` is empty unless it has the sizes of a published model.
  Outline(std::string family, std::string release, Skeleton patterns);

  const std::string& family() const { return family_; }
  const std::string& release() const { return release_; }
  int64_t weights() const;

  /// Nothing if the file has a layer for which there is no pattern.
  std::optional<Fit> fit(const Survey& survey) const;
  /// The layers that these files name, in their shapes. It has no values.
  Skeleton skeleton_for(const std::vector<const Survey*>& surveys) const;

  /// One weight, as a file has it.
  struct Instance {
    const Network* network = nullptr;
    std::shared_ptr<WeightState> weight;
    std::shared_ptr<LinearSite> layer;
    Original original;
    bool is_exact = false, is_proportional = false;
  };

 private:
  std::optional<Instance> instance_of(const Survey::Layer& layer) const;

  std::string family_, release_;
  Skeleton patterns_;
  KeyIndex index_;
  std::set<std::string> block_numbers_;  ///< the first and the last of each run of blocks
};

}  // namespace gesso
