#include "transformer.h"

#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>
#include <gesso/parts/flow_model.h>

namespace krea2 {

using namespace gesso;

namespace {

Tensor activated(const Tensor& x) { return ops::activate(x, ops::Activation::gelu_tanh); }

/// Several query heads share each key and value, and a fifth projection gates the result.
struct Attention {
  Attention(const Scope& scope, const Sizes::OfBlocks& s)
      : sizes(s),
        projections(scope, s.width,
                    {{"to_q", s.width},
                     {"to_k", s.width / s.heads * s.shared_heads},
                     {"to_v", s.width / s.heads * s.shared_heads},
                     {"to_gate", s.width}}),
        q_norm(scope.weight("norm_q.weight", {s.width / s.heads})),
        k_norm(scope.weight("norm_k.weight", {s.width / s.heads})),
        out(scope / "to_out.0", s.width, s.width, Bias::no) {}

  Tensor for_every_head(const Tensor& x) const {
    Tensor own = ops::split_heads(x, sizes.shared_heads);
    if (sizes.heads == sizes.shared_heads) return own;
    return own.unsqueeze(3).expand({-1, -1, -1, sizes.heads / sizes.shared_heads, -1}).flatten(2, 3);
  }

  Tensor operator()(const Tensor& x, const Tensor& mask, const Tensor& rotation = {}) const {
    const auto [q, k, v, gate] = unpack<4>(projections(x));
    const Tensor attended = ops::run(ops::JointAttention{
        .streams = {{ops::split_heads(q, sizes.heads), for_every_head(k), for_every_head(v), q_norm, k_norm}},
        .rotation = rotation,
        .epsilon = sizes.epsilon,
        .mask = mask,
        .norm_offset = 1});
    return out(ops::run(ops::SigmoidGate{.gate = gate, .x = attended}));
  }

  Sizes::OfBlocks sizes;
  Linears projections;
  Weight q_norm, k_norm;
  Linear out;
};

/// What both classes of block are made of.
struct Layers {
  Layers(const Scope& scope, const Sizes::OfBlocks& s)
      : norm1(scope / "norm1", s),
        norm2(scope / "norm2", s),
        attention(scope / "attn", s),
        mlp_in(scope / "ff", s.width, {{"gate", s.mlp}, {"up", s.mlp}}),
        mlp_out(scope / "ff.down", s.mlp, s.width, Bias::no) {}

  Tensor mlp(const Tensor& x) const {
    const auto [gate, value] = unpack<2>(mlp_in(x));
    return mlp_out(ops::run(ops::GatedActivation{.gate = gate, .x = value}));
  }

  Norm norm1, norm2;
  Attention attention;
  Linears mlp_in;
  Linear mlp_out;
};

struct FusionBlock : Layers {
  using Layers::Layers;

  Tensors operator()(const Tensors& inputs) const {
    const Tensor x = ops::residual(inputs[0], attention(norm1(inputs[0]), inputs[1]));
    return {ops::residual(x, mlp(norm2(x)))};
  }
};

struct TransformerBlock : Layers {
  TransformerBlock(const Scope& scope, const Sizes::OfBlocks& s)
      : Layers(scope, s), table(scope.weight("scale_shift_table", {6, s.width})) {}

  Tensors operator()(const Tensors& inputs) const {
    const auto [x, shared, rotation, mask] = unpack<4>(inputs);
    const Tensors mod = (shared + table.get()).unbind(1);  // scale, shift and gate, for each branch
    const Tensor y = ops::gated_residual(x, mod[2], attention(norm1(x, mod[0], mod[1]), mask, rotation));
    return {ops::gated_residual(y, mod[5], mlp(norm2(y, mod[3], mod[4])))};
  }

