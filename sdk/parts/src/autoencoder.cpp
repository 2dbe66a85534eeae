#include <gesso/layers.h>
#include <gesso/ops.h>
#include <gesso/parts/autoencoder.h>

#include "autoencoder_files.h"
#include "autoencoder_layers.h"

namespace gesso::parts {
namespace {

constexpr double epsilon = 1e-6;

struct Sizes {
  explicit Sizes(const ConfigFile& config)
      : levels(config.sizes("block_out_channels")),
        decoder_levels(config.sizes("decoder_block_out_channels", levels)),
        depth(config.size("layers_per_block", 1)),
        groups(config.size("norm_num_groups", 32)),
        latent(config.size("latent_channels", 4)),
        attention(config.flag("mid_block_add_attention", true)),
        quant(config.flag("use_quant_conv", true)),
        post_quant(config.flag("use_post_quant_conv", true)) {
    if (config.text("act_fn", "silu") != "silu") config.reject("act_fn", "silu");
    if (levels.size() > 8) config.reject("block_out_channels", "at most 8 widths");
    if (decoder_levels.size() != levels.size())
      config.reject("decoder_block_out_channels", "as many widths as in block_out_channels");
    for (const Shape& widths : {levels, decoder_levels}) {
      if (std::ranges::any_of(widths, [&](int64_t width) { return width % groups != 0; }))
        config.reject("norm_num_groups", "a divisor of every block_out_channels");
    }
  }

  Shape levels, decoder_levels;
  int64_t depth, groups, latent;
  bool attention, quant, post_quant;
};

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
  const Linear q(scope / "to_q", width, width);
  const Linear k(scope / "to_k", width, width);
  const Linear v(scope / "to_v", width, width);
  const Linear out(scope / "to_out.0", width, width);
  return [=](const Tensor& x) {
    const Tensor tokens = norm(x).flatten(2).mT().unsqueeze(2).contiguous();
    return x + out(ops::attention(q(tokens), k(tokens), v(tokens))).mT().reshape(x.sizes());
  };
}

void add_middle(Stages& stages, const Scope& scope, int64_t width, const Sizes& sizes) {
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
    stages.emplace_back(padded_for_halving);
    stages.emplace_back(Conv2d(block / "downsamplers.0.conv", width, width, {.stride = 2, .padding = 0}));
  }
  add_middle(stages, scope / "mid_block", width, sizes);
  stages.push_back(norm_silu_conv({scope / "conv_norm_out", sizes.groups, width, epsilon},
                                  {scope / "conv_out", width, 2 * sizes.latent}));
  if (sizes.quant) stages.emplace_back(Conv2d(root / "quant_conv", 2 * sizes.latent, 2 * sizes.latent, {.size = 1}));
  return stages;
}

Stages decoder(const Scope& root, const Sizes& sizes) {
  const Scope scope = root / "decoder";
  const Shape levels(sizes.decoder_levels.rbegin(), sizes.decoder_levels.rend());
  int64_t width = levels.front();
  Stages stages;
  if (sizes.post_quant) stages.emplace_back(Conv2d(root / "post_quant_conv", sizes.latent, sizes.latent, {.size = 1}));
  stages.emplace_back(Conv2d(scope / "conv_in", sizes.latent, width));
  add_middle(stages, scope / "mid_block", width, sizes);
  for (int64_t level = 0; level < std::ssize(levels); ++level) {
    const Scope block = scope / "up_blocks" / level;
    for (int64_t i = 0; i <= sizes.depth; ++i) {
      stages.push_back(resnet(block / "resnets" / i, width, levels[level], sizes));
      width = levels[level];
    }
    if (level + 1 == std::ssize(levels)) break;
    stages.emplace_back(doubled);
    stages.emplace_back(Conv2d(block / "upsamplers.0.conv", width, width));
  }
  stages.push_back(
      norm_silu_conv({scope / "conv_norm_out", sizes.groups, width, epsilon}, {scope / "conv_out", width, 3}));
  return stages;
}

