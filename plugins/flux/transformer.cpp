#include "transformer.h"

#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>

#include <numeric>

namespace flux {

using namespace gesso;

namespace {

constexpr int64_t mlp_ratio = 4;
constexpr int64_t time_features = 256;
constexpr double rope_base = 10000;

template <size_t count>
std::array<Tensor, count> unpack(const Tensors& tensors) {
  std::array<Tensor, count> result;
  std::ranges::copy_n(tensors.begin(), count, result.begin());
  return result;
}

Tensor gelu_tanh(const Tensor& x) { return ops::activate(x, ops::Activation::gelu_tanh); }

/// Splits q, k and v into heads, and normalises and rotates the first two.
struct Heads {
  Heads(const Scope& q_scope, const Scope& k_scope, const Sizes& sizes)
      : count(sizes.heads),
        q_norm(q_scope.weight("weight", {sizes.head_width})),
        k_norm(k_scope.weight("weight", {sizes.head_width})) {}

  std::array<Tensor, 3> operator()(const Tensors& qkv, const Tensor& rotation) const {
    return {ops::norm_rope(ops::split_heads(qkv[0], count), q_norm, rotation),
            ops::norm_rope(ops::split_heads(qkv[1], count), k_norm, rotation), ops::split_heads(qkv[2], count)};
  }

  int64_t count;
  Weight q_norm, k_norm;
};

struct StreamNames {
  const char *modulation, *q, *k, *v, *q_norm, *k_norm, *out, *mlp;
};
constexpr StreamNames image_names{"norm1", "to_q", "to_k", "to_v", "norm_q", "norm_k", "to_out.0", "ff"};
constexpr StreamNames text_names{"norm1_context", "add_q_proj",   "add_k_proj", "add_v_proj",
                                 "norm_added_q",  "norm_added_k", "to_add_out", "ff_context"};

/// The image half or the text half of a double block. The halves meet only in attention.
struct Stream {
  Stream(const Scope& scope, const StreamNames& names, const Sizes& s)
      : modulation(scope / names.modulation / "linear", s.width, 6 * s.width),
        qkv(scope / "attn", s.width, {{names.q, s.width}, {names.k, s.width}, {names.v, s.width}}),
        heads(scope / "attn" / names.q_norm, scope / "attn" / names.k_norm, s),
        out(scope / "attn" / names.out, s.width, s.width),
        mlp_in(scope / names.mlp / "net.0.proj", s.width, mlp_ratio * s.width),
        mlp_out(scope / names.mlp / "net.2", mlp_ratio * s.width, s.width) {}

  /// Shift, scale and gate for attention, then the same for the MLP.
  Tensors modulate(const Tensor& vec) const { return modulation(vec).chunk(6, -1); }

  std::array<Tensor, 3> before_attention(const Tensor& x, const Tensors& mod, const Tensor& rotation) const {
    return heads(qkv.parts(ops::norm_modulate(x, mod[0], mod[1])), rotation);
  }

  Tensor after_attention(const Tensor& x, const Tensors& mod, const Tensor& attended) const {
    const Tensor y = ops::gated_residual(x, mod[2], out(attended));
    return ops::gated_residual(y, mod[5], mlp_out(gelu_tanh(mlp_in(ops::norm_modulate(y, mod[3], mod[4])))));
  }

  Linear modulation, qkv;
  Heads heads;
  Linear out, mlp_in, mlp_out;
};

struct DoubleBlock {
  DoubleBlock(const Scope& scope, const Sizes& sizes)
      : text(scope, text_names, sizes), image(scope, image_names, sizes) {}

  Tensors operator()(const Tensors& inputs) const {
    const auto [txt, img, vec, rotation] = unpack<4>(inputs);
    const Shape lengths{txt.size(1), img.size(1)};
    const Tensors rotations = rotation.split_with_sizes(lengths);
    const Tensors txt_mod = text.modulate(vec);
    const Tensors img_mod = image.modulate(vec);

    auto qkv = text.before_attention(txt, txt_mod, rotations[0]);
    std::ranges::transform(qkv, image.before_attention(img, img_mod, rotations[1]), qkv.begin(),
                           [](const Tensor& first, const Tensor& second) { return at::cat({first, second}, 1); });
    const Tensors attended = ops::attention(qkv[0], qkv[1], qkv[2]).split_with_sizes(lengths, 1);
    return {text.after_attention(txt, txt_mod, attended[0]), image.after_attention(img, img_mod, attended[1])};
  }

  Stream text, image;
};

struct SingleBlock {
  SingleBlock(const Scope& scope, const Sizes& s)
      : modulation(scope / "norm.linear", s.width, 3 * s.width),
        linear1(scope, s.width,
                {{"attn.to_q", s.width},
                 {"attn.to_k", s.width},
                 {"attn.to_v", s.width},
                 {"proj_mlp", mlp_ratio * s.width}}),
        heads(scope / "attn.norm_q", scope / "attn.norm_k", s),
        linear2(scope / "proj_out", (1 + mlp_ratio) * s.width, s.width) {}

  Tensors operator()(const Tensors& inputs) const {
    const auto [x, vec, rotation] = unpack<3>(inputs);
    const auto [shift, scale, gate] = unpack<3>(modulation(vec).chunk(3, -1));
    const Tensors parts = linear1.parts(ops::norm_modulate(x, shift, scale));
    const auto [q, k, v] = heads(parts, rotation);
    return {ops::gated_residual(x, gate, linear2(at::cat({ops::attention(q, k, v), gelu_tanh(parts[3])}, -1)))};
  }

