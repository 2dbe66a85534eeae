#include "transformer.h"

#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>

namespace anima {

using namespace gesso;

namespace {

/// The original's, and ComfyUI's. diffusers has 1e-5.
constexpr double head_epsilon = 1e-6;

/// The norm before a branch and the gate after it, from the branch's own modulation plus one that all share.
struct Modulated {
  Modulated(const Scope& scope, const Sizes& s)
      : in(scope / "linear_1", s.width, s.bottleneck, Bias::no),
        out(scope / "linear_2", s.bottleneck, 3 * s.width, Bias::no) {}

  Tensor operator()(const Tensor& x, const Tensor& vec, const Tensor& shared,
                    const std::function<Tensor(const Tensor&)>& branch) const {
    const auto [shift, scale, gate] = unpack<3>(ops::chunk(out(in(vec)) + shared, 3, -1));
    return ops::gated_residual(x, gate, branch(ops::norm_modulate(x, shift, scale)));
  }

  Linear in, out;
};

struct TransformerBlock {
  TransformerBlock(const Scope& scope, const Sizes& s)
      : heads(s.heads),
        first(scope / "norm1", s),
        second(scope / "norm2", s),
        third(scope / "norm3", s),
        qkv(scope / "attn1", s.width, {{"to_q", s.width}, {"to_k", s.width}, {"to_v", s.width}}),
        q_norm(scope.weight("attn1.norm_q.weight", {s.head_width})),
        k_norm(scope.weight("attn1.norm_k.weight", {s.head_width})),
        self_out(scope / "attn1.to_out.0", s.width, s.width, Bias::no),
        queries(scope / "attn2.to_q", s.width, s.width, Bias::no),
        of_text(scope / "attn2", s.text, {{"to_k", s.width}, {"to_v", s.width}}),
        query_norm(scope / "attn2.norm_q", s.head_width, head_epsilon),
        text_norm(scope / "attn2.norm_k", s.head_width, head_epsilon),
        cross_out(scope / "attn2.to_out.0", s.width, s.width, Bias::no),
        mlp_in(scope / "ff.net.0.proj", s.width, s.mlp, Bias::no),
        mlp_out(scope / "ff.net.2", s.mlp, s.width, Bias::no) {}

  Tensors split_heads(Tensors parts) const {
    for (Tensor& part : parts) part = ops::split_heads(part, heads);
    return parts;
  }

  Tensor attend_to_itself(const Tensor& x, const Tensor& rotation) const {
    const auto [q, k, v] = unpack<3>(split_heads(qkv(x)));
    return self_out(ops::run(ops::JointAttention{
        .streams = {{q, k, v, q_norm, k_norm}}, .rotation = rotation, .epsilon = head_epsilon, .turns_halves = true}));
  }

  Tensor attend_to_text(const Tensor& x, const Tensor& text) const {
    const auto [k, v] = unpack<2>(split_heads(of_text(text)));
    return cross_out(ops::attention(query_norm(ops::split_heads(queries(x), heads)), text_norm(k), v));
  }

  Tensors operator()(const Tensors& inputs) const {
    const Tensor& vec = inputs[1];
    const Tensor& shared = inputs[2];
    Tensor x = first(inputs[0], vec, shared, [&](const Tensor& y) { return attend_to_itself(y, inputs[3]); });
    x = second(x, vec, shared, [&](const Tensor& y) { return attend_to_text(y, inputs[4]); });
    return {third(x, vec, shared,
                  [&](const Tensor& y) { return mlp_out(ops::activate(mlp_in(y), ops::Activation::gelu)); })};
  }

  int64_t heads;
  Modulated first, second, third;
  Linears qkv;
  Weight q_norm, k_norm;
  Linear self_out, queries;
  Linears of_text;
  RmsNorm query_norm, text_norm;
  Linear cross_out, mlp_in, mlp_out;
};

}  // namespace

Sizes::Sizes(const ConfigFile& config)
    : heads(config.size("num_attention_heads", 32)),
      head_width(config.size("attention_head_dim", 128)),
      width(heads * head_width),
      mlp(static_cast<int64_t>(static_cast<double>(width) * config.number("mlp_ratio", 4))),
      layers(config.integer("num_layers", 28)),
      channels(config.size("in_channels", 16)),
      text(config.size("text_embed_dim", 1024)),
      bottleneck(config.size("adaln_lora_dim", 256)) {
  const int64_t side = head_width / 6 * 2;
  const std::vector<double> scales = config.numbers("rope_scale", {2, 1, 1});
  if (side < 4 || head_width % 2 != 0) config.reject("attention_head_dim", "an even number from 12 up");
  if (scales.size() != 3 || scales[1] != scales[2] || scales[1] <= 0)
    config.reject("rope_scale", "3 numbers, of which the last two are equal");
  rope_axes = {head_width - 2 * side, side, side};
  rope_base = 10000 * std::pow(scales[1], static_cast<double>(side) / static_cast<double>(side - 2));
  if (config.sizes("patch_size", {1, 2, 2}) != Shape{1, 2, 2}) config.reject("patch_size", "[1, 2, 2]");
  if (config.size("out_channels", 16) != channels) config.reject("out_channels", "it to equal in_channels");
}

Transformer::Transformer(const Scope& scope, const Sizes& s)
    : sizes_(s),
      image_in_(scope / "patch_embed.proj", 4 * (s.channels + 1), s.width, Bias::no),
      time_in_(scope / "time_embed.t_embedder.linear_1", s.width, s.width, Bias::no),
      time_out_(scope / "time_embed.t_embedder.linear_2", s.width, 3 * s.width, Bias::no),
      time_norm_(scope.weight("time_embed.norm.weight", {s.width})),
      final_in_(scope / "norm_out.linear_1", s.width, s.bottleneck, Bias::no),
      final_out_(scope / "norm_out.linear_2", s.bottleneck, 2 * s.width, Bias::no),
      image_out_(scope / "proj_out", s.width, 4 * s.channels, Bias::no) {
  for (int64_t i = 0; i < s.layers; ++i)
    blocks_.push_back((scope / "transformer_blocks" / i).block<TransformerBlock>(block_class, s));
}

Tensor Transformer::operator()(const Tensor& patches, const Tensor& sigma, const Tensor& text) const {
  const Tensor waves = parts::sinusoids(sigma, sizes_.width).to(time_norm_.type());
  const Tensor shared = time_out_(at::silu(time_in_(waves)));
  const Tensor vec = at::silu(ops::run(ops::RmsNorm{waves.unsqueeze(0), time_norm_}).squeeze(0));
  const auto [rows, columns] = parts::patch_positions(patches);
  const Tensor rotation =
      parts::halves_table({at::zeros_like(rows), rows, columns}, sizes_.rope_axes, sizes_.rope_base);

  // One more channel is a mask of the video's padding, of which there is none.
  Tensor x = image_in_(at::constant_pad_nd(patches.flatten(2).mT(), {0, 4}));
  for (const Block& block : blocks_) x = block({x, vec, shared, rotation, text})[0];
  const auto [shift, scale] =
      unpack<2>((final_out_(final_in_(vec)) + shared.narrow(1, 0, 2 * sizes_.width)).chunk(2, -1));
  return image_out_(ops::norm_modulate(x, shift, scale)).mT().reshape(patches.sizes());
}

}  // namespace anima
