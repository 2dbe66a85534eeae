// diffusers' ControlNetModel: a copy of the UNet's encoder that also sees the control image.

#include <gesso/parts/single_file.h>

#include <bit>

#include "files.h"
#include "side_network.h"

namespace sdxl {

using namespace gesso;
using parts::json_list;

namespace {

constexpr const char* hint_path = "controlnet_cond_embedding";
constexpr const char* hint_key = "conditioning_embedding_out_channels";
constexpr const char* pooling_key = "global_pool_conditions";
constexpr const char* original_prefix = "control_model.";

/// Each width after the first halves the control image, until it has the latents' size.
Shape usual_hint_widths(int64_t reduction) {
  Shape widths{16, 32, 96, 256};
  widths.resize(std::bit_width(static_cast<uint64_t>(reduction)), widths.back());
  return widths;
}

struct HintEmbedding {
  HintEmbedding(const Scope& scope, const Shape& widths, int64_t out) {
    layers.emplace_back(scope / "conv_in", 3, widths[0]);
    for (int64_t i = 0; i + 1 < std::ssize(widths); ++i) {
      layers.emplace_back(scope / "blocks" / (2 * i), widths[i], widths[i]);
      layers.emplace_back(scope / "blocks" / (2 * i + 1), widths[i], widths[i + 1], Window{.stride = 2});
    }
    layers.emplace_back(scope / "conv_out", widths.back(), out);
  }

  Tensors operator()(const Tensors& inputs) const {
    Tensor x = layers[0](inputs[0]);
    for (size_t i = 1; i < layers.size(); ++i) x = layers[i](at::silu(x));
    return {x};
  }

  std::vector<Conv2d> layers;
};

class ControlNet {
 public:
  ControlNet(const Scope& scope, const ConfigFile& config, const Sizes& s, const Shape& hint_widths, double scale)
      : embedding_(scope, s),
        hint_(
            (scope / hint_path).block<HintEmbedding>("ControlNetConditioningEmbedding", hint_widths, s.down[0].width)),
        encoder_(scope, s),
        scale_(scale),
        pools_(config.flag(pooling_key, false)) {
    const std::string key = "controlnet_conditioning_channel_order";
    const std::string order = config.text(key, "rgb");
    if (order != "rgb" && order != "bgr") config.reject(key, "rgb or bgr");
    bgr_ = order == "bgr";
    const Shape& widths = encoder_.widths();
    for (int64_t i = 0; i < std::ssize(widths); ++i) {
      exits_.emplace_back(
          i + 1 < std::ssize(widths) ? scope / "controlnet_down_blocks" / i : scope / "controlnet_mid_block", widths[i],
          widths[i], Window{.size = 1});
    }
  }

  Steering operator()(const Tensor& pixels, const Tensor& noisy, const Context& context) const {
    Steering hint{.within = hint_({bgr_ ? pixels.flip(1) : pixels})};
    Tensors outputs = encoder_(noisy, embedding_(context), context.text, std::move(hint));
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i] = scaled(exits_[i](outputs[i]), scale_);
      if (pools_) outputs[i] = outputs[i].mean({2, 3}, /*keepdim=*/true);
    }
    return {.after = std::move(outputs)};
  }

 private:
  TimeEmbedding embedding_;
  Block hint_;
  Encoder encoder_;
  std::vector<Conv2d> exits_;
  double scale_;
  bool pools_, bgr_ = false;
};

parts::Layout original_layout(const Steered& unet) {
  std::vector<parts::Layout::Rule> rules = original_names(unet.sizes);
  rules.push_back({"controlnet_down_blocks.#", "zero_convs.#.0"});
  rules.push_back({"controlnet_mid_block", "middle_block_out.0"});
  std::vector<std::string> layers{"conv_in"};
  for (size_t i = 0; i + 2 < 2 * usual_hint_widths(unet.reduction).size(); ++i) layers.push_back(concat("blocks.", i));
  layers.emplace_back("conv_out");
  for (size_t i = 0; i < layers.size(); ++i)
    rules.push_back({concat(hint_path, ".", layers[i]), concat("input_hint_block.", 2 * i)});
  return parts::Layout(std::move(rules));
}

std::string config_of(const Sizes& s, const Shape& hint_widths) {
  Shape widths;
  Shape heads;
  std::vector<std::string> types;
  std::string depths;
  for (const Sizes::Level& level : s.down) {
    widths.push_back(level.width);
    heads.push_back(level.heads);
    types.emplace_back(level.attends ? "CrossAttnDownBlock2D" : "DownBlock2D");
    depths += concat(depths.empty() ? "[" : ", ", depths_json(level.depths));
  }
  std::vector<std::pair<std::string, Value>> fields{
      {"_class_name", "ControlNetModel"},
      {"in_channels", s.in_channels},
      {"block_out_channels", json_list(widths)},
      {"attention_head_dim", json_list(heads)},
      {"layers_per_block", std::ssize(s.down[0].depths)},
      {"down_block_types", json_list(types)},
      {"mid_block_type", s.middle.attends ? "UNetMidBlock2DCrossAttn" : "UNetMidBlock2D"},
      {"transformer_layers_per_block", depths + "]"},
      {"cross_attention_dim", s.text},
      {"norm_num_groups", s.groups},
      {"norm_eps", s.epsilon},
      {"use_linear_projection", s.xl},
      {hint_key, json_list(hint_widths)}};
  if (s.xl) {
    fields.insert(fields.end(), {{"addition_embed_type", "text_time"},
                                 {"addition_time_embed_dim", s.size_features},
                                 {"projection_class_embeddings_input_dim", s.added}});
  }
  return parts::json_object(fields);
}

