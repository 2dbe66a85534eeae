// diffusers' T2IAdapter of the type full_adapter_xl. It sees the control image alone.

#include <gesso/parts/single_file.h>

#include "side_network.h"

namespace sdxl {

using namespace gesso;

namespace {

constexpr const char* type = "full_adapter_xl";
constexpr const char* first_weight = "adapter.conv_in.weight";
constexpr int64_t pooling_stage = 2;

struct Residual {
  Residual(const Scope& scope, int64_t width)
      : first(scope / "block1", width, width), second(scope / "block2", width, width, {.size = 1}) {}

  /// LibTorch has no `relu` for meta tensors.
  Tensors operator()(const Tensors& inputs) const {
    return {inputs[0] + second(at::threshold(first(inputs[0]), 0, 0))};
  }

  Conv2d first, second;
};

/// Where one of the adapter's features joins the UNet.
struct Joint {
  size_t place = 0;  ///< among the encoder's outputs
  int64_t width = 0;
};

/// The first level's follows its downsampler, the others' their last transformer, and the last one the middle.
std::vector<Joint> joints_of(const Sizes& s) {
  if (s.down.size() < 2 || s.down.size() > 3 || s.down[0].attends || !s.down[1].attends) {
    fail("A T2I-Adapter needs SDXL's three levels, of which only the first has no attention, and this model's UNet ",
         "has others. Use a ControlNet.");
  }
  const size_t stages = s.down[0].depths.size() + 1;
  std::vector<Joint> all{{.place = stages, .width = s.down[0].width}};
  for (size_t i = 1; i < s.down.size(); ++i) all.push_back({.place = (i + 1) * stages - 1, .width = s.down[i].width});
  if (s.down.size() > pooling_stage) all.push_back({.place = all.back().place + 1, .width = s.middle.width});
  return all;
}

class T2iAdapter {
 public:
  T2iAdapter(const Scope& scope, const ConfigFile& config, const std::vector<Joint>& joints, int64_t factor,
             double scale)
      : factor_(factor),
        colours_(config.size("in_channels", 3)),
        scale_(scale),
        in_(scope / "conv_in", colours_ * factor * factor, joints[0].width) {
    if (colours_ != 1 && colours_ != 3) config.reject("in_channels", "1 or 3");
    for (int64_t i = 0; i < std::ssize(joints); ++i) {
      const Scope inner = scope / "body" / i;
      const int64_t width = joints[i].width;
      Level& level = levels_.emplace_back(Level{.place = joints[i].place, .pools = i == pooling_stage});
      if (i > 0 && joints[i - 1].width != width)
        level.widen.emplace(inner / "in_conv", joints[i - 1].width, width, Window{.size = 1});
      for (int64_t j = 0; j < config.size("num_res_blocks", 2); ++j)
        level.blocks.push_back((inner / "resnets" / j).block<Residual>("AdapterResnetBlock", width));
    }
  }

  Steering operator()(const Tensor& pixels, const Tensor& /*noisy*/, const Context& /*context*/) const {
    Tensors features(levels_.back().place + 1);
    Tensor x = in_(at::pixel_unshuffle(colours_ == 1 ? pixels.mean(1, /*keepdim=*/true) : pixels, factor_));
    for (const Level& level : levels_) {
      if (level.pools) x = at::avg_pool2d(x, 2, 2, 0, /*ceil_mode=*/true);
      if (level.widen) x = (*level.widen)(x);
      for (const Block& block : level.blocks) x = block({x})[0];
      features[level.place] = scaled(x, scale_);
    }
    return {.within = std::move(features)};
  }

 private:
  struct Level {
    size_t place = 0;
    bool pools = false;
    std::optional<Conv2d> widen;
    std::vector<Block> blocks;
  };

  int64_t factor_, colours_;
  double scale_;
  Conv2d in_;
  std::vector<Level> levels_;
};

std::string config_of(const std::optional<StoredTensors>& stored, const Shape& widths, int64_t factor) {
  // SD 1.5's adapters unshuffle by half as much.
  if (stored && stored->size(first_weight, 1) % (factor * factor) != 0) {
    fail(stored->files.at(0).string(), " is a T2I-Adapter for SD 1.5, but the model is SDXL. Use one for SDXL.");
  }
  return parts::json_object({{"_class_name", "T2IAdapter"},
                             {"adapter_type", type},
                             {"in_channels", stored ? stored->size(first_weight, 1) / (factor * factor) : 3},
                             {"channels", parts::json_list(widths)},
                             {"num_res_blocks", stored ? stored->count("adapter.body.0.resnets.") : 2},
                             {"downscale_factor", factor}});
}

}  // namespace

bool is_t2i_adapter(const StoredTensors& tensors) {
  return tensors.has(first_weight) || tensors.has("body.0.block1.weight");
}

SideNetwork open_t2i_adapter(const SideRequest& request, const Steered& unet, ModelFiles& files, Networks& networks) {
  if (request.stored && !request.stored->has(first_weight)) {
    fail(request.stored->files.at(0).string(), " is a T2I-Adapter in TencentARC's original layout, which Gesso does ",
         "not read. Use its diffusers folder or file.");
  }
  const std::vector<Joint> joints = joints_of(unet.sizes);
  const int64_t factor = 2 * unet.reduction;
  Shape widths;
  std::ranges::transform(joints, std::back_inserter(widths), &Joint::width);
  if (!files.has(side_config)) files.describe(side_config, config_of(request.stored, widths, factor));

  const ConfigFile config = files.config(side_config);
  if (config.text("adapter_type", "") != type)
    config.reject("adapter_type", concat(type, " (the others are for SD 1.5)"));
  if (config.sizes("channels") != widths)
    config.reject("channels", parts::json_list(widths) + " to match the model's UNet");
  config.require("downscale_factor", config.size("downscale_factor"), factor, "the VAE");
  const Scope scope = networks.add({.role = Role::side_network, .folder = side_folder});
  return {.steer = T2iAdapter(scope / "adapter", config, joints, factor, request.scale),
          .size_multiple = factor,
          .timesteps = "cubic"};
}

}  // namespace sdxl