/// FLUX.2 normalises each channel of the folded latents with statistics from its training.
struct Statistics {
  Statistics(const Scope& scope, const ConfigFile& config, const Sizes& sizes)
      : means(scope.buffer("bn.running_mean", {4 * sizes.latent})),
        variances(scope.buffer("bn.running_var", {4 * sizes.latent})),
        least_variance(config.number("batch_norm_eps", 1e-4)) {}

  Tensor mean() const { return means.get().to(at::kFloat).view({-1, 1, 1}); }
  Tensor deviation() const { return (variances.get().to(at::kFloat) + least_variance).sqrt().view({-1, 1, 1}); }

  Weight means, variances;
  double least_variance;
};

}  // namespace

Autoencoder::Autoencoder(const VaePart& part, ModelFiles& files, const Options& options, Networks& networks) {
  const ConfigFile config = locate_vae(part, files, options);
  if (config.has("latents_mean")) config.reject("latents_mean", "null");
  const Sizes sizes(config);
  const Scope first = networks.add(vae_half(Role::picture_encoder, part, std::ssize(sizes.levels)));
  const Scope second = networks.add(vae_half(Role::picture_decoder, part, std::ssize(sizes.levels)));
  const Stages down = encoder(first, sizes);
  const Stages up = decoder(second, sizes);
  const double shift = config.number("shift_factor", 0);
  const double scaling = config.number("scaling_factor", 0.18215);
  Layers layers{.channels = sizes.latent,
                .reduction = int64_t{1} << (sizes.levels.size() - 1),
                .encode =
                    [=](const Tensor& pixels) {
                      const auto [mean, deviation] = distribution_of(run(down, pixels));
                      return Posterior{.mean = (mean - shift) * scaling, .deviation = deviation * scaling};
                    },
                .decode = [=](const Tensor& latents) { return run(up, latents / scaling + shift); }};
  if (part.folds) {
    layers.channels *= 4;
    layers.reduction *= 2;
    layers.encode = [down, statistics = Statistics(first, config, sizes)](const Tensor& pixels) {
      const Tensor mean = distribution_of(run(down, pixels)).mean;
      const Tensor latents = (fold_patches(mean) - statistics.mean()) / statistics.deviation();
      return Posterior{.mean = latents, .deviation = at::zeros_like(latents)};
    };
    layers.decode = [up, statistics = Statistics(second, config, sizes)](const Tensor& latents) {
      return run(up, unfold_patches(latents * statistics.deviation() + statistics.mean()));
    };
  }
  layers_ = std::make_shared<const Layers>(std::move(layers));
}

int64_t Autoencoder::channels() const { return layers_->channels; }

int64_t Autoencoder::reduction() const { return layers_->reduction; }

Shape Autoencoder::latent_shape(const SampleRequest& request) const {
  return {1, channels(), request.height / reduction(), request.width / reduction()};
}

Posterior Autoencoder::encode(const Tensor& pixels) const { return layers_->encode(pixels); }

Tensor Autoencoder::decode(const Tensor& latents) const { return layers_->decode(latents).to(at::kFloat); }

Tensor fold_patches(const Tensor& x) {
  return x.unflatten(3, {-1, 2}).unflatten(2, {-1, 2}).permute({0, 1, 3, 5, 2, 4}).flatten(1, 3);
}

Tensor unfold_patches(const Tensor& x) {
  return x.unflatten(1, {-1, 2, 2}).permute({0, 1, 4, 2, 5, 3}).flatten(4).flatten(2, 3);
}

Tensor with_channels_last(const Tensor& x) { return x.unflatten(1, {-1, 4}).transpose(1, 2).flatten(1, 2); }

Tensor with_channels_first(const Tensor& x) { return x.unflatten(1, {4, -1}).transpose(1, 2).flatten(1, 2); }

}  // namespace gesso::parts
