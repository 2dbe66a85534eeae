#include "transformer.h"

#include <gesso/error.h>
#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>

namespace sd3 {

using namespace gesso;

namespace {

constexpr int64_t time_features = 256;

/// A token for each 2x2 patch, plus the centre of a stored position table.
struct PatchEmbed {
  PatchEmbed(const Scope& scope, const Sizes& s)
      : side(s.table_side),
        projection(scope / "proj", s.channels, s.width, patch_window),
        table(scope.buffer("pos_embed", {1, side * side, s.width})) {}

  Tensors operator()(const Tensors& inputs) const {
    const Tensor x = projection(inputs[0]).permute({0, 2, 3, 1});
    if (std::max(x.size(1), x.size(2)) > side) {
      fail("An image spans ", std::max(x.size(1), x.size(2)), " patches, but this model's position table has ", side,
           " a side. Lower the resolution or the sample size.");
    }
    const auto centre = [&](const Tensor& all, int64_t axis) {
      return all.narrow(axis, (side - x.size(axis)) / 2, x.size(axis));
    };
    return {(x + centre(centre(table.get().unflatten(1, {side, side}), 1), 2)).flatten(1, 2).contiguous()};
  }

  int64_t side;
  Conv2d projection;
  Weight table;
};

/// q, k and v, as heads.
struct Projections {
  Projections(const Scope& scope, bool text, const Sizes& s)
      : heads(s.heads),
        qkv(scope, s.width,
            {{text ? "add_q_proj" : "to_q", s.width},
             {text ? "add_k_proj" : "to_k", s.width},
             {text ? "add_v_proj" : "to_v", s.width}}) {
    if (!s.normed_heads) return;
    q_norm = (scope / (text ? "norm_added_q" : "norm_q")).weight("weight", {s.head_width});
    k_norm = (scope / (text ? "norm_added_k" : "norm_k")).weight("weight", {s.head_width});
  }

  ops::JointAttention::Stream operator()(const Tensor& x) const {
    Tensors parts = qkv.parts(x);
    for (Tensor& part : parts) part = ops::split_heads(part, heads);
    return {parts[0], parts[1], parts[2], q_norm, k_norm};
  }

  int64_t heads;
  Linear qkv;
  Weight q_norm, k_norm;
};

/// What follows attention in one stream.
struct Tail {
  Tail(const Scope& out_scope, const Scope& mlp_scope, int64_t width)
      : out(out_scope, width, width),
        mlp_in(mlp_scope / "net.0.proj", width, 4 * width),
        mlp_out(mlp_scope / "net.2", 4 * width, width) {}

  Tensor add_attention(const Tensor& x, const Tensors& mod, const Tensor& attended) const {
    return ops::gated_residual(x, mod[2], out(attended));
  }

  Tensor add_mlp(const Tensor& x, const Tensors& mod) const {
    const Tensor hidden = ops::activate(mlp_in(ops::norm_modulate(x, mod[3], mod[4])), ops::Activation::gelu_tanh);
    return ops::gated_residual(x, mod[5], mlp_out(hidden));
  }

  Linear out, mlp_in, mlp_out;
};

/// A modulation is shift, scale and gate for attention, then for the MLP, then for any second attention.
/// The last block gives no text. The denoiser's is `pre_only`: its text modulation is a scale and a shift. A
/// ControlNet's is stored as the others are.
struct JointBlock {
  JointBlock(const Scope& scope, const Sizes& s, bool dual, bool last, Role role)
      : pre_only(last && role == Role::denoiser),
        image_modulation(scope / "norm1.linear", s.width, (dual ? 9 : 6) * s.width),
        text_modulation(scope / "norm1_context.linear", s.width, (pre_only ? 2 : 6) * s.width),
        image_heads(scope / "attn", false, s),
        text_heads(scope / "attn", true, s),
        image_tail(scope / "attn.to_out.0", scope / "ff", s.width) {
    const Scope text_out = scope / "attn.to_add_out";
    const Scope text_mlp = scope / "ff_context";
    if (!last) {
      text_tail.emplace(text_out, text_mlp, s.width);
    } else if (!pre_only) {
      const Tail only_declared(text_out.unused(), text_mlp.unused(), s.width);
    }
    if (!dual) return;
    second_heads.emplace(scope / "attn2", false, s);
    second_out.emplace(scope / "attn2.to_out.0", s.width, s.width);
  }

