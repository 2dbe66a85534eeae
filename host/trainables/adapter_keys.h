#pragma once

#include <gesso/adapter.h>

#include "model/opened_model.h"

/// The names under which trainers save adapters.
namespace gesso {

std::string underscored(std::string path);

AdapterSite site_of(const Network& network, const LinearSite& layer, at::Device device);

/// From a layer's declared path.
std::string original_path(const Network& network, const std::string& path);

/// For the original layout's whole matrix; or for one declared `part` of it, as OneTrainer names those.
std::string kohya_key(const Network& network, const LinearSite& layer, const std::string& part = "");

/// For the declared `path` of a layer, or of one part of it.
std::string diffusers_key(const Network& network, const std::string& path);

struct AdapterKey {
  std::string stem;    ///< as in the file
  std::string suffix;  ///< as kohya or ComfyUI would have it; empty if it is not known
};

/// `suffixes` are by their spellings, of which the longest that fits counts.
AdapterKey split_key(const std::string& key, const std::map<std::string, std::string>& suffixes);

/// Some rows of a weight.
struct KeyPlace {
  Network* network = nullptr;
  std::shared_ptr<WeightState> weight;
  LinearSite* layer = nullptr;  ///< if it is that layer's matrix
  RowSpan rows;
};

/// Knows each weight of a model by all its names: declared or original, with dots or underscores, after any prefix.
class KeyIndex {
 public:
  explicit KeyIndex(const std::vector<std::shared_ptr<Network>>& networks);

  /// What a stem may mean, if `tensor` is "weight" or "bias". There are several if a fused matrix has its part's name.
  std::vector<KeyPlace> find(const std::string& stem, const std::string& tensor) const;
  /// Whether it is a layer that the model's files may have too, and that is never read.
  bool is_dropped(const std::string& stem) const;

 private:
  struct Names {
    const NetworkSpec* spec = nullptr;
    std::vector<std::string> prefixes;
    std::multimap<std::string, KeyPlace> places;
  };

  static Names names_in(Network& network);
  std::vector<KeyPlace> find_exactly(std::string_view name) const;

  std::vector<Names> networks_;
};

}  // namespace gesso
