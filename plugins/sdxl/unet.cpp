#include "unet.h"

#include <gesso/error.h>
#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>

namespace sdxl {

using namespace gesso;

namespace {

int64_t time_width(const Sizes& sizes) { return 4 * sizes.down[0].width; }

struct Resnet {
  Resnet(const Scope& scope, int64_t in, int64_t out, const Sizes& s)
      : norm1(scope / "norm1", s.groups, in, s.epsilon),
        norm2(scope / "norm2", s.groups, out, s.epsilon),
        conv1(scope / "conv1", in, out),
        conv2(scope / "conv2", out, out),
        time(scope / "time_emb_proj", time_width(s), out) {
    if (in != out) shortcut.emplace(scope / "conv_shortcut", in, out, Window{.size = 1});
  }

  Tensors operator()(const Tensors& inputs) const {
    const Tensor& x = inputs[0];
    const Tensor hidden = conv1(norm1.then_silu(x)) + time(inputs[1]).unsqueeze(-1).unsqueeze(-1);
    return {(shortcut ? (*shortcut)(x) : x) + conv2(norm2.then_silu(hidden))};
  }

  GroupNorm norm1, norm2;
  Conv2d conv1, conv2;
  Linear time;
  std::optional<Conv2d> shortcut;
};

/// Over the tokens themselves, or with `context` over the text.
struct Attention {
  Attention(const Scope& scope, const Sizes::Level& level, std::optional<int64_t> context)
      : heads(level.heads), out(scope / "to_out.0", level.width, level.width) {
    const std::vector<Linear::Part> qkv{{"to_q", level.width}, {"to_k", level.width}, {"to_v", level.width}};
    if (context) queries.emplace(scope / "to_q", level.width, level.width, Bias::no);
    rest.emplace(scope, context.value_or(level.width), std::vector(qkv.begin() + (context ? 1 : 0), qkv.end()));
  }

  Tensor operator()(const Tensor& x, const Tensor& context) const {
    Tensors qkv = (*rest)(context);
    if (queries) qkv.insert(qkv.begin(), (*queries)(x));
    for (Tensor& part : qkv) part = ops::split_heads(part, heads);
    return out(ops::attention(qkv[0], qkv[1], qkv[2]));
  }

  int64_t heads;
  Linear out;
  std::optional<Linear> queries;
  std::optional<Linears> rest;
};

struct TransformerBlock {
  TransformerBlock(const Scope& scope, const Sizes::Level& level, int64_t text)
      : norm1(scope / "norm1", level.width, 1e-5),
        norm2(scope / "norm2", level.width, 1e-5),
        norm3(scope / "norm3", level.width, 1e-5),
        self(scope / "attn1", level, std::nullopt),
        cross(scope / "attn2", level, text),
        mlp_in(scope / "ff.net.0.proj", level.width, 8 * level.width),
        mlp_out(scope / "ff.net.2", 4 * level.width, level.width) {}

  Tensors operator()(const Tensors& inputs) const {
    const Tensor normed = norm1(inputs[0]);
    Tensor x = ops::residual(inputs[0], self(normed, normed));
    x = ops::residual(x, cross(norm2(x), inputs[1]));
    const auto [value, gate] = unpack<2>(ops::chunk(mlp_in(norm3(x)), 2, -1));
    const Tensor hidden = ops::run(ops::GatedActivation{.gate = gate, .x = value, .activation = ops::Activation::gelu});
    return {ops::residual(x, mlp_out(hidden))};
  }

