#include <gesso/layers.h>
#include <gesso/ops.h>
#include <gesso/parts/autoencoder.h>

namespace gesso::parts {
namespace {

constexpr double epsilon = 1e-6;

struct Sizes {
  explicit Sizes(const ConfigFile& config)
      : levels(config.sizes("block_out_channels")),
        depth(config.size("layers_per_block", 1)),
        groups(config.size("norm_num_groups", 32)),
        latent(config.size("latent_channels", 4)),
        attention(config.flag("mid_block_add_attention", true)),
        quant(config.flag("use_quant_conv", true)),
        post_quant(config.flag("use_post_quant_conv", true)) {
    if (config.text("act_fn", "silu") != "silu") config.reject("act_fn", "silu");
    if (std::ranges::any_of(levels, [&](int64_t width) { return width % groups != 0; })) {
      config.reject("norm_num_groups", "a divisor of every block_out_channels");
    }
  }

  Shape levels;
  int64_t depth, groups, latent;
  bool attention, quant, post_quant;
};

/// Both halves of the VAE are a plain sequence of these.
using Stage = std::function<Tensor(const Tensor&)>;
using Stages = std::vector<Stage>;

Tensor run(const Stages& stages, Tensor x) {
  for (const Stage& stage : stages) x = stage(x);
  return x;
}

Stage norm_silu_conv(const GroupNorm& norm, const Conv2d& conv) {
  return [=](const Tensor& x) { return conv(norm.then_silu(x)); };
}

Stage resnet(const Scope& scope, int64_t in, int64_t out, const Sizes& sizes) {
  const Stages branch{norm_silu_conv({scope / "norm1", sizes.groups, in, epsilon}, {scope / "conv1", in, out}),
                      norm_silu_conv({scope / "norm2", sizes.groups, out, epsilon}, {scope / "conv2", out, out})};
  Stages shortcut;
  if (in != out) shortcut.emplace_back(Conv2d(scope / "conv_shortcut", in, out, {.size = 1}));
  return [=](const Tensor& x) {
    const Tensor change = run(branch, x);
    return run(shortcut, x) + change;
  };
}

/// One head over all positions.
Stage self_attention(const Scope& scope, int64_t width, const Sizes& sizes) {
  const GroupNorm norm(scope / "group_norm", sizes.groups, width, epsilon);
  const Linear qkv(scope, width, {{"to_q", width}, {"to_k", width}, {"to_v", width}});
  const Linear out(scope / "to_out.0", width, width);
  return [=](const Tensor& x) {
    const Tensors part = qkv.parts(norm(x).flatten(2).mT().unsqueeze(2));
    return x + out(ops::attention(part[0], part[1], part[2])).mT().reshape(x.sizes());
  };
}

void add_middle(Stages& stages, const Scope& scope, const Sizes& sizes) {
  const int64_t width = sizes.levels.back();
  stages.push_back(resnet(scope / "resnets.0", width, width, sizes));
  if (sizes.attention) stages.push_back(self_attention(scope / "attentions.0", width, sizes));
  stages.push_back(resnet(scope / "resnets.1", width, width, sizes));
}

Stages encoder(const Scope& root, const Sizes& sizes) {
  const Scope scope = root / "encoder";
  int64_t width = sizes.levels.front();
  Stages stages{Conv2d(scope / "conv_in", 3, width)};
  for (int64_t level = 0; level < std::ssize(sizes.levels); ++level) {
    const Scope block = scope / "down_blocks" / level;
    for (int64_t i = 0; i < sizes.depth; ++i) {
      stages.push_back(resnet(block / "resnets" / i, width, sizes.levels[level], sizes));
      width = sizes.levels[level];
    }
    if (level + 1 == std::ssize(sizes.levels)) break;
    stages.emplace_back([](const Tensor& x) { return at::constant_pad_nd(x, {0, 1, 0, 1}); });
    stages.emplace_back(Conv2d(block / "downsamplers.0.conv", width, width, {.stride = 2, .padding = 0}));
  }
  add_middle(stages, scope / "mid_block", sizes);
  stages.push_back(norm_silu_conv({scope / "conv_norm_out", sizes.groups, width, epsilon},
                                  {scope / "conv_out", width, 2 * sizes.latent}));
  if (sizes.quant) stages.emplace_back(Conv2d(root / "quant_conv", 2 * sizes.latent, 2 * sizes.latent, {.size = 1}));
  return stages;
}

Stages decoder(const Scope& root, const Sizes& sizes) {
  const Scope scope = root / "decoder";
  const Shape levels(sizes.levels.rbegin(), sizes.levels.rend());
  int64_t width = levels.front();
  Stages stages;
  if (sizes.post_quant) stages.emplace_back(Conv2d(root / "post_quant_conv", sizes.latent, sizes.latent, {.size = 1}));
  stages.emplace_back(Conv2d(scope / "conv_in", sizes.latent, width));
  add_middle(stages, scope / "mid_block", sizes);
  for (int64_t level = 0; level < std::ssize(levels); ++level) {
    const Scope block = scope / "up_blocks" / level;
    for (int64_t i = 0; i <= sizes.depth; ++i) {
      stages.push_back(resnet(block / "resnets" / i, width, levels[level], sizes));
      width = levels[level];
    }
    if (level + 1 == std::ssize(levels)) break;
    stages.emplace_back([](const Tensor& x) { return at::upsample_nearest2d(x, {2 * x.size(2), 2 * x.size(3)}); });
    stages.emplace_back(Conv2d(block / "upsamplers.0.conv", width, width));
  }
  stages.push_back(
      norm_silu_conv({scope / "conv_norm_out", sizes.groups, width, epsilon}, {scope / "conv_out", width, 3}));
  return stages;
}

/// The halves share their files, so each passes over the other's tensors.
NetworkSpec half(Role role, const std::string& folder) {
  return {
      .role = role, .folder = folder, .declared_name = [role](const std::string& stored) -> std::optional<std::string> {
        const bool decodes = stored.starts_with("decoder.") || stored.starts_with("post_quant_conv.");
        return decodes == (role == Role::picture_decoder) ? std::optional(stored) : std::nullopt;
      }};
}

}  // namespace

struct Autoencoder::Layers {
  Sizes sizes;
  double shift, scaling;
  Stages encoder, decoder;
};

Autoencoder::Autoencoder(const ModelFiles& files, const std::string& folder, Networks& networks) {
  const ConfigFile config = files.config(folder + "/config.json");
  const Sizes sizes(config);
  layers_ = std::make_shared<const Layers>(
      Layers{.sizes = sizes,
             .shift = config.number("shift_factor", 0),
             .scaling = config.number("scaling_factor", 0.18215),
             .encoder = encoder(networks.add(half(Role::picture_encoder, folder)), sizes),
             .decoder = decoder(networks.add(half(Role::picture_decoder, folder)), sizes)});
}

int64_t Autoencoder::channels() const { return layers_->sizes.latent; }

int64_t Autoencoder::reduction() const { return int64_t{1} << (layers_->sizes.levels.size() - 1); }

Posterior Autoencoder::encode(const Tensor& pixels) const {
  const Tensors moments = run(layers_->encoder, pixels).to(at::kFloat).chunk(2, 1);
  return {.mean = (moments[0] - layers_->shift) * layers_->scaling,
          .deviation = at::exp(0.5 * moments[1].clamp(-30, 20)) * layers_->scaling};
}

Tensor Autoencoder::decode(const Tensor& latents) const {
  return run(layers_->decoder, latents / layers_->scaling + layers_->shift).to(at::kFloat);
}

}  // namespace gesso::parts
