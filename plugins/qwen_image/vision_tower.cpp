// Between the layers, an image is a grid of patches: [rows, columns, D].

#include "vision_tower.h"

#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>
#include <gesso/parts/single_file.h>

namespace qwen_image {

using namespace gesso;

namespace {

constexpr double epsilon = 1e-6;
constexpr int64_t no_window = std::numeric_limits<int64_t>::max();

/// [rows, columns, ...] as [rows / height, columns / width, height, width, ...].
Tensor in_tiles(const Tensor& grid, int64_t height, int64_t width) {
  return grid.unflatten(1, {-1, width}).unflatten(0, {-1, height}).transpose(1, 2);
}

/// `qkv` is [rows, columns, 3, H, D]. Windows of one size are a batch, so the smaller ones at the edges run apart.
Tensor windowed_attention(const Tensor& qkv, int64_t side) {
  for (const int64_t axis : {0, 1}) {
    const int64_t edge = qkv.size(axis) % side;
    if (edge == 0 || edge == qkv.size(axis)) continue;
    const auto [whole, rest] = unpack<2>(qkv.split_with_sizes({qkv.size(axis) - edge, edge}, axis));
    return at::cat({windowed_attention(whole, side), windowed_attention(rest, side)}, axis);
  }
  const Tensor tiles = in_tiles(qkv, std::min(side, qkv.size(0)), std::min(side, qkv.size(1)));
  const auto [q, k, v] = unpack<3>(tiles.flatten(2, 3).flatten(0, 1).unbind(2));
  const Tensor attended = ops::attention(q, k, v).unflatten(1, tiles.sizes().slice(2, 2));
  return attended.unflatten(0, tiles.sizes().slice(0, 2)).transpose(1, 2).reshape({qkv.size(0), qkv.size(1), -1});
}

struct VisionBlock {
  VisionBlock(const Scope& scope, const TowerSizes& s, int64_t window)
      : heads(s.heads),
        window(window),
        norm1(scope / "norm1", s.width, epsilon),
        norm2(scope / "norm2", s.width, epsilon),
        qkv(scope / "attn.qkv", s.width, 3 * s.width),
        out(scope / "attn.proj", s.width, s.width),
        gate(scope / "mlp.gate_proj", s.width, s.hidden),
        up(scope / "mlp.up_proj", s.width, s.hidden),
        down(scope / "mlp.down_proj", s.hidden, s.width) {}

  Tensors operator()(const Tensors& inputs) const {
    const auto [grid, rotation] = unpack<2>(inputs);
    const auto [q, k, v] = unpack<3>(qkv(norm1(grid)).unflatten(-1, {3, heads, -1}).unbind(2));
    const Tensor turned = at::stack({ops::turn_halves(q, rotation), ops::turn_halves(k, rotation), v}, 2);
    const Tensor x = grid + out(windowed_attention(turned, window));
    const Tensor normed = norm2(x);
    return {x + down(ops::run(ops::GatedActivation{.gate = gate(normed), .x = up(normed)}))};
  }

