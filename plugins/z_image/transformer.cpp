#include "transformer.h"

#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>
#include <gesso/parts/flow_model.h>

namespace z_image {

using namespace gesso;

namespace {

constexpr int64_t time_features = 256;

/// Each branch has an RMS norm before it and another after it.
struct TransformerBlock {
  TransformerBlock(const Scope& scope, const Sizes& s, bool modulated)
      : heads(s.heads),
        epsilon(s.epsilon),
        qkv(scope / "attention", s.width, {{"to_q", s.width}, {"to_k", s.width}, {"to_v", s.width}}, Bias::no),
        q_norm(scope.weight("attention.norm_q.weight", {s.width / s.heads})),
        k_norm(scope.weight("attention.norm_k.weight", {s.width / s.heads})),
        out(scope / "attention.to_out.0", s.width, s.width, Bias::no),
        mlp_in(scope / "feed_forward", s.width, {{"w1", s.width * 8 / 3}, {"w3", s.width * 8 / 3}}),
        mlp_out(scope / "feed_forward.w2", s.width * 8 / 3, s.width, Bias::no) {
    for (const char* name : {"attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"})
      norms.push_back((scope / name).weight("weight", {s.width}));
    if (modulated) modulation.emplace(scope / "adaLN_modulation.0", s.time, 4 * s.width);
  }

  /// The four norms' weights, with each branch's scale and gate multiplied in.
  Tensors factors(const Tensor& vec) const {
    Tensors weights;
    for (const Weight& norm : norms) weights.push_back(norm.get());
    if (!modulation) return weights;
    const auto [scales, gates] = unpack<2>((*modulation)(vec).unflatten(1, {2, 2, -1}).unbind(2));
    return (at::stack({1 + scales, gates.tanh()}, 2).flatten(1, 2) * at::stack(weights)).unbind(1);
  }

  Tensors operator()(const Tensors& inputs) const {
    const auto [x, rotation, mask, vec] = unpack<4>(inputs);
    const Tensors scale = factors(vec);
    // The real weights overflow fp16 at the end of each branch. The norm after it undoes a constant factor exactly.
    const double shrink = x.scalar_type() == at::kHalf ? 1.0 / 64 : 1;
    const auto shrunk = [&](const Tensor& y) { return shrink == 1 ? y : y * shrink; };
    const auto norm = [&](const Tensor& y, size_t which) {
      const double own = which % 2 == 0 ? epsilon : epsilon * shrink * shrink;
      return ops::run(ops::RmsModulate{.x = y, .scale = scale[which], .epsilon = own});
    };

    Tensors parts = qkv.parts(norm(x, 0));
    for (Tensor& part : parts) part = ops::split_heads(part, heads);
    const Tensor attended = ops::run(ops::JointAttention{.streams = {{parts[0], parts[1], parts[2], q_norm, k_norm}},
                                                         .rotation = rotation,
                                                         .epsilon = 1e-5,
                                                         .mask = mask});
    const Tensor y = ops::residual(x, norm(out(shrunk(attended)), 1));
    const auto [gate, value] = unpack<2>(mlp_in(norm(y, 2)));
    return {ops::residual(y, norm(mlp_out(ops::run(ops::GatedActivation{.gate = gate, .x = shrunk(value)})), 3))};
  }

