#include "transformer.h"

#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>

namespace flux {

using namespace gesso;

namespace {

constexpr int64_t time_features = 256;

/// A linear layer from the conditioning vector to shifts, scales and gates. Where it is not `wanted` it passes its
/// input on, because FLUX.1 modulates inside each block and FLUX.2 before all of them.
std::function<Tensor(const Tensor&)> modulation_if(bool wanted, const Scope& scope, int64_t parts, const Sizes& s) {
  if (!wanted) return [](const Tensor& x) { return x; };
  return Linear(scope / "linear", s.width, parts * s.width, s.bias);
}

/// FLUX.1 has a GELU, and FLUX.2 a SiLU of one half that gates the other.
ops::GatedActivation activation_of(const Tensor& x, bool gated) {
  if (!gated) return {.gate = x, .activation = ops::Activation::gelu_tanh};
  const auto [gate, value] = unpack<2>(ops::chunk(x, 2, -1));
  return {.gate = gate, .x = value};
}

Tensor activate(const Tensor& x, bool gated) {
  const ops::GatedActivation op = activation_of(x, gated);
  return gated ? ops::run(op) : ops::activate(x, op.activation);
}

/// The real weights overflow fp16 in a few features, which diffusers clips too.
Tensor within_range(const Tensor& x) { return x.scalar_type() == at::kHalf ? x.clamp(-65504, 65504) : x; }

/// Splits q, k and v into heads, and has the norms of the first two.
struct Heads {
  Heads(const Scope& q_scope, const Scope& k_scope, const Sizes& sizes)
      : count(sizes.heads),
        q_norm(q_scope.weight("weight", {sizes.head_width})),
        k_norm(k_scope.weight("weight", {sizes.head_width})) {}

  ops::JointAttention::Stream operator()(const Tensors& qkv) const {
    return {ops::split_heads(qkv[0], count), ops::split_heads(qkv[1], count), ops::split_heads(qkv[2], count), q_norm,
            k_norm};
  }

  int64_t count;
  Weight q_norm, k_norm;
};

/// The image half or the text half of a double block. The halves meet only in attention.
struct Stream {
  Stream(const Scope& scope, const StreamNames& names, const Sizes& s)
      : gated(!s.first),
        modulation(modulation_if(s.first, scope / names.modulation, 6, s)),
        qkv(scope / "attn", s.width, {{names.q, s.width}, {names.k, s.width}, {names.v, s.width}}, s.bias),
        heads(scope / "attn" / names.q_norm, scope / "attn" / names.k_norm, s),
        out(scope / "attn" / names.out, s.width, s.width, s.bias),
        mlp_in(scope / names.mlp / (s.first ? "net.0.proj" : "linear_in"), s.width, s.mlp_in, s.bias),
        mlp_out(scope / names.mlp / (s.first ? "net.2" : "linear_out"), s.mlp, s.width, s.bias) {}

  /// Shift, scale and gate for attention, then the same for the MLP.
  Tensors modulate(const Tensor& vec) const { return ops::chunk(modulation(vec), 6, -1); }

  ops::JointAttention::Stream before_attention(const Tensor& x, const Tensors& mod) const {
    return heads(qkv.parts(ops::norm_modulate(x, mod[0], mod[1])));
  }

  Tensor after_attention(const Tensor& x, const Tensors& mod, const Tensor& attended) const {
    const Tensor y = ops::gated_residual(x, mod[2], out(attended));
    return ops::gated_residual(y, mod[5], mlp_out(activate(mlp_in(ops::norm_modulate(y, mod[3], mod[4])), gated)));
  }

  bool gated;
  std::function<Tensor(const Tensor&)> modulation;
  Linear qkv;
  Heads heads;
  Linear out, mlp_in, mlp_out;
};

struct DoubleBlock {
  DoubleBlock(const Scope& scope, const Sizes& sizes)
      : text(scope, text_names, sizes), image(scope, image_names, sizes) {}

  Tensors operator()(const Tensors& inputs) const {
    const auto [txt, img, txt_vec, img_vec, rotation] = unpack<5>(inputs);
    const Tensors txt_mod = text.modulate(txt_vec);
    const Tensors img_mod = image.modulate(img_vec);
    const ops::JointAttention attention{{text.before_attention(txt, txt_mod), image.before_attention(img, img_mod)},
                                        rotation};
    const Tensors attended = ops::split(ops::run(attention), {txt.size(1), img.size(1)}, 1);
    return {within_range(text.after_attention(txt, txt_mod, attended[0])),
            image.after_attention(img, img_mod, attended[1])};
  }