  Tensors operator()(const Tensors& inputs) const {
    const auto [image, text, vec] = unpack<3>(inputs);
    const Tensors image_mod = ops::chunk(image_modulation(vec), second_heads ? 9 : 6, -1);
    Tensors text_mod = ops::chunk(text_modulation(vec), pre_only ? 2 : 6, -1);
    if (pre_only) std::swap(text_mod[0], text_mod[1]);

    const ops::JointAttention joint{{image_heads(ops::norm_modulate(image, image_mod[0], image_mod[1])),
                                     text_heads(ops::norm_modulate(text, text_mod[0], text_mod[1]))}};
    const Tensors attended = ops::split(ops::run(joint), {image.size(1), text.size(1)}, 1);

    Tensor x = image_tail.add_attention(image, image_mod, attended[0]);
    if (second_heads) {
      const ops::JointAttention second{{(*second_heads)(ops::norm_modulate(image, image_mod[6], image_mod[7]))}};
      x = ops::gated_residual(x, image_mod[8], (*second_out)(ops::run(second)));
    }
    Tensors outputs{image_tail.add_mlp(x, image_mod)};
    if (text_tail)
      outputs.push_back(text_tail->add_mlp(text_tail->add_attention(text, text_mod, attended[1]), text_mod));
    return outputs;
  }

  bool pre_only;
  Linear image_modulation, text_modulation;
  Projections image_heads, text_heads;
  Tail image_tail;
  std::optional<Tail> text_tail;
  std::optional<Projections> second_heads;
  std::optional<Linear> second_out;
};

}  // namespace

Sizes::Sizes(const ConfigFile& config)
    : heads(config.size("num_attention_heads", 18)),
      head_width(config.size("attention_head_dim", 64)),
      width(heads * head_width),
      depth(config.size("num_layers", 18)),
      channels(config.size("in_channels", 16)),
      text(config.size("joint_attention_dim", 4096)),
      pooled(config.size("pooled_projection_dim", 2048)),
      table_side(config.size("pos_embed_max_size", 96)),
      normed_heads(config.has("qk_norm")) {
  if (config.size("patch_size", 2) != 2) config.reject("patch_size", "2");
  if (config.text("qk_norm", "rms_norm") != "rms_norm") config.reject("qk_norm", "rms_norm or null");
  for (const Shape& row : config.integer_rows("dual_attention_layers")) dual.insert(row.begin(), row.end());
}

Transformer::Transformer(const Scope& scope, const Sizes& s, Role role)
    : image_in_((scope / "pos_embed").block<PatchEmbed>(patch_embed_class, s)),
      text_in_(scope / "context_embedder", s.text, s.width),
      time_in_(parts::embedder(scope / "time_text_embed.timestep_embedder", time_features, s.width)),
      pooled_in_(parts::embedder(scope / "time_text_embed.text_embedder", s.pooled, s.width)) {
  if (role == Role::denoiser) {
    final_modulation_ = Linear(scope / "norm_out.linear", s.width, 2 * s.width);
    image_out_ = Linear(scope / "proj_out", s.width, 4 * s.channels);
  }
  for (int64_t i = 0; i < s.depth; ++i) {
    blocks_.push_back((scope / "transformer_blocks" / i)
                          .block<JointBlock>(joint_block_class, s, s.dual.contains(i), i + 1 == s.depth, role));
  }
}

Tensor Transformer::conditioning_vector(const Inputs& inputs) const {
  return at::silu(time_in_(parts::sinusoids(1000 * inputs.sigma, time_features)) + pooled_in_(inputs.pooled));
}

Tensor Transformer::run_blocks(const Inputs& inputs, const Tensor& vec, const Tensor& control,
                               const Visit& after) const {
  Tensors streams{image_in_({inputs.latents})[0], text_in_(inputs.text)};
  if (control.defined()) streams[0] = streams[0] + control;
  for (size_t i = 0; i < blocks_.size(); ++i) {
    streams = blocks_[i]({streams[0], streams[1], vec});
    after(i, streams[0]);
  }
  return streams[0];
}

Tensors Transformer::states(const Inputs& inputs, const Tensor& control) const {
  Tensors all;
  run_blocks(inputs, conditioning_vector(inputs), control,
             [&](size_t /*block*/, const Tensor& tokens) { all.push_back(tokens); });
  return all;
}

Tensor Transformer::operator()(const Inputs& inputs, const Tensors& residuals) const {
  const Tensor& latents = inputs.latents;
  const Tensor vec = conditioning_vector(inputs);
  const Tensor x = run_blocks(inputs, vec, {}, [&](size_t block, Tensor& tokens) {
    if (residuals.empty() || block + 1 == blocks_.size()) return;
    // In floating point, to round as diffusers does.
    const double run = static_cast<double>(blocks_.size()) / static_cast<double>(residuals.size());
    tokens = tokens + residuals[static_cast<size_t>(static_cast<double>(block) / run)];
  });

  const auto [scale, shift] = unpack<2>(final_modulation_(vec).chunk(2, -1));
  const Tensor tokens = image_out_(ops::norm_modulate(x, shift, scale));
  // Unlike FLUX's, a token is ordered by row, then column, then channel.
  return tokens.view({-1, latents.size(2) / 2, latents.size(3) / 2, 2, 2, latents.size(1)})
      .permute({0, 5, 1, 3, 2, 4})
      .reshape(latents.sizes());
}

}  // namespace sd3