  int64_t heads;
  double epsilon;
  Linear qkv;
  Weight q_norm, k_norm;
  Linear out;
  Linears mlp_in;
  Linear mlp_out;
  std::vector<Weight> norms;
  std::optional<Linear> modulation;
};

std::vector<Block> blocks(const Scope& scope, int64_t count, const Sizes& sizes, bool modulated) {
  std::vector<Block> all;
  all.reserve(count);
  for (int64_t i = 0; i < count; ++i) all.push_back((scope / i).block<TransformerBlock>(block_class, sizes, modulated));
  return all;
}

/// The image comes first. With L words, fill included, a word stands at (1 to L, 0, 0), a patch at (L + 1, row,
/// column), and the image's fill at 0. They are [B, T] if L differs between the images.
Tensors positions(const Tensor& patches, int64_t fill, const Transformer::Text& text) {
  const auto [rows, columns] = parts::patch_positions(patches);
  const int64_t words = text.rows.size(1);
  const Tensor own_words =
      text.mask.defined() ? text.mask.to(at::kDouble).sum(1, true) : at::full({1}, words, rows.options());
  const auto then_zeros = [&](const Tensor& of_patches) { return at::constant_pad_nd(of_patches, {0, fill + words}); };
  const Tensor of_words = at::constant_pad_nd(at::arange(1, words + 1, rows.options()), {rows.size(0) + fill, 0});
  const Tensor first = then_zeros(at::ones_like(rows)) * (own_words + 1) + of_words;
  return {first, then_zeros(rows).expand_as(first), then_zeros(columns).expand_as(first)};
}

}  // namespace

Sizes::Sizes(const ConfigFile& config)
    : width(config.size("dim", 3840)),
      heads(config.size("n_heads", 30)),
      time(std::min<int64_t>(width, 256)),
      channels(config.size("in_channels", 16)),
      text(config.size("cap_feat_dim", 2560)),
      layers(config.integer("n_layers", 30)),
      refiners(config.integer("n_refiner_layers", 2)),
      rope_axes(parts::rotation_axes(config, "axes_dims", {32, 48, 48}, width / heads)),
      rope_base(config.number("rope_theta", 256)),
      epsilon(config.number("norm_eps", 1e-5)),
      time_scale(config.number("t_scale", 1000)) {
  if (width % heads != 0) config.reject("n_heads", "a divisor of dim");
  if (config.sizes("all_patch_size", {2}) != Shape{2}) config.reject("all_patch_size", "[2]");
  if (!config.flag("qk_norm", true)) config.reject("qk_norm", "true");
  if (config.has("siglip_feat_dim")) config.reject("siglip_feat_dim", "null (Z-Image Omni is not supported)");
}

Transformer::Transformer(const Scope& scope, const Sizes& s)
    : sizes_(s),
      image_in_(scope / "all_x_embedder.2-1", 4 * s.channels, s.width),
      time_in_(scope / "t_embedder.mlp.0", time_features, 1024),
      time_out_(scope / "t_embedder.mlp.2", 1024, s.time),
      text_in_(scope / "cap_embedder.1", s.text, s.width),
      text_norm_(scope.weight("cap_embedder.0.weight", {s.text})),
      image_fill_(scope.weight("x_pad_token", {1, s.width})),
      text_fill_(scope.weight("cap_pad_token", {1, s.width})),
      noise_refiner_(blocks(scope / "noise_refiner", s.refiners, s, true)),
      context_refiner_(blocks(scope / "context_refiner", s.refiners, s, false)),
      layers_(blocks(scope / "layers", s.layers, s, true)),
      final_scale_(scope / "all_final_layer.2-1.adaLN_modulation.1", s.time, s.width),
      image_out_(scope / "all_final_layer.2-1.linear", s.width, 4 * s.channels) {}

Tensor Transformer::operator()(const Tensor& patches, const Tensor& time, const Text& text) const {
  const Tensor vec = time_out_(at::silu(time_in_(parts::sinusoids(sizes_.time_scale * time, time_features))));
  const int64_t count = patches.size(2) * patches.size(3);
  const int64_t fill = (token_multiple - count % token_multiple) % token_multiple;
  const Tensor rotation = parts::rotation_table(positions(patches, fill, text), sizes_.rope_axes, sizes_.rope_base);

  Tensor x = at::cat({image_in_(patches.flatten(2).mT()), image_fill_.get().expand({patches.size(0), fill, -1})}, 1);
  for (const Block& block : noise_refiner_) x = block({x, rotation.slice(-2, 0, count + fill), {}, vec})[0];

  Tensor words = ops::run(ops::RmsNorm{text.rows.to(text_norm_.type()), text_norm_, sizes_.epsilon});
  words = at::where(text.real.unsqueeze(2), text_in_(words), text_fill_.get());
  const Tensor keys = parts::key_mask(text.mask, 0, 0);
  for (const Block& block : context_refiner_) words = block({words, rotation.slice(-2, count + fill), keys, {}})[0];

  x = at::cat({x, words}, 1);
  const Tensor mask = parts::key_mask(text.mask, count + fill, 0);
  for (const Block& block : layers_) x = block({x, rotation, mask, vec})[0];
  const Tensor scale = final_scale_(at::silu(vec));
  return image_out_(ops::norm_modulate(x.slice(1, 0, count), at::zeros_like(scale), scale))
      .mT()
      .reshape(patches.sizes());
}

}  // namespace z_image