  Stream text, image;
};

struct SingleBlock {
  SingleBlock(const Scope& scope, const Sizes& s)
      : gated(!s.first),
        widths{s.width, s.width, s.width, s.mlp_in},
        modulation(modulation_if(s.first, scope / "norm", 3, s)),
        linear1(
            s.first
                ? Linear(
                      scope, s.width,
                      {{"attn.to_q", s.width}, {"attn.to_k", s.width}, {"attn.to_v", s.width}, {"proj_mlp", s.mlp_in}})
                : Linear(scope / "attn.to_qkv_mlp_proj", s.width, 3 * s.width + s.mlp_in, Bias::no)),
        heads(scope / "attn.norm_q", scope / "attn.norm_k", s),
        linear2(scope / (s.first ? "proj_out" : "attn.to_out"), s.width + s.mlp, s.width, s.bias) {}

  Tensors operator()(const Tensors& inputs) const {
    const auto [x, vec, rotation] = unpack<3>(inputs);
    const auto [shift, scale, gate] = unpack<3>(ops::chunk(modulation(vec), 3, -1));
    const Tensors parts = ops::split(linear1(ops::norm_modulate(x, shift, scale)), widths, -1);
    const Tensor attended = ops::run(ops::JointAttention{{heads(parts)}, rotation});
    const ops::GatedActivation mlp = activation_of(parts[3], gated);
    const Tensor both = ops::run(ops::ConcatActivation{attended, mlp.gate, mlp.x, mlp.activation});
    return {within_range(ops::gated_residual(x, gate, linear2(both)))};
  }

