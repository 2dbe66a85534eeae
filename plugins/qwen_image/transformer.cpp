#include "transformer.h"

#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>
#include <gesso/parts/flow_model.h>

namespace qwen_image {

using namespace gesso;

namespace {

constexpr int64_t time_features = 256;

struct Modulation {
  Modulation(const Scope& scope, int64_t width)
      : text(scope / "txt_mod.1", width, 6 * width), image(scope / "img_mod.1", width, 6 * width) {}

  Tensors operator()(const Tensors& inputs) const { return {text(inputs[0]), image(inputs.back())}; }

  Linear text, image;
};

struct StreamNames {
  const char *q, *k, *v, *q_norm, *k_norm, *out, *mlp;
};
constexpr StreamNames image_names{"to_q", "to_k", "to_v", "norm_q", "norm_k", "to_out.0", "img_mlp"};
constexpr StreamNames text_names{"add_q_proj",   "add_k_proj", "add_v_proj", "norm_added_q",
                                 "norm_added_k", "to_add_out", "txt_mlp"};

/// The image half or the text half of a block. `mod` is the shift, scale and gate for attention, then for the MLP.
struct Stream {
  Stream(const Scope& scope, const StreamNames& names, const Sizes& s, bool goes_on)
      : heads(s.heads),
        q(scope / "attn" / names.q, s.width, s.width),
        k(scope / "attn" / names.k, s.width, s.width),
        v(scope / "attn" / names.v, s.width, s.width),
        q_norm((scope / "attn" / names.q_norm).weight("weight", {s.head_width})),
        k_norm((scope / "attn" / names.k_norm).weight("weight", {s.head_width})),
        out(used_if(goes_on, scope / "attn" / names.out), s.width, s.width),
        mlp_in(used_if(goes_on, scope / names.mlp / "net.0.proj"), s.width, 4 * s.width),
        mlp_out(used_if(goes_on, scope / names.mlp / "net.2"), 4 * s.width, s.width) {}

  static Scope used_if(bool used, const Scope& scope) { return used ? scope : scope.unused(); }

  ops::JointAttention::Stream before_attention(const Tensor& x, const Tensors& mod) const {
    const Tensor normed = ops::norm_modulate(x, mod[0], mod[1]);
    const auto project = [&](const Linear& layer) { return ops::split_heads(layer(normed), heads); };
    return {project(q), project(k), project(v), q_norm, k_norm};
  }

  Tensor after_attention(const Tensor& x, const Tensors& mod, const Tensor& attended) const {
    Tensor y = ops::gated_residual(x, mod[2], out(attended));
    const Tensor hidden = ops::activate(mlp_in(ops::norm_modulate(y, mod[3], mod[4])), ops::Activation::gelu_tanh);
    y = ops::gated_residual(y, mod[5], mlp_out(hidden));
    return y.scalar_type() == at::kHalf ? y.clamp(-65504, 65504) : y;  // as diffusers clips what overflows
  }

  int64_t heads;
  Linear q, k, v;
  Weight q_norm, k_norm;
  Linear out, mlp_in, mlp_out;
};

/// It gives the image, and then the text; but nothing reads the last block's text. References with a modulation of
/// their own are a third stream, which has the image's weights and ends as the text does.
struct TransformerBlock {
  TransformerBlock(const Scope& scope, const Sizes& sizes, bool last)
      : last(last), text(scope, text_names, sizes, !last), image(scope, image_names, sizes, true) {}

  Tensors operator()(const Tensors& inputs) const {
    const auto [img, txt, txt_vec, img_vec, rotation, mask] = unpack<6>(inputs);
    const Tensor ref = inputs.size() > 6 ? inputs[6] : Tensor();
    const Tensors txt_mod = ops::chunk(txt_vec, 6, -1);
    const Tensors img_mod = ops::chunk(img_vec, 6, -1);
    const Tensors ref_mod = ref.defined() ? ops::chunk(inputs[7], 6, -1) : Tensors();
    ops::JointAttention attention{
        .streams = {text.before_attention(txt, txt_mod), image.before_attention(img, img_mod)},
        .rotation = rotation,
        .mask = mask};
    if (ref.defined()) attention.streams.push_back(image.before_attention(ref, ref_mod));
    Shape lengths;
    for (const auto& stream : attention.streams) lengths.push_back(stream.q.size(1));
    const Tensors attended = ops::split(ops::run(attention), lengths, 1);
    Tensors results{image.after_attention(img, img_mod, attended[1])};
    if (!last) results.push_back(text.after_attention(txt, txt_mod, attended[0]));
    if (!last && ref.defined()) results.push_back(image.after_attention(ref, ref_mod, attended[2]));
    return results;
  }

