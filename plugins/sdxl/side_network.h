#pragma once

#include <gesso/side_networks.h>

#include "unet.h"

/// ControlNets and T2I-Adapters.
namespace sdxl {

inline constexpr const char* controlnet_kind = "controlnet";
inline constexpr const char* t2i_adapter_kind = "t2i_adapter";

/// The UNet that a side network must fit.
struct Steered {
  const Sizes& sizes;
  int64_t reduction = 0;  ///< how many pixels a latent spans
};

struct SideNetwork {
  /// The control image's pixels are from 0 to 1.
  std::function<Steering(const Tensor& pixels, const Tensor& noisy, const Context& context)> steer;
  int64_t size_multiple = 0;
  const char* timesteps = "uniform";
  bool steers_negative = true;  ///< whether CFG's negative pass takes what it adds
};

inline Tensor scaled(const Tensor& x, double scale) { return scale == 1 ? x : x * scale; }

/// These two are also true for the relatives that opening refuses by name.
bool is_controlnet(const gesso::StoredTensors& tensors);
bool is_t2i_adapter(const gesso::StoredTensors& tensors);

SideNetwork open_controlnet(const gesso::SideRequest& request, const Steered& unet, gesso::ModelFiles& files,
                            gesso::Networks& networks);
SideNetwork open_t2i_adapter(const gesso::SideRequest& request, const Steered& unet, gesso::ModelFiles& files,
                             gesso::Networks& networks);

gesso::SideNetworks::Start controlnet_start(const std::string& tensor);

}  // namespace sdxl
