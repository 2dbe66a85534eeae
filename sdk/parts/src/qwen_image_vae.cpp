// Wan's VAE for video, as Qwen-Image has it. Its convolutions are causal in time, so a lone frame meets only the last
// slice of each kernel, and those along time alone never run.

#include <gesso/layers.h>
#include <gesso/ops.h>
#include <gesso/parts/layout.h>
#include <gesso/parts/single_file.h>

#include "autoencoder_layers.h"

namespace gesso::parts {
namespace {

// A single file does not hold these.
const std::vector<double> usual_means{-0.7571, -0.7089, -0.9113, 0.1075,  -0.1745, 0.9653,  -0.1517, 1.5508,
                                      0.4134,  -0.0715, 0.5517,  -0.3632, -0.1922, -0.9497, 0.2503,  -0.2921};
const std::vector<double> usual_deviations{2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
                                           3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916};

struct Sizes {
  explicit Sizes(const ConfigFile& config)
      : levels(config.sizes("dim_mult", {1, 2, 4, 4})),
        base(config.size("base_dim", 96)),
        depth(config.size("num_res_blocks", 2)),
        latent(config.size("z_dim", 16)),
        means(config.numbers("latents_mean", usual_means)),
        deviations(config.numbers("latents_std", usual_deviations)) {
    if (config.has("block_out_channels")) config.reject("block_out_channels", "none, as in Qwen-Image's VAE");
    if (levels.size() != 4) config.reject("dim_mult", "4 numbers");
    if (!config.numbers("attn_scales", {}).empty()) config.reject("attn_scales", "an empty list");
    if (std::ssize(means) != latent) config.reject("latents_mean", "z_dim numbers");
    if (std::ssize(deviations) != latent) config.reject("latents_std", "z_dim numbers");
    for (int64_t& width : levels) width *= base;
  }