  LayerNorm norm1, norm2, norm3;
  Attention self, cross;
  Linear mlp_in, mlp_out;
};

/// Resnet number `index` of a level, and any transformer after it.
Stage stage(const Scope& scope, int64_t index, int64_t in, const Sizes::Level& level, const Sizes& s) {
  const Block resnet = (scope / "resnets" / index).block<Resnet>(resnet_class, in, level.width, s);
  std::function<Tensor(const Tensor&, const Tensor&)> transformer;
  if (level.attends) {
    const int64_t depth = level.depths[index];
    const Scope inner = scope / "attentions" / index;
    const GroupNorm norm(inner / "norm", s.groups, level.width, 1e-6);
    const auto projection = [&](const Scope& own) {
      return s.xl ? Linear(own, level.width, level.width) : Linear::pointwise(own, level.width, level.width);
    };
    const Linear enter = projection(inner / "proj_in");
    const Linear leave = projection(inner / "proj_out");
    std::vector<Block> blocks;
    blocks.reserve(depth);
    for (int64_t i = 0; i < depth; ++i) {
      blocks.push_back(
          (inner / "transformer_blocks" / i).block<TransformerBlock>(transformer_block_class, level, s.text));
    }
    transformer = [=](const Tensor& x, const Tensor& text) {
      Tensor tokens = enter(norm(x).flatten(2).mT());
      for (const Block& block : blocks) tokens = block({tokens, text})[0];
      return x + leave(tokens).mT().reshape(x.sizes());
    };
  }
  return [=](const Tensor& x, const Tensor& time, const Tensor& text) {
    const Tensor y = resnet({x, time})[0];
    return transformer ? transformer(y, text) : y;
  };
}

Stage alone(const Conv2d& conv) {
  return [conv](const Tensor& x, const Tensor&, const Tensor&) { return conv(x); };
}

Stage middle(const Scope& scope, const Sizes& s) {
  const int64_t width = s.middle.width;
  Stage first = stage(scope, 0, width, s.middle, s);
  if (!s.middle.attends) return first;
  return
      [first, second = stage(scope, 1, width, {.width = width}, s)](
          const Tensor& x, const Tensor& time, const Tensor& text) { return second(first(x, time, text), time, text); };
}

/// Lets go of what it adds.
Tensor steered(const Tensor& x, Tensors& added, size_t place) {
  return place < added.size() && added[place].defined() ? x + std::exchange(added[place], {}) : x;
}

const std::string depths_key = "transformer_layers_per_block";

/// A config gives one number for all levels or one for each, and a level may have one for each of its resnets.
Shape spread(const ConfigFile& config, const std::string& key, size_t level, size_t levels, int64_t resnets) {
  const auto rows =
      config.has(key) ? config.integer_rows(key) : std::vector<Shape>{{key == "attention_head_dim" ? 8 : 1}};
  if (rows.size() != 1 && rows.size() != levels) config.reject(key, "a number, or one for each level");
  Shape row = rows[rows.size() == 1 ? 0 : level];
  if (row.size() == 1) row.resize(resnets, row[0]);
  if (std::ssize(row) != resnets) config.reject(key, "a number for each level, or one for each of its layers");
  return row;
}

/// The one at `place` in the list `types`, which has the width of level `index` on the way down.
Sizes::Level level_of(const ConfigFile& config, const char* types, size_t place, size_t index, Shape depths) {
  const Shape widths = config.sizes("block_out_channels");
  if (config.texts(types).size() != widths.size()) config.reject(types, "a type for each level");
  // What the config calls attention_head_dim is the number of heads.
  const char* key = config.has("num_attention_heads") ? "num_attention_heads" : "attention_head_dim";
  const int64_t heads = spread(config, key, index, widths.size(), 1)[0];
  if (heads == 0 || widths[index] % heads != 0) config.reject(key, "divisors of block_out_channels");
  return {.width = widths[index],
          .heads = heads,
          .attends = config.texts(types)[place].starts_with("CrossAttn"),
          .depths = std::move(depths)};
}

void require_usual(const ConfigFile& config, bool xl) {
  for (const auto& [key, value] : {std::pair("addition_embed_type", xl ? "text_time" : "null"),
                                   {"act_fn", "silu"},
                                   {"resnet_time_scale_shift", "default"}}) {
    if (config.text(key, value) != value) config.reject(key, value);
  }
  for (const char* key : {"time_cond_proj_dim", "class_embed_type", "encoder_hid_dim", "time_embedding_dim"}) {
    if (config.has(key)) config.reject(key, "null");
  }
  if (config.flag("use_linear_projection", false) != xl)
    config.reject("use_linear_projection", xl ? "true" : "false (SD 2 is not supported)");
  if (!config.flag("flip_sin_to_cos", true)) config.reject("flip_sin_to_cos", "true");
  if (config.number("freq_shift", 0) != 0) config.reject("freq_shift", "0");
}

}  // namespace

Sizes::Sizes(const ConfigFile& config, Generation generation)
    : xl(generation == Generation::sdxl),
      in_channels(config.size("in_channels", 4)),
      out_channels(config.size("out_channels", 4)),
      groups(config.size("norm_num_groups", 32)),
      text(config.size("cross_attention_dim")),
      size_features(xl ? config.size("addition_time_embed_dim") : 0),
      added(xl ? config.size("projection_class_embeddings_input_dim") : 0),
      epsilon(config.number("norm_eps", 1e-5)) {
  require_usual(config, xl);
  const size_t levels = config.sizes("block_out_channels").size();
  const int64_t resnets = config.size("layers_per_block", 2);
  for (size_t i = 0; i < levels; ++i)
    down.push_back(level_of(config, "down_block_types", i, i, spread(config, depths_key, i, levels, resnets)));
  const std::string type = config.text("mid_block_type", "UNetMidBlock2DCrossAttn");
  if (type != "UNetMidBlock2D" && type != "UNetMidBlock2DCrossAttn")
    config.reject("mid_block_type", "UNetMidBlock2DCrossAttn or UNetMidBlock2D");
  middle = down.back();
  middle.attends = type != "UNetMidBlock2D";
  middle.depths.resize(1);
}

Sizes Sizes::of_unet(const ConfigFile& config, Generation generation) {
  Sizes sizes(config, generation);
  const size_t levels = sizes.down.size();
  const int64_t resnets = std::ssize(sizes.down[0].depths) + 1;
  const std::string reversed = "reverse_" + depths_key;
  for (size_t i = 0, back = levels - 1; i < levels; ++i, --back) {
    sizes.up.push_back(level_of(config, "up_block_types", i, back,
                                config.has(reversed) ? spread(config, reversed, i, levels, resnets)
                                                     : spread(config, depths_key, back, levels, resnets)));
  }
  return sizes;
}

TimeEmbedding::TimeEmbedding(const Scope& scope, const Sizes& s)
    : time_features_(s.down[0].width),
      size_features_(s.size_features),
      time_in_(parts::embedder(scope / "time_embedding", time_features_, time_width(s))),
      added_in_(s.xl ? parts::embedder(scope / "add_embedding", s.added, time_width(s)) : nullptr) {}

Tensor TimeEmbedding::operator()(const Context& context) const {
  Tensor embedding = time_in_(parts::sinusoids(context.time, time_features_));
  if (added_in_) {
    const Tensor& geometry = context.geometry;
    const Tensor sizes = parts::sinusoids(geometry.flatten(), size_features_).view({geometry.size(0), -1});
    embedding = embedding + added_in_(at::cat({context.pooled.to(at::kFloat), sizes}, 1));
  }
  return at::silu(embedding);
}

Encoder::Encoder(const Scope& scope, const Sizes& s) {
  const auto add = [&](const Stage& added, int64_t width) {
    stages_.push_back(added);
    widths_.push_back(width);
  };
  const int64_t first = s.down[0].width;
  add(alone(s.stored_in_channels == s.in_channels
                ? Conv2d(scope / "conv_in", s.in_channels, first)
                : Conv2d::widened(scope / "conv_in", s.stored_in_channels, s.in_channels, first)),
      first);
  for (int64_t i = 0; i < std::ssize(s.down); ++i) {
    const Sizes::Level& level = s.down[i];
    const Scope inner = scope / "down_blocks" / i;
    for (int64_t j = 0; j < std::ssize(level.depths); ++j) add(stage(inner, j, widths_.back(), level, s), level.width);
    if (i + 1 < std::ssize(s.down))
      add(alone(Conv2d(inner / "downsamplers.0.conv", level.width, level.width, {.stride = 2})), level.width);
  }
  add(middle(scope / "mid_block", s), s.middle.width);
}

Tensors Encoder::operator()(Tensor x, const Tensor& embedding, const Tensor& text, Steering steering) const {
  Tensors outputs;
  for (size_t place = 0; place < stages_.size(); ++place) {
    x = steered(stages_[place](x, embedding, text), steering.within, place);
    outputs.push_back(steered(x, steering.after, place));
  }
  return outputs;
}

Unet::Unet(const Scope& scope, const Sizes& s)
    : embedding_(scope, s),
      out_norm_(scope / "conv_norm_out", s.groups, s.down[0].width, s.epsilon),
      out_(scope / "conv_out", s.down[0].width, s.out_channels),
      encoder_(scope, s) {
  auto skip = encoder_.widths().rbegin();
  int64_t width = *skip++;
  for (int64_t i = 0; i < std::ssize(s.up); ++i) {
    const Sizes::Level& level = s.up[i];
    const Scope inner = scope / "up_blocks" / i;
    UpLevel& added = up_.emplace_back();
    for (int64_t j = 0; j < std::ssize(level.depths); ++j, width = level.width)
      added.stages.push_back(stage(inner, j, width + *skip++, level, s));
    if (i + 1 < std::ssize(s.up)) added.after_upsampling = Conv2d(inner / "upsamplers.0.conv", width, width);
  }
}

Tensor Unet::operator()(const Tensor& input, const Context& context, Steering steering) const {
  const Tensor embedding = embedding_(context);
  Tensors skips = encoder_(input, embedding, context.text, std::move(steering));
  Tensor x = std::move(skips.back());
  skips.pop_back();
  for (const UpLevel& level : up_) {
    for (const Stage& up : level.stages) {
      x = up(at::cat({x, skips.back()}, 1), embedding, context.text);
      skips.pop_back();
    }
    if (level.after_upsampling) x = level.after_upsampling(at::upsample_nearest2d(x, skips.back().sizes().slice(2)));
  }
  return out_(out_norm_.then_silu(x));
}

}  // namespace sdxl
