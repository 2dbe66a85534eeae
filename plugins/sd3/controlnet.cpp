#include "controlnet.h"

#include <gesso/parts/single_file.h>

#include <cmath>

namespace sd3 {

using namespace gesso;

namespace {

constexpr int64_t usual_blocks = 12;
const std::string control_matrix = "pos_embed_input.proj.weight";

void refuse_variants(const StoredTensors& stored) {
  const auto refuse = [&](const char* variant) {
    fail(stored.files[0].string(), " is ", variant,
         ", which Gesso does not support. Use one that takes the text and only the latents of a control image.");
  };
  if (!stored.has("context_embedder.weight") || !stored.has("pos_embed.proj.weight"))
    refuse("a ControlNet like Stability AI's for SD3.5 Large");
  if (stored.size(control_matrix, 1) != stored.size("pos_embed.proj.weight", 1))
    refuse("a ControlNet with extra conditioning channels");
}

/// The denoiser's last block has other shapes, and nothing is added after it.
Sizes sizes_of_new(const int64_t* blocks, Sizes s) {
  const int64_t most = s.depth - 1;
  s.depth = blocks != nullptr ? *blocks : std::clamp<int64_t>(most, 1, usual_blocks);
  if (s.depth > most)
    fail("adapter.blocks is ", s.depth, ", but this model has only ", most, " to copy before its last. Lower it.");
  s.dual.erase(s.dual.lower_bound(s.depth), s.dual.end());
  return s;
}

Sizes sizes_of_stored(const StoredTensors& stored, const int64_t* blocks, Sizes s) {
  refuse_variants(stored);
  s.depth = stored.count("transformer_blocks.");
  if (blocks != nullptr && *blocks != s.depth)
    fail("adapter.blocks is ", *blocks, ", but the ControlNet in adapter.init_from has ", s.depth, ". Remove it.");
  s.table_side = static_cast<int64_t>(std::sqrt(stored.size("pos_embed.pos_embed", 1)));
  s.normed_heads = stored.has("transformer_blocks.0.attn.norm_q.weight");
  s.dual.clear();
  for (int64_t i = 0; i < s.depth; ++i) {
    if (stored.has_under(concat("transformer_blocks.", i, ".attn2."))) s.dual.insert(i);
  }
  return s;
}

std::string config_of(const Sizes& s) {
  return parts::json_object({{"_class_name", "SD3ControlNetModel"},
                             {"attention_head_dim", s.head_width},
                             {"num_attention_heads", s.heads},
                             {"caption_projection_dim", s.width},
                             {"num_layers", s.depth},
                             {"dual_attention_layers", parts::json_list(Shape(s.dual.begin(), s.dual.end()))},
                             {"qk_norm", s.normed_heads ? Value("rms_norm") : Value()},
                             {"in_channels", s.channels},
                             {"out_channels", s.channels},
                             {"joint_attention_dim", s.text},
                             {"pooled_projection_dim", s.pooled},
                             {"pos_embed_max_size", s.table_side},
                             {"force_zeros_for_pooled_projection", true}});
}

Sizes sizes_for(const SideRequest& request, const Sizes& denoiser, ModelFiles& files) {
  if (const auto* single = request.options.find<int64_t>("single_blocks"); single != nullptr && *single > 0)
    fail("adapter.single_blocks is ", *single, ", but SD3 has no single blocks. Remove it.");
  const auto* blocks = request.options.find<int64_t>("blocks");
  const Sizes inferred =
      request.stored ? sizes_of_stored(*request.stored, blocks, denoiser) : sizes_of_new(blocks, denoiser);
  if (!files.has(side_config)) files.describe(side_config, config_of(inferred));

  const ConfigFile config = files.config(side_config);
  Sizes sizes(config);
  config.require("attention_head_dim", sizes.head_width, denoiser.head_width, "the model");
  config.require("num_attention_heads", sizes.heads, denoiser.heads, "the model");
  config.require("in_channels", sizes.channels, denoiser.channels, "the model");
  config.require("joint_attention_dim", sizes.text, denoiser.text, "the model");
  config.require("pooled_projection_dim", sizes.pooled, denoiser.pooled, "the model");
  return sizes;
}

double latent_shift(const ConfigFile& vae) {
  return vae.number("shift_factor", 0) * vae.number("scaling_factor", 0.18215);
}

}  // namespace

ControlNet::ControlNet(const SideRequest& request, const Sizes& denoiser, ModelFiles& files, Networks& networks)
    : ControlNet(networks.add({.role = Role::side_network, .folder = side_folder}), sizes_for(request, denoiser, files),
                 files, request.scale) {}

ControlNet::ControlNet(const Scope& scope, const Sizes& s, const ModelFiles& files, double scale)
    : transformer_(scope, s, Role::side_network),
      control_in_(scope / "pos_embed_input.proj", s.channels, s.width, patch_window),
      zeroes_pooled_(files.config(side_config).flag("force_zeros_for_pooled_projection", true)),
      latent_shift_(latent_shift(files.config("vae/config.json"))),
      scale_(scale) {
  for (int64_t i = 0; i < s.depth; ++i) out_.emplace_back(scope / "controlnet_blocks" / i, s.width, s.width);
}

bool ControlNet::is_in(const StoredTensors& tensors) { return tensors.has(control_matrix); }

SideNetworks::Start ControlNet::start(const std::string& tensor) {
  const bool zeros = tensor.starts_with("controlnet_blocks.") || tensor.starts_with("pos_embed_input.") ||
                     tensor == "time_text_embed.text_embedder.linear_1.weight";
  return zeros ? SideNetworks::Start::zeros : SideNetworks::Start::copy;
}

Tensors ControlNet::operator()(Inputs inputs, Tensor control) const {
  if (zeroes_pooled_) {
    inputs.pooled = at::zeros_like(inputs.pooled);
    control = control + latent_shift_;
  }
  Tensors all = transformer_.states(inputs, control_in_(control).flatten(2).mT());
  for (size_t i = 0; Tensor & x : all) {
    x = out_[i++](x);
    if (scale_ != 1) x = scale_ * x;
  }
  return all;
}

}  // namespace sd3
