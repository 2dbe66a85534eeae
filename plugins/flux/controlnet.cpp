#include "controlnet.h"

#include <gesso/parts/single_file.h>

namespace flux {

using namespace gesso;

namespace {

constexpr int64_t usual_blocks = 4;

void refuse_variants(const StoredTensors& stored) {
  const auto refuse = [&](const char* variant) {
    fail(stored.files[0].string(), " is ", variant,
         ", which Gesso does not support. Use one that takes only the latents of a control image.");
  };
  if (stored.has_under("controlnet_mode_embedder.")) refuse("a union ControlNet with modes");
  if (stored.has_under("input_hint_block.")) refuse("a ControlNet with XLabs' hint block");
  if (stored.size("controlnet_x_embedder.weight", 1) != stored.size("x_embedder.weight", 1))
    refuse("a ControlNet with extra conditioning channels");
}

/// Of those under `path`, of which the denoiser has `most`. `key` is their option.
int64_t block_count(const SideRequest& request, const std::string& key, const std::string& path, int64_t most) {
  const auto* chosen = request.options.find<int64_t>(key);
  if (request.stored) {
    const int64_t count = request.stored->count(path);
    if (chosen != nullptr && *chosen != count)
      fail("adapter.", key, " is ", *chosen, ", but the ControlNet in adapter.init_from has ", count, ". Remove it.");
    return count;
  }
  if (chosen != nullptr && *chosen > most)
    fail("adapter.", key, " is ", *chosen, ", but this model has only ", most, " to copy. Lower it.");
  return chosen != nullptr ? *chosen : std::min(usual_blocks, most);
}

std::string config_for(const SideRequest& request, const Sizes& s) {
  return parts::json_object(
      {{"_class_name", "FluxControlNetModel"},
       {"attention_head_dim", s.head_width},
       {"num_attention_heads", s.heads},
       {"axes_dims_rope", parts::json_list(s.rope_axes)},
       {"num_layers", block_count(request, "blocks", "transformer_blocks.", s.double_blocks)},
       {"num_single_layers", block_count(request, "single_blocks", "single_transformer_blocks.", s.single_blocks)},
       {"in_channels", s.patch},
       {"joint_attention_dim", s.text},
       {"pooled_projection_dim", s.pooled},
       {"guidance_embeds",
        request.stored ? request.stored->has_under("time_text_embed.guidance_embedder.") : s.guided}});
}

Sizes sizes_for(const SideRequest& request, const Sizes& denoiser, ModelFiles& files) {
  if (request.stored) refuse_variants(*request.stored);
  const std::string inferred = config_for(request, denoiser);
  if (!files.has(side_config)) files.describe(side_config, inferred);

  const ConfigFile config = files.config(side_config);
  Sizes sizes(config, Generation::flux1);
  config.require("attention_head_dim", sizes.head_width, denoiser.head_width, "the model");
  config.require("num_attention_heads", sizes.heads, denoiser.heads, "the model");
  config.require("in_channels", sizes.patch, denoiser.patch, "the model");
  config.require("joint_attention_dim", sizes.text, denoiser.text, "the model");
  config.require("pooled_projection_dim", sizes.pooled, denoiser.pooled, "the model");
  return sizes;
}

}  // namespace

ControlNet::ControlNet(const SideRequest& request, const Sizes& denoiser, ModelFiles& files, Networks& networks)
    : ControlNet(networks.add({.role = Role::side_network, .folder = side_folder}), sizes_for(request, denoiser, files),
                 request.scale) {}

ControlNet::ControlNet(const Scope& scope, const Sizes& s, double scale)
    : transformer_(scope, s, Role::side_network),
      control_in_(scope / "controlnet_x_embedder", s.patch, s.width),
      scale_(scale) {
  for (int64_t i = 0; i < s.double_blocks; ++i)
    double_out_.emplace_back(scope / "controlnet_blocks" / i, s.width, s.width);
  for (int64_t i = 0; i < s.single_blocks; ++i)
    single_out_.emplace_back(scope / "controlnet_single_blocks" / i, s.width, s.width);
}

bool ControlNet::is_in(const StoredTensors& tensors) {
  return (tensors.has("controlnet_x_embedder.weight") && tensors.has("x_embedder.weight")) ||
         (tensors.has_under("input_hint_block.") && tensors.has_under("double_blocks."));
}

SideNetworks::Start ControlNet::start(const std::string& tensor) {
  return tensor.starts_with("controlnet_") ? SideNetworks::Start::zeros : SideNetworks::Start::copy;
}

AfterBlocks ControlNet::operator()(const Inputs& inputs, const Tensor& control) const {
  const auto scaled = [&](const Tensor& x) { return scale_ == 1 ? x : scale_ * x; };
  const int64_t words = inputs.text.size(1);
  AfterBlocks all = transformer_.states(inputs, control_in_(tokens_of(control)));
  for (size_t i = 0; Tensor & x : all.double_blocks) x = scaled(double_out_[i++](x));
  for (size_t i = 0; Tensor & x : all.single_blocks)
    x = at::constant_pad_nd(scaled(single_out_[i++](x.slice(1, words))), {0, 0, words, 0});
  return all;
}

}  // namespace flux