  Shape levels;
  int64_t base, depth, latent;
  std::vector<double> means, deviations;
};

Stage frame_convolution(const Scope& scope, int64_t in, int64_t out, int64_t size = 3) {
  const Weight filters = scope.weight("weight", {out, in, size, size, size});
  const Weight bias = scope.weight("bias", {out});
  return [=](const Tensor& x) {
    const Tensor last = filters.get().select(2, -1).contiguous(at::MemoryFormat::ChannelsLast);
    return at::conv2d(x.to(filters.type()), last, bias.get(), 1, size / 2);
  };
}

/// An RMS norm over the channels of each pixel, whose weights have so many `sides`.
Stage channel_norm(const Scope& scope, int64_t width, size_t sides, bool silu) {
  Shape shape(sides, 1);
  shape[0] = width;
  const Weight gamma = scope.weight("gamma", shape);
  return [=](const Tensor& x) {
    const double epsilon = 1e-24 / static_cast<double>(width);  // the original divides by a length of at least 1e-12
    Tensor y = ops::run(ops::RmsModulate{.x = x.flatten(2).mT(), .scale = gamma.get().flatten(), .epsilon = epsilon});
    if (silu) y = ops::activate(y, ops::Activation::silu);
    return y.mT().reshape(x.sizes());
  };
}

Stage resnet(const Scope& scope, int64_t in, int64_t out) {
  const Stages branch{channel_norm(scope / "norm1", in, 4, true), frame_convolution(scope / "conv1", in, out),
                      channel_norm(scope / "norm2", out, 4, true), frame_convolution(scope / "conv2", out, out)};
  const Stages shortcut = in == out ? Stages() : Stages{frame_convolution(scope / "conv_shortcut", in, out, 1)};
  return [=](const Tensor& x) {
    const Tensor change = run(branch, x);
    return run(shortcut, x) + change;
  };
}

Stages middle(const Scope& scope, int64_t width) {
  const Stage first = resnet(scope / "resnets.0", width, width);
  const Stage norm = channel_norm(scope / "attentions.0.norm", width, 3, false);
  const Conv2d qkv(scope / "attentions.0.to_qkv", width, 3 * width, {.size = 1});
  const Conv2d out(scope / "attentions.0.proj", width, width, {.size = 1});
  const auto attention = [=](const Tensor& x) {
    const auto [q, k, v] = unpack<3>(qkv(norm(x)).flatten(2).mT().unsqueeze(2).chunk(3, -1));
    return x + out(ops::attention(q.contiguous(), k.contiguous(), v.contiguous()).mT().reshape(x.sizes()));
  };
  return {first, attention, resnet(scope / "resnets.1", width, width)};
}

void append(Stages& stages, const Stages& more) { stages.insert(stages.end(), more.begin(), more.end()); }

/// They are declared so that an export has them.
void declare_time_convolution(const Scope& scope, int64_t in, int64_t out) {
  const Scope unused = (scope / "time_conv").unused();
  unused.weight("weight", {out, in, 3, 1, 1});
  unused.weight("bias", {out});
}

Stages encoder(const Scope& root, const Sizes& s) {
  const Scope scope = root / "encoder";
  int64_t width = s.base;
  Stages stages{frame_convolution(scope / "conv_in", 3, width)};
  for (int64_t level = 0, index = 0; level < std::ssize(s.levels); ++level) {
    for (int64_t i = 0; i < s.depth; ++i, width = s.levels[level])
      stages.push_back(resnet(scope / "down_blocks" / index++, width, s.levels[level]));
    if (level + 1 == std::ssize(s.levels)) break;
    const Scope halving = scope / "down_blocks" / index++;
    append(stages, {padded_for_halving, Conv2d(halving / "resample.1", width, width, {.stride = 2, .padding = 0})});
    if (level > 0) declare_time_convolution(halving, width, width);
  }
  append(stages, middle(scope / "mid_block", width));
  append(stages,
         {channel_norm(scope / "norm_out", width, 4, true), frame_convolution(scope / "conv_out", width, 2 * s.latent),
          frame_convolution(root / "quant_conv", 2 * s.latent, 2 * s.latent, 1)});
  return stages;
}

Stages decoder(const Scope& root, const Sizes& s) {
  const Scope scope = root / "decoder";
  const Shape levels(s.levels.rbegin(), s.levels.rend());
  int64_t width = levels[0];
  Stages stages{frame_convolution(root / "post_quant_conv", s.latent, s.latent, 1),
                frame_convolution(scope / "conv_in", s.latent, width)};
  append(stages, middle(scope / "mid_block", width));
  for (int64_t level = 0; level < std::ssize(levels); ++level) {
    const Scope block = scope / "up_blocks" / level;
    for (int64_t i = 0; i <= s.depth; ++i, width = levels[level])
      stages.push_back(resnet(block / "resnets" / i, width, levels[level]));
    if (level + 1 == std::ssize(levels)) break;
    append(stages, {doubled, Conv2d(block / "upsamplers.0.resample.1", width, width / 2)});
    if (level < 2) declare_time_convolution(block / "upsamplers.0", width, 2 * width);
    width /= 2;
  }
  append(stages, {channel_norm(scope / "norm_out", width, 4, true), frame_convolution(scope / "conv_out", width, 3)});
  return stages;
}

Layout wan_layout(const Sizes& s) {
  std::vector<Layout::Rule> rules{{"quant_conv", "conv1"}, {"post_quant_conv", "conv2"}};
  const auto add_stage = [&](const std::string& ours, const std::string& theirs) {
    for (const auto& [layer, place] : {std::pair("norm1", "residual.0"),
                                       {"conv1", "residual.2"},
                                       {"norm2", "residual.3"},
                                       {"conv2", "residual.6"},
                                       {"conv_shortcut", "shortcut"}})
      rules.push_back({concat(ours, ".", layer), concat(theirs, ".", place)});
    rules.push_back({ours, theirs});
  };
  for (const std::string half : {"encoder.", "decoder."}) {
    rules.insert(rules.end(), {{half + "conv_in", half + "conv1"},
                               {half + "norm_out", half + "head.0"},
                               {half + "conv_out", half + "head.2"},
                               {half + "mid_block.attentions.0", half + "middle.1"}});
    add_stage(half + "mid_block.resnets.0", half + "middle.0");
    add_stage(half + "mid_block.resnets.1", half + "middle.2");
  }
  add_stage("encoder.down_blocks.#", "encoder.downsamples.#");
  for (int64_t level = 0, index = 0; level < std::ssize(s.levels); ++level) {
    for (int64_t i = 0; i <= s.depth; ++i)
      add_stage(concat("decoder.up_blocks.", level, ".resnets.", i), concat("decoder.upsamples.", index++));
    rules.push_back({concat("decoder.up_blocks.", level, ".upsamplers.0"), concat("decoder.upsamples.", index++)});
  }
  return Layout(std::move(rules));
}

std::string infer_config(const StoredTensors& stored) {
  const bool original = stored.has("conv1.weight");
  if (!original && !stored.has("decoder.norm_out.gamma"))
    fail(stored.files.at(0).string(), " is not Qwen-Image's VAE. Set model.vae to qwen_image_vae.safetensors.");
  const std::string stages = original ? "encoder.downsamples." : "encoder.down_blocks.";
  const int64_t base = stored.size(original ? "encoder.conv1.weight" : "encoder.conv_in.weight");
  return json_object({{"_class_name", "AutoencoderKLQwenImage"},
                      {"base_dim", base},
                      {"num_res_blocks", (stored.count(stages) - 3) / 4},
                      {"z_dim", stored.size(original ? "conv2.weight" : "post_quant_conv.weight")}});
}

NetworkSpec half(Role role, const Sizes& sizes) {
  const auto known_name = [role](const std::string& name) {
    const bool decodes =
        name.starts_with("decoder.") || name.starts_with("post_quant_conv.") || name.starts_with("conv2.");
    return decodes == (role == Role::picture_decoder) ? std::optional(name) : std::nullopt;
  };
  return {.role = role, .folder = "vae", .known_name = known_name, .original = wan_layout(sizes)};
}

Tensor for_each_channel(const std::vector<double>& values, const Tensor& like) {
  return at::tensor(values, at::kDouble).to(at::kFloat).to(like.device()).view({-1, 1, 1});
}

}  // namespace

Autoencoder Autoencoder::of_qwen_image(ModelFiles& files, const Options& options, Networks& networks) {
  const Sizes s(locate_part({"vae", "vae", {"first_stage_model.", "vae."}}, files, options, infer_config));
  const Stages down = encoder(networks.add(half(Role::picture_encoder, s)), s);
  const Stages up = decoder(networks.add(half(Role::picture_decoder, s)), s);
  const auto encode = [=](const Tensor& pixels) {
    const auto [mean, deviation] = distribution_of(run(down, pixels));
    const Tensor unit = for_each_channel(s.deviations, mean);
    return Posterior{.mean = (mean - for_each_channel(s.means, mean)) / unit, .deviation = deviation / unit};
  };
  const auto decode = [=](const Tensor& x) {
    return run(up, x * for_each_channel(s.deviations, x) + for_each_channel(s.means, x));
  };
  return Autoencoder(std::make_shared<const Layers>(Layers{s.latent, 8, encode, decode}));
}

}  // namespace gesso::parts