  bool last;
  Stream text, image;
};

/// Text comes first. Patches are numbered from their image's centre, and words follow them all along the diagonal.
Tensors positions(int64_t words, const Tensors& images) {
  int64_t first = 0;
  for (const Tensor& image : images) first = std::max({first, image.size(2) / 2, image.size(3) / 2});
  const Tensor text = at::arange(first, first + words, images[0].options().dtype(at::kDouble));
  std::array<Tensors, 3> axes{Tensors{text}, Tensors{text}, Tensors{text}};
  for (int64_t index = 0; const Tensor& image : images) {
    const auto [rows, columns] = parts::patch_positions(image);
    axes[0].push_back(at::full_like(rows, index++));
    axes[1].push_back(rows - (image.size(2) + 1) / 2);
    axes[2].push_back(columns - (image.size(3) + 1) / 2);
  }
  return {at::cat(axes[0]), at::cat(axes[1]), at::cat(axes[2])};
}

/// [B, T, features]
Tensor tokens_of(at::TensorList images) {
  Tensors each;
  for (const Tensor& image : images) each.push_back(image.flatten(2).mT());
  return each.size() == 1 ? each[0] : at::cat(each, 1);
}

}  // namespace

Sizes::Sizes(const ConfigFile& config)
    : heads(config.size("num_attention_heads", 24)),
      head_width(config.size("attention_head_dim", 128)),
      width(heads * head_width),
      layers(config.integer("num_layers", 60)),
      patch(config.size("in_channels", 64)),
      text(config.size("joint_attention_dim", 3584)),
      rope_axes(parts::rotation_axes(config, "axes_dims_rope", {16, 56, 56}, head_width)),
      references_at_zero(config.flag("zero_cond_t", false)) {
  if (config.size("patch_size", 2) != 2) config.reject("patch_size", "2");
  if (4 * config.size("out_channels", 16) != patch) config.reject("out_channels", "a quarter of in_channels");
  for (const char* key : {"guidance_embeds", "use_additional_t_cond", "use_layer3d_rope"}) {
    if (config.flag(key, false)) config.reject(key, "false (the Layered model is not supported)");
  }
}

Transformer::Transformer(const Scope& scope, const Sizes& s)
    : sizes_(s),
      text_norm_(scope.weight("txt_norm.weight", {s.text})),
      image_in_(scope / "img_in", s.patch, s.width),
      text_in_(scope / "txt_in", s.text, s.width),
      time_in_(parts::embedder(scope / "time_text_embed.timestep_embedder", time_features, s.width)),
      final_modulation_(scope / "norm_out.linear", s.width, 2 * s.width),
      image_out_(scope / "proj_out", s.width, s.patch) {
  for (int64_t i = 0; i < s.layers; ++i) {
    const Scope layer = scope / "transformer_blocks" / i;
    layers_.push_back({layer.block<Modulation>(modulation_class, s.width),
                       layer.block<TransformerBlock>(block_class, s, i + 1 == s.layers)});
  }
}

Tensor Transformer::operator()(const Tensors& images, const Tensor& sigma, const Tensor& text,
                               const Tensor& mask) const {
  const Tensor& target = images[0];
  const bool apart = sizes_.references_at_zero && images.size() > 1;
  const Tensor times = apart ? at::cat({sigma, at::zeros_like(sigma)}) : sigma;
  const Tensor image_vec = at::silu(time_in_(parts::sinusoids(1000 * times, time_features)));
  const Tensor vec = apart ? image_vec.chunk(2)[0] : image_vec;
  const Tensor rotation = parts::rotation_table(positions(text.size(1), images), sizes_.rope_axes, 10000);
  const Tensor keys = parts::key_mask(mask, 0, rotation.size(0) - text.size(1));

  Tensors streams{image_in_(apart ? tokens_of(target) : tokens_of(images)),
                  text_in_(ops::run(ops::RmsNorm{text.to(text_norm_.type()), text_norm_}))};
  if (apart) streams.push_back(image_in_(tokens_of(at::TensorList(images).slice(1))));
  for (const auto& [modulation, block] : layers_) {
    const auto [text_mod, image_mod] = unpack<2>(modulation(apart ? Tensors{vec, image_vec} : Tensors{vec}));
    const Tensors mods = apart ? image_mod.chunk(2) : Tensors{image_mod};
    Tensors inputs{streams[0], streams[1], text_mod, mods[0], rotation, keys};
    if (apart) inputs.insert(inputs.end(), {streams[2], mods[1]});
    streams = block(inputs);
  }
  const int64_t tokens = target.size(2) * target.size(3);
  const Tensor own = streams[0].size(1) == tokens ? streams[0] : streams[0].narrow(1, 0, tokens);
  const auto [scale, shift] = unpack<2>(final_modulation_(vec).chunk(2, -1));
  return image_out_(ops::norm_modulate(own, shift, scale)).mT().reshape(target.sizes());
}

}  // namespace qwen_image
