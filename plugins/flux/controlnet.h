#pragma once

#include <gesso/side_networks.h>

#include "transformer.h"

namespace flux {

/// diffusers' FluxControlNetModel: a shallow FLUX.1 that also sees the control image.
class ControlNet {
 public:
  ControlNet(const gesso::SideRequest& request, const Sizes& denoiser, gesso::ModelFiles& files,
             gesso::Networks& networks);

  /// Also true of the variants that the constructor refuses.
  static bool is_in(const gesso::StoredTensors& tensors);
  static gesso::SideNetworks::Start start(const std::string& tensor);

  /// The denoiser's residuals. `control` is like the inputs' patches.
  AfterBlocks operator()(const Inputs& inputs, const Tensor& control) const;

 private:
  ControlNet(const gesso::Scope& scope, const Sizes& sizes, double scale);

  Transformer transformer_;
  gesso::Linear control_in_;
  std::vector<gesso::Linear> double_out_, single_out_;
  double scale_;
};

}  // namespace flux
