#include <gesso/parts/embeddings.h>

#include <cmath>
#include <numeric>

namespace gesso::parts {

Tensor sinusoids(const Tensor& values, int64_t features) {
  const int64_t half = features / 2;
  const Tensor steps = at::arange(half, values.options().dtype(at::kFloat));
  const Tensor angles = values.to(at::kFloat).unsqueeze(1) * at::exp(-std::log(10000.0) * steps / half);
  return at::cat({angles.cos(), angles.sin()}, -1);
}

std::function<Tensor(const Tensor&)> embedder(const Scope& scope, int64_t in, int64_t width, Bias bias) {
  const Linear first(scope / "linear_1", in, width, bias);
  const Linear second(scope / "linear_2", width, width, bias);
  return [=](const Tensor& x) { return second(at::silu(first(x))); };
}

Tensor rotation_table(const Tensors& positions, const Shape& features, double base) {
  Tensors by_axis;
  for (size_t axis = 0; axis < features.size(); ++axis) {
    const Tensor position = positions.at(axis).to(at::kDouble);
    const Tensor exponents = at::arange(0, features[axis], 2, position.options()) / features[axis];
    by_axis.push_back(position.unsqueeze(-1) * at::exp(-std::log(base) * exponents));
  }
  const Tensor angles = at::cat(by_axis, -1);
  return at::stack({angles.cos(), angles.sin()}, -1).flatten(-2).to(at::kFloat);
}

Tensor halves_table(const Tensors& positions, const Shape& features, double base) {
  return rotation_table(positions, features, base).unflatten(-1, {-1, 2}).mT().flatten(-2);
}

std::array<Tensor, 2> patch_positions(const Tensor& patches) {
  const auto along = [&](int64_t axis) { return at::arange(patches.size(axis), patches.options().dtype(at::kDouble)); };
  const at::IntArrayRef grid = patches.sizes().slice(2);
  return {along(2).unsqueeze(1).expand(grid).flatten(), along(3).expand(grid).flatten()};
}

Shape rotation_axes(const ConfigFile& config, const std::string& key, const Shape& fallback, int64_t head_width) {
  Shape axes = config.sizes(key, fallback);
  if (axes.size() != fallback.size() || std::reduce(axes.begin(), axes.end()) != head_width ||
      std::ranges::any_of(axes, [](int64_t features) { return features % 2 != 0; }))
    config.reject(key, concat(fallback.size(), " even numbers that add up to a head's width, ", head_width));
  return axes;
}

}  // namespace gesso::parts
