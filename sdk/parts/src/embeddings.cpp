#include <gesso/parts/embeddings.h>

#include <cmath>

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
    by_axis.push_back(position.unsqueeze(1) * at::exp(-std::log(base) * exponents));
  }
  const Tensor angles = at::cat(by_axis, -1);
  return at::stack({angles.cos(), angles.sin()}, -1).flatten(1).to(at::kFloat);
}

}  // namespace gesso::parts