  Linear modulation, linear1;
  Heads heads;
  Linear linear2;
};

/// Each 2x2 patch becomes a token, ordered by channel, then row, then column.
Tensor to_tokens(const Tensor& latents) {
  return latents.unflatten(3, {-1, 2}).unflatten(2, {-1, 2}).permute({0, 2, 4, 1, 3, 5}).flatten(3).flatten(1, 2);
}

Tensor from_tokens(const Tensor& tokens, at::IntArrayRef shape) {
  return tokens.view({shape[0], shape[2] / 2, shape[3] / 2, shape[1], 2, 2}).permute({0, 3, 1, 4, 2, 5}).reshape(shape);
}

/// Text comes first and stands at (0, 0, 0). A patch stands at (0, row, column).
Tensors positions(int64_t text_length, const Tensor& latents) {
  const Shape grid{latents.size(2) / 2, latents.size(3) / 2};
  const auto options = latents.options().dtype(at::kDouble);
  const auto after_text = [&](const Tensor& patches) {
    return at::cat({at::zeros({text_length}, options), patches.expand(grid).flatten()});
  };
  return {after_text(at::zeros({1}, options)), after_text(at::arange(grid[0], options).unsqueeze(1)),
          after_text(at::arange(grid[1], options))};
}

}  // namespace

Sizes::Sizes(const ConfigFile& config)
    : heads(config.size("num_attention_heads", 24)),
      head_width(config.size("attention_head_dim", 128)),
      width(heads * head_width),
      double_blocks(config.integer("num_layers", 19)),
      single_blocks(config.integer("num_single_layers", 38)),
      patch(config.size("in_channels", 64)),
      text(config.size("joint_attention_dim", 4096)),
      pooled(config.size("pooled_projection_dim", 768)),
      rope_axes(config.sizes("axes_dims_rope", {16, 56, 56})),
      guided(config.flag("guidance_embeds", false)) {
  if (config.size("patch_size", 1) != 1) config.reject("patch_size", "1");
  if (config.size("out_channels", patch) != patch) {
    config.reject("out_channels", "it to equal in_channels (the Fill, Canny and Depth models are not supported)");
  }
  if (rope_axes.size() != 3 || std::reduce(rope_axes.begin(), rope_axes.end()) != head_width ||
      std::ranges::any_of(rope_axes, [](int64_t features) { return features % 2 != 0; })) {
    config.reject("axes_dims_rope", "three even numbers that add up to attention_head_dim");
  }
}

Embedder::Embedder(const Scope& scope, int64_t in, int64_t width)
    : first(scope / "linear_1", in, width), second(scope / "linear_2", width, width) {}

Tensor Embedder::operator()(const Tensor& x) const { return second(at::silu(first(x))); }

Transformer::Transformer(const Scope& scope, const Sizes& sizes)
    : rope_axes_(sizes.rope_axes),
      image_in_(scope / "x_embedder", sizes.patch, sizes.width),
      text_in_(scope / "context_embedder", sizes.text, sizes.width),
      time_in_(scope / "time_text_embed.timestep_embedder", time_features, sizes.width),
      pooled_in_(scope / "time_text_embed.text_embedder", sizes.pooled, sizes.width),
      final_modulation_(scope / "norm_out.linear", sizes.width, 2 * sizes.width),
      image_out_(scope / "proj_out", sizes.width, sizes.patch) {
  if (sizes.guided) guidance_in_.emplace(scope / "time_text_embed.guidance_embedder", time_features, sizes.width);
  for (int64_t i = 0; i < sizes.double_blocks; ++i) {
    double_blocks_.push_back((scope / "transformer_blocks" / i).block<DoubleBlock>(double_block_class, sizes));
  }
  for (int64_t i = 0; i < sizes.single_blocks; ++i) {
    single_blocks_.push_back((scope / "single_transformer_blocks" / i).block<SingleBlock>(single_block_class, sizes));
  }
}

Tensor Transformer::operator()(const Tensor& latents, const Tensor& sigma, const Tensor& guidance, const Tensor& text,
                               const Tensor& pooled) const {
  Tensor vec = time_in_(parts::sinusoids(1000 * sigma, time_features));
  if (guidance_in_) vec = vec + (*guidance_in_)(parts::sinusoids(1000 * guidance, time_features));
  vec = at::silu(vec + pooled_in_(pooled));  // every modulation starts with this SiLU
  const Tensor rotation = parts::rotation_table(positions(text.size(1), latents), rope_axes_, rope_base);

  Tensors streams{text_in_(text), image_in_(to_tokens(latents))};
  for (const Block& block : double_blocks_) streams = block({streams[0], streams[1], vec, rotation});
  Tensor x = at::cat(std::exchange(streams, {}), 1);
  for (const Block& block : single_blocks_) x = block({x, vec, rotation})[0];

  const auto [scale, shift] = unpack<2>(final_modulation_(vec).chunk(2, -1));  // diffusers' order, in this layer alone
  return from_tokens(image_out_(ops::norm_modulate(x.slice(1, text.size(1)), shift, scale)), latents.sizes());
}

}  // namespace flux