/// The UNet's levels, with the transformers and the hint's widths that the file has, in either layout.
std::string config_of(const StoredTensors& stored, const Steered& unet) {
  const parts::Layout layout = original_layout(unet);
  const auto in_file = [&, original = stored.has_under("zero_convs.")](const std::string& name) {
    return original ? layout(name).name : name;
  };
  Sizes sizes = unet.sizes;
  sizes.xl = stored.has(in_file("add_embedding.linear_1.weight"));
  const auto measure = [&](Sizes::Level& level, const std::string& path) {
    level.attends = stored.has(in_file(path + ".attentions.0.norm.weight"));
    for (size_t i = 0; i < level.depths.size() && level.attends; ++i) {
      const std::string blocks = in_file(concat(path, ".attentions.", i, ".transformer_blocks."));
      level.depths[i] = stored.count(blocks);
      if (level.depths[i] > 0) sizes.text = stored.size(blocks + "0.attn2.to_k.weight", 1);
    }
  };
  for (size_t i = 0; i < sizes.down.size(); ++i) measure(sizes.down[i], concat("down_blocks.", i));
  measure(sizes.middle, "mid_block");
  // The middle has the last level's depth.
  if (Sizes::Level& last = sizes.down.back(); !last.attends) std::ranges::fill(last.depths, sizes.middle.depths[0]);

  Shape hint_widths{stored.size(in_file(concat(hint_path, ".conv_in.weight")))};
  for (size_t i = 1; i < usual_hint_widths(unet.reduction).size(); ++i)
    hint_widths.push_back(stored.size(in_file(concat(hint_path, ".blocks.", 2 * i - 1, ".weight"))));
  return config_of(sizes, hint_widths);
}

/// Null unless the tensors are those of a relative that Gesso does not support.
const char* relative_in(const StoredTensors& file) {
  for (const auto& [mark, name] : {std::pair("task_embedding", "a union ControlNet"),
                                   {"lora_controlnet", "a Control-LoRA"},
                                   {"lllite_unet_", "a ControlNet-LLLite"},
                                   {"down_blocks.0.ctrl_to_base.", "a ControlNet-XS"},
                                   {"difference", "a ControlNet's difference from its base model"}}) {
    if (file.has_under(mark) || file.has_under(concat(original_prefix, mark))) return name;
  }
  return nullptr;
}

StoredTensors own_tensors(const StoredTensors& file) {
  return file.has_under(original_prefix) ? file.under(original_prefix) : file;
}

Sizes fitting_sizes(const ConfigFile& config, const Sizes& unet) {
  const auto family = [](bool xl) { return xl ? "SDXL" : "SD 1.5"; };
  if (config.has("addition_embed_type") != unet.xl) {
    fail("The ControlNet is one for ", family(!unet.xl), ", but the model is ", family(unet.xl),
         ". Use a ControlNet that was made for ", family(unet.xl), ".");
  }
  Sizes own(config, unet.xl ? Generation::sdxl : Generation::sd15);
  const std::string other = "the model's UNet";
  if (!std::ranges::equal(own.down, unet.down, {}, &Sizes::Level::width, &Sizes::Level::width))
    config.reject("block_out_channels", "those of " + other);
  config.require("layers_per_block", std::ssize(own.down[0].depths), std::ssize(unet.down[0].depths), other);
  config.require("in_channels", own.in_channels, unet.in_channels, other);
  config.require("cross_attention_dim", own.text, unet.text, other);
  config.require("addition_time_embed_dim", own.size_features, unet.size_features, other);
  config.require("projection_class_embeddings_input_dim", own.added, unet.added, other);
  config.require("conditioning_channels", config.size("conditioning_channels", 3), 3, "an RGB image");
  return own;
}

}  // namespace

bool is_controlnet(const StoredTensors& tensors) {
  const StoredTensors own = own_tensors(tensors);
  return own.has_under("controlnet_down_blocks.") || own.has_under("zero_convs.") || relative_in(tensors) != nullptr;
}

SideNetwork open_controlnet(const SideRequest& request, const Steered& unet, ModelFiles& files, Networks& networks) {
  for (const char* option : {"blocks", "single_blocks"}) {
    if (request.options.find<int64_t>(option) != nullptr)
      fail("adapter.", option, " is for transformers. A UNet's ControlNet copies its whole encoder. Remove it.");
  }
  if (request.stored) {
    if (const char* relative = relative_in(*request.stored)) {
      fail(request.stored->files.at(0).string(), " is ", relative,
           ", which Gesso does not support. Use a whole ControlNet for one kind of control image.");
    }
    files.locate(side_folder, own_tensors(*request.stored));
  }
  const Shape usual = usual_hint_widths(unet.reduction);
  if (!files.has(side_config)) {
    files.describe(side_config,
                   request.stored ? config_of(own_tensors(*request.stored), unet) : config_of(unet.sizes, usual));
  }
  const ConfigFile config = files.config(side_config);
  const Sizes sizes = fitting_sizes(config, unet.sizes);
  const Shape hint_widths = config.sizes(hint_key, usual);
  if (hint_widths.size() != usual.size()) config.reject(hint_key, concat(usual.size(), " numbers to match the VAE"));
  const Scope scope =
      networks.add({.role = Role::side_network, .folder = side_folder, .original = original_layout(unet)});
  return {.steer = ControlNet(scope, config, sizes, hint_widths, request.scale),
          .size_multiple = unet.reduction,
          .steers_negative = !config.flag(pooling_key, false)};
}

SideNetworks::Start controlnet_start(const std::string& tensor) {
  using Start = SideNetworks::Start;
  if (!tensor.starts_with("controlnet_")) return Start::copy;
  return tensor.starts_with(hint_path) && !tensor.starts_with(concat(hint_path, ".conv_out.")) ? Start::random
                                                                                               : Start::zeros;
}

}  // namespace sdxl