  bool gated;
  Shape widths;
  std::function<Tensor(const Tensor&)> modulation;
  Linear linear1;
  Heads heads;
  Linear linear2;
};

/// Text comes first. A word stands at (0, 0, 0, index), and a patch of image k at (k * spacing, row, column, 0).
/// FLUX.1 lacks the last axis.
Tensors positions(int64_t words, const Tensors& images, int64_t spacing) {
  const auto options = images[0].options().dtype(at::kDouble);
  const Tensor zero = at::zeros({1}, options);
  std::array<Tensors, 4> axes;
  const auto add = [&](const Shape& grid, const Tensors& place) {
    for (size_t axis = 0; axis < axes.size(); ++axis) axes[axis].push_back(place[axis].expand(grid).flatten());
  };
  add({words}, {zero, zero, zero, at::arange(words, options)});
  for (int64_t k = 0; k < std::ssize(images); ++k) {
    const Shape grid = images[k].sizes().slice(2).vec();
    add(grid, {k == 0 ? zero : zero + k * spacing, at::arange(grid[0], options).unsqueeze(1),
               at::arange(grid[1], options), zero});
  }
  return {at::cat(axes[0]), at::cat(axes[1]), at::cat(axes[2]), at::cat(axes[3])};
}

Tensor joined_tokens(Tensors images) {
  for (Tensor& image : images) image = tokens_of(image);
  return images.size() == 1 ? images[0] : at::cat(images, 1);
}

/// Runs of blocks share a residual. As in diffusers their length is rounded up, so the last residuals may go unread.
auto adding(const Tensors& residuals, size_t blocks) {
  return [&residuals, blocks](size_t block, Tensor& tokens) {
    if (!residuals.empty()) tokens = tokens + residuals[block / ((blocks + residuals.size() - 1) / residuals.size())];
  };
}

auto keeping(Tensors& states) {
  return [&states](size_t /*block*/, const Tensor& tokens) { states.push_back(tokens); };
}

}  // namespace

std::vector<std::string> block_classes(Generation generation) {
  const std::string name = generation == Generation::flux1 ? "Flux" : "Flux2";
  return {name + "TransformerBlock", name + "SingleTransformerBlock"};
}

Sizes::Sizes(const ConfigFile& config, Generation generation)
    : generation(generation),
      first(generation == Generation::flux1),
      bias(first ? Bias::yes : Bias::no),
      heads(config.size("num_attention_heads", first ? 24 : 48)),
      head_width(config.size("attention_head_dim", 128)),
      width(heads * head_width),
      mlp(static_cast<int64_t>(static_cast<double>(width) * config.number("mlp_ratio", first ? 4 : 3))),
      mlp_in(first ? mlp : 2 * mlp),
      double_blocks(config.integer("num_layers", first ? 19 : 8)),
      single_blocks(config.integer("num_single_layers", first ? 38 : 48)),
      patch(config.size("in_channels", first ? 64 : 128)),
      text(config.size("joint_attention_dim", first ? 4096 : 15360)),
      pooled(config.size("pooled_projection_dim", 768)),
      out(config.size("out_channels", patch)),
      rope_axes(parts::rotation_axes(config, "axes_dims_rope", first ? Shape{16, 56, 56} : Shape{32, 32, 32, 32},
                                     head_width)),
      rope_base(config.number("rope_theta", first ? 10000 : 2000)),
      guided(config.flag("guidance_embeds", !first)) {
  if (config.size("patch_size", 1) != 1) config.reject("patch_size", "1");
  if (config.number("eps", 1e-6) != 1e-6) config.reject("eps", "1e-6");
}

Transformer::Transformer(const Scope& scope, const Sizes& s, Role role)
    : sizes_(s),
      image_in_(scope / "x_embedder", s.patch, s.width, s.bias),
      text_in_(scope / "context_embedder", s.text, s.width, s.bias),
      text_modulation_(modulation_if(!s.first, scope / "double_stream_modulation_txt", 6, s)),
      image_modulation_(modulation_if(!s.first, scope / "double_stream_modulation_img", 6, s)),
      single_modulation_(modulation_if(!s.first, scope / "single_stream_modulation", 3, s)) {
  if (role == Role::denoiser) {
    final_modulation_ = Linear(scope / "norm_out.linear", s.width, 2 * s.width, s.bias);
    image_out_ = Linear(scope / "proj_out", s.width, s.out, s.bias);
  }
  const Scope embedders = scope / (s.first ? "time_text_embed" : "time_guidance_embed");
  time_in_ = parts::embedder(embedders / "timestep_embedder", time_features, s.width, s.bias);
  if (s.guided) guidance_in_ = parts::embedder(embedders / "guidance_embedder", time_features, s.width, s.bias);
  if (s.first) pooled_in_ = parts::embedder(embedders / "text_embedder", s.pooled, s.width);

  const std::vector<std::string> classes = block_classes(s.generation);
  for (int64_t i = 0; i < s.double_blocks; ++i) {
    double_blocks_.push_back((scope / "transformer_blocks" / i).block<DoubleBlock>(classes[0], s));
  }
  for (int64_t i = 0; i < s.single_blocks; ++i) {
    single_blocks_.push_back((scope / "single_transformer_blocks" / i).block<SingleBlock>(classes[1], s));
  }
}

Tensor Transformer::conditioning_vector(const Inputs& inputs) const {
  Tensor vec = time_in_(parts::sinusoids(1000 * inputs.sigma, time_features));
  if (guidance_in_) vec = vec + guidance_in_(parts::sinusoids(1000 * inputs.guidance, time_features));
  if (pooled_in_) vec = vec + pooled_in_(inputs.pooled);
  return at::silu(vec);  // every modulation starts with this SiLU
}

Tensor Transformer::run_blocks(const Inputs& inputs, const Tensor& vec, const Tensor& control,
                               const Visit& after_double, const Visit& after_single) const {
  Tensors images{inputs.patches};
  images.insert(images.end(), inputs.references.begin(), inputs.references.end());
  const Tensor rotation = parts::rotation_table(positions(inputs.text.size(1), images, sizes_.first ? 1 : 10),
                                                sizes_.rope_axes, sizes_.rope_base);
  const Tensors vecs{text_modulation_(vec), image_modulation_(vec), single_modulation_(vec)};

  Tensors streams{text_in_(inputs.text), image_in_(joined_tokens(images))};
  if (control.defined()) streams[1] = streams[1] + control;
  for (size_t i = 0; i < double_blocks_.size(); ++i) {
    streams = double_blocks_[i]({streams[0], streams[1], vecs[0], vecs[1], rotation});
    after_double(i, streams[1]);
  }
  Tensor x = at::cat(std::exchange(streams, {}), 1);
  for (size_t i = 0; i < single_blocks_.size(); ++i) {
    x = single_blocks_[i]({x, vecs[2], rotation})[0];
    after_single(i, x);
  }
  return x;
}

Tensor Transformer::operator()(const Inputs& inputs, const AfterBlocks& residuals) const {
  const Tensor vec = conditioning_vector(inputs);
  const Tensor x = run_blocks(inputs, vec, {}, adding(residuals.double_blocks, double_blocks_.size()),
                              adding(residuals.single_blocks, single_blocks_.size()));

  const at::IntArrayRef grid = inputs.patches.sizes().slice(2);
  const Tensor target = x.narrow(1, inputs.text.size(1), grid[0] * grid[1]);
  const auto [scale, shift] = unpack<2>(final_modulation_(vec).chunk(2, -1));  // diffusers' order, in this layer alone
  return image_out_(ops::norm_modulate(target, shift, scale)).mT().reshape({-1, sizes_.out, grid[0], grid[1]});
}

AfterBlocks Transformer::states(const Inputs& inputs, const Tensor& control) const {
  AfterBlocks all;
  run_blocks(inputs, conditioning_vector(inputs), control, keeping(all.double_blocks), keeping(all.single_blocks));
  return all;
}

}  // namespace flux
