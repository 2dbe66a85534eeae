#include "memory/tiles.h"

namespace gesso {
namespace {

/// Tiles overlap by a quarter at least, and the last one ends at the edge.
Shape tile_starts(int64_t length, int64_t side, int64_t multiple) {
  Shape starts;
  for (int64_t start = 0; start + side < length; start += std::max(multiple, side * 3 / 4 / multiple * multiple))
    starts.push_back(start);
  starts.push_back(std::max<int64_t>(0, length - side));
  return starts;
}

/// Highest in the middle, and nearly 0 at the edges, where a tile lacks its surroundings.
Tensor ramp(int64_t length, const at::TensorOptions& options) {
  const Tensor rising = at::arange(1, length + 1, options);
  return at::minimum(rising, length + 1 - rising).square();
}

Tensor tiled(const Tensor& x, int64_t side, int64_t multiple, const std::function<Tensor(const Tensor&)>& map) {
  Tensor sum;
  Tensor weights;
  for (const int64_t top : tile_starts(x.size(2), side, multiple)) {
    for (const int64_t left : tile_starts(x.size(3), side, multiple)) {
      const Tensor tile = x.slice(2, top, top + side).slice(3, left, left + side);
      const Tensor result = map(tile);
      const auto scaled = [&](int64_t length) { return length * result.size(2) / tile.size(2); };
      if (!sum.defined()) {
        sum = result.new_zeros({1, result.size(1), scaled(x.size(2)), scaled(x.size(3))});
        weights = result.new_zeros({1, 1, sum.size(2), sum.size(3)});
      }
      const auto place = [&](const Tensor& whole) {
        return whole.narrow(2, scaled(top), result.size(2)).narrow(3, scaled(left), result.size(3));
      };
      const Tensor weight =
          ramp(result.size(2), result.options()).unsqueeze(1) * ramp(result.size(3), result.options());
      place(sum).addcmul_(result, weight);
      place(weights).add_(weight);
    }
  }
  return sum.div_(weights);
}

}  // namespace

Posterior encode_in_tiles(const Model& model, const Tensor& pixels, int64_t side) {
  if (side == 0 || side >= std::max(pixels.size(2), pixels.size(3))) return model.encode(pixels);
  const int64_t multiple = model.info().size_multiple;
  const Tensors both = tiled(pixels, std::max(multiple, side / multiple * multiple), multiple, [&](const Tensor& tile) {
                         const Posterior posterior = model.encode(tile);
                         return at::cat({posterior.mean, posterior.deviation}, 1);
                       }).chunk(2, 1);
  return {.mean = both[0], .deviation = both[1]};
}

Tensor decode_in_tiles(const Model& model, const Tensor& latents, int64_t width, int64_t side) {
  const int64_t latent_side = side * latents.size(3) / width;
  if (latent_side == 0 || latent_side >= std::max(latents.size(2), latents.size(3))) return model.decode(latents);
  return tiled(latents, latent_side, 1, [&](const Tensor& tile) { return model.decode(tile); });
}

}  // namespace gesso