  int64_t heads, window;
  RmsNorm norm1, norm2;
  Linear qkv, out, gate, up, down;
};

/// Half of a head's features turn with the row, and half with the column.
Tensor rotation_of(const Tensor& grid, int64_t head_width) {
  const auto [rows, columns] = parts::patch_positions(grid.permute({2, 0, 1}).unsqueeze(0));
  return parts::halves_table({rows, columns}, {head_width / 2, head_width / 2}, 10000)
      .unflatten(0, grid.sizes().slice(0, 2));
}

/// With CLIP's statistics.
Tensor standardised(const Tensor& pixels) {
  const auto levels = [&](const std::vector<double>& values) {
    return 255 * at::tensor(values, at::kDouble).to(pixels.device(), at::kFloat).view({3, 1, 1});
  };
  return (pixels - levels({0.48145466, 0.4578275, 0.40821073})) / levels({0.26862954, 0.26130258, 0.27577711});
}

}  // namespace

TowerSizes::TowerSizes(const ConfigFile& config)
    : width(config.size("hidden_size")),
      hidden(config.size("intermediate_size")),
      heads(config.size("num_heads", 16)),
      layers(config.size("depth", 32)),
      out(config.size("out_hidden_size")),
      patch(config.size("patch_size", 14)),
      window(config.size("window_size", 112)),
      frames(config.size("temporal_patch_size", 2)),
      merged(config.size("spatial_merge_size", 2)) {
  if (!config.has("fullatt_block_indexes")) unwindowed_layers = {7, 15, 23, 31};
  for (const Shape& row : config.integer_rows("fullatt_block_indexes"))
    std::ranges::copy(row, std::back_inserter(unwindowed_layers));
  if (width % (4 * heads) != 0) config.reject("num_heads", "a divisor of a quarter of hidden_size");
  if (window % (patch * merged) != 0) config.reject("window_size", "a multiple of patch_size * spatial_merge_size");
  if (config.text("hidden_act", "silu") != "silu") config.reject("hidden_act", "silu");
}

std::string infer_tower_config(const StoredTensors& stored) {
  constexpr int64_t head_width = 80;
  const int64_t width = stored.size("patch_embed.proj.weight");
  return parts::json_object({{"depth", stored.count("blocks.")},
                             {"hidden_size", width},
                             {"intermediate_size", stored.size("blocks.0.mlp.up_proj.weight")},
                             {"num_heads", width / head_width},
                             {"out_hidden_size", stored.size("merger.mlp.2.weight")}});
}

VisionTower::VisionTower(const Scope& scope, const TowerSizes& s)
    : sizes_(s),
      filters_(scope.weight("patch_embed.proj.weight", {s.width, 3, s.frames, s.patch, s.patch})),
      norm_(scope / "merger.ln_q", s.width, epsilon),
      merger_in_(scope / "merger.mlp.0", s.merged * s.merged * s.width, s.merged * s.merged * s.width),
      merger_out_(scope / "merger.mlp.2", s.merged * s.merged * s.width, s.out) {
  for (int64_t i = 0; i < s.layers; ++i) {
    const int64_t window = std::ranges::count(s.unwindowed_layers, i) > 0 ? no_window : s.window / s.patch;
    blocks_.push_back((scope / "blocks" / i).block<VisionBlock>("Qwen2_5_VLVisionBlock", s, window));
  }
}

Tensor VisionTower::embed(const Tensor& pixels) const {
  const Tensor grid = standardised(pixels)[0].to(filters_.type()).permute({1, 2, 0});
  const Tensor patches = in_tiles(grid, sizes_.patch, sizes_.patch).movedim(-1, 2).unsqueeze(3);
  return at::linear(patches.expand({-1, -1, -1, sizes_.frames, -1, -1}).flatten(2), filters_.get().flatten(1));
}

Tensor VisionTower::merge(const Tensor& patches) const {
  const Tensor joined = in_tiles(norm_(patches), sizes_.merged, sizes_.merged).flatten(2);
  return merger_out_(ops::activate(merger_in_(joined), ops::Activation::gelu)).permute({2, 0, 1}).unsqueeze(0);
}

Tensors VisionTower::operator()(const Tensors& images) const {
  Tensors grids;
  Tensors rotations;
  for (const Tensor& pixels : images) {
    grids.push_back(embed(pixels));
    rotations.push_back(rotation_of(grids.back(), sizes_.width / sizes_.heads));
  }
  // In this order, block swap brings each block once.
  for (const Block& block : blocks_) {
    for (size_t i = 0; i < grids.size(); ++i) grids[i] = block({grids[i], rotations[i]})[0];
  }
  for (Tensor& grid : grids) grid = merge(grid);
  return grids;
}

}  // namespace qwen_image