  Weight table;
};

template <class Body>
std::vector<Block> blocks(const Scope& scope, const char* name, int64_t count, const Sizes::OfBlocks& sizes) {
  std::vector<Block> all;
  all.reserve(count);
  for (int64_t i = 0; i < count; ++i) all.push_back((scope / i).block<Body>(name, sizes));
  return all;
}

}  // namespace

Sizes::Sizes(const ConfigFile& config)
    : main{.width = config.size("num_attention_heads", 48) * config.size("attention_head_dim", 128),
           .heads = config.size("num_attention_heads", 48),
           .shared_heads = config.size("num_key_value_heads", 12),
           .mlp = config.size("intermediate_size", 16384),
           .epsilon = config.number("norm_eps", 1e-5)},
      text{.width = config.size("text_hidden_dim", 2560),
           .heads = config.size("text_num_attention_heads", 20),
           .shared_heads = config.size("text_num_key_value_heads", 20),
           .mlp = config.size("text_intermediate_size", 6912),
           .epsilon = main.epsilon},
      patch(config.size("in_channels", 64)),
      time(config.size("timestep_embed_dim", 256)),
      text_layers(config.size("num_text_layers", 12)),
      blocks(config.integer("num_layers", 28)),
      layerwise_blocks(config.integer("num_layerwise_text_blocks", 2)),
      refiner_blocks(config.integer("num_refiner_text_blocks", 2)),
      rope_axes(parts::rotation_axes(config, "axes_dims_rope", {32, 48, 48}, main.width / main.heads)),
      rope_base(config.number("rope_theta", 1000)) {
  if (main.heads % main.shared_heads != 0) config.reject("num_key_value_heads", "a divisor of num_attention_heads");
  if (text.width % text.heads != 0 || text.heads % text.shared_heads != 0)
    config.reject("text_num_attention_heads",
                  "a divisor of text_hidden_dim and a multiple of text_num_key_value_heads");
}

Norm::Norm(const Scope& scope, const Sizes::OfBlocks& sizes)
    : weight_(scope.weight("weight", {sizes.width})), epsilon_(sizes.epsilon) {}

Tensor Norm::operator()(const Tensor& x, const Tensor& scale, const Tensor& shift) const {
  const Tensor own = 1 + weight_.get();
  return ops::run(ops::RmsModulate{x, shift, scale.defined() ? at::addcmul(own, own, scale) : own, epsilon_});
}

Transformer::Transformer(const Scope& scope, const Sizes& s)
    : sizes_(s),
      image_in_(scope / "img_in", s.patch, s.main.width),
      time_in_(scope / "time_embed.linear_1", s.time, s.main.width),
      time_out_(scope / "time_embed.linear_2", s.main.width, s.main.width),
      modulation_(scope / "time_mod_proj", s.main.width, 6 * s.main.width),
      projector_(scope / "text_fusion.projector", s.text_layers, 1, Bias::no),
      text_in_(scope / "txt_in.linear_1", s.text.width, s.main.width),
      text_out_(scope / "txt_in.linear_2", s.main.width, s.main.width),
      text_norm_(scope / "txt_in.norm", s.text),
      final_norm_(scope / "final_layer.norm", s.main),
      layerwise_(blocks<FusionBlock>(scope / "text_fusion.layerwise_blocks", fusion_class, s.layerwise_blocks, s.text)),
      refiners_(blocks<FusionBlock>(scope / "text_fusion.refiner_blocks", fusion_class, s.refiner_blocks, s.text)),
      blocks_(blocks<TransformerBlock>(scope / "transformer_blocks", block_class, s.blocks, s.main)),
      final_table_(scope.weight("final_layer.scale_shift_table", {2, s.main.width})),
      image_out_(scope / "final_layer.linear", s.main.width, s.patch) {}

/// The encoder's layers attend to each other within each token, and are merged. Then the tokens attend to each other.
Tensor Transformer::fused_text(const Tensor& text, const Tensor& mask) const {
  Tensor x = text.to(final_table_.type()).reshape({-1, sizes_.text_layers, sizes_.text.width});
  for (const Block& block : layerwise_) x = block({x, {}})[0];
  x = projector_(x.mT().contiguous()).reshape({text.size(0), text.size(1), -1}).contiguous();
  const Tensor keys = parts::key_mask(mask, 0, 0);
  for (const Block& block : refiners_) x = block({x, keys})[0];
  return text_out_(activated(text_in_(text_norm_(x))));
}

Tensor Transformer::operator()(const Tensor& patches, const Tensor& sigma, const Tensor& text,
                               const Tensor& mask) const {
  const Tensor vec = time_out_(activated(time_in_(parts::sinusoids(1000 * sigma, sizes_.time))));
  const Tensor shared = modulation_(activated(vec)).unflatten(1, {6, -1});

  // Text comes first, and stands at 0. A patch stands at (0, row, column).
  const int64_t words = text.size(1);
  const auto [rows, columns] = parts::patch_positions(patches);
  Tensors positions{at::zeros_like(rows), rows, columns};
  for (Tensor& axis : positions) axis = at::constant_pad_nd(axis, {words, 0});
  const Tensor rotation = parts::rotation_table(positions, sizes_.rope_axes, sizes_.rope_base);
  const Tensor keys = parts::key_mask(mask, 0, rows.size(0));

  Tensor x = at::cat({fused_text(text, mask), image_in_(patches.flatten(2).mT())}, 1);
  for (const Block& block : blocks_) x = block({x, shared, rotation, keys})[0];
  const auto [scale, shift] = unpack<2>((vec.unsqueeze(1) + final_table_.get()).unbind(1));
  return image_out_(final_norm_(x.slice(1, words), scale, shift)).mT().reshape(patches.sizes());
}

}  // namespace krea2
