#pragma once

#include <gesso/family.h>

/// Networks that steer a frozen denoiser by a control image, such as ControlNets. Since SDK 1.1.
namespace gesso {

/// The `NetworkSpec::folder` of a side network, whose role is `Role::side_network`.
inline const std::string side_folder = "side_network";
/// Its config among the `ModelFiles`, which is exported with it.
inline const std::string side_config = side_folder + "/config.json";

struct SideRequest {
  std::string kind;  ///< as in `adapter.name`
  Options options;   ///< that kind's; empty for a sample
  /// Set unless it is new. The host has located them, and has supplied their config.json if they came with one.
  std::optional<StoredTensors> stored;
  double scale = 1;  ///< of what it adds to the denoiser
};

/// Of a `Family`.
class GESSO_API SideNetworks {
 public:
  static constexpr std::string_view name = "gesso.side-networks/1";
  virtual ~SideNetworks() = default;

  virtual std::vector<std::string> kinds() const = 0;
  /// Empty if they are of none of those.
  virtual std::string kind_of(const StoredTensors& tensors) const = 0;

  /// As `Family::open`, with one more network. The model has `ImageInputs`, and its `predict` runs all of the side
  /// network's blocks before any of the denoiser's. FSDP shards those of the family's wrap classes.
  virtual std::unique_ptr<Model> open_with(const SideRequest& request, ModelFiles& files, const Options& options,
                                           Networks& networks) const = 0;

  enum class Start : uint8_t {
    copy,  ///< of the denoiser's tensor of that name
    zeros,
    random,  ///< as PyTorch's layers start
  };

  /// For a tensor of a new one, by its declared name.
  virtual Start start(const std::string& kind, const std::string& tensor) const = 0;
};

}  // namespace gesso
