#include "stack.h"

#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

template <class Which>
Tensors of_each(const std::vector<Parameter>& parameters, const Which& which) {
  Tensors tensors;
  for (const Parameter& one : parameters) tensors.push_back(std::invoke(which, one));
  return tensors;
}

Tensors states_of(const std::vector<Parameter>& parameters, const std::string& name) {
  return of_each(parameters, [&](const Parameter& one) { return one.state.at(name); });
}

Tensor joined(const Tensors& tensors) { return tensors.size() == 1 ? tensors[0].unsqueeze(0) : at::stack(tensors); }

Tensor broadcast_over(const Tensor& numbers, const Tensor& x) {
  Shape shape(x.dim(), 1);
  shape[0] = x.size(0);
  return numbers.view(shape);
}

}  // namespace

bool Stack::takes(const Parameter& other) {
  constexpr int64_t most_values = 1 << 22;
  const bool fits = !first().is_shard && !other.is_shard && other.value.sizes() == first().value.sizes() &&
                    other.value.scalar_type() == first().value.scalar_type() && other.rate == first().rate &&
                    (std::ssize(members_) + 1) * other.value.numel() <= most_values;
  if (fits) members_.push_back(other);
  return fits;
}

Tensor Stack::values() const { return joined(of_each(members_, &Parameter::value)).to(at::kFloat); }

Tensor Stack::gradients() const { return joined(of_each(members_, &Parameter::gradient)).to(at::kFloat); }

Tensor Stack::state(const std::string& name) const { return joined(states_of(members_, name)); }

Tensor Stack::changed(const std::string& name, const std::function<void(const Tensor&)>& change) const {
  const Tensors states = states_of(members_, name);
  Tensor whole = joined(states);
  change(whole);
  if (states.size() > 1) at::_foreach_copy_(states, whole.unbind());
  return whole;
}

void Stack::set_values(const Tensor& values) const {
  if (values.is_alias_of(first().value)) return;
  std::vector<Parameter> assigned = members_;
  for (int64_t i = 0; Parameter & one : assigned) one.gradient = values[i++];
  run_pass(Plain<Assign>(), assigned);
}

std::vector<Stack> stacks_of(std::span<const Parameter> parameters) {
  std::vector<Stack> stacks;
  for (const Parameter& parameter : parameters) {
    if (std::ranges::none_of(stacks, [&](Stack& stack) { return stack.takes(parameter); }))
      stacks.emplace_back(parameter);
  }
  return stacks;
}

Tensor sum_of_each(const Tensor& x) { return broadcast_over(x.flatten(1).sum(1), x); }

Tensor norm_of_each(const Tensor& x, double order) {
  return broadcast_over(at::linalg_vector_norm(x.flatten(1), order, 1), x);
}

Tensor root_mean_square(const Tensor& x, const Parameter& parameter, const Update& update) {
  const Tensor squares = norm_of_each(x).square_();
  if (parameter.is_shard) update.sum_over_ranks(squares);
  return squares.div_(parameter.rows * c10::multiply_integers(x.sizes().slice(2))).sqrt_();
}

TensorMap FactoredAverage::initial_state(const Tensor& value) const {
  if (value.dim() < 2) return {{prefix + "square", fp32_zeros(value, value.sizes())}};
  return {{prefix + "rows", zeros_without(value, value.dim() - 1)},
          {prefix + "columns", zeros_without(value, value.dim() - 2)}};
}

Tensors FactoredAverage::inverse_roots(Tensor squares, double share, const Stack& stack, const Update& update) const {
  const Parameter& parameter = stack.first();
  const auto averaged = [&](const char* name, const Tensor& now) {
    return stack.changed(prefix + name, [&](const Tensor& state) { state.mul_(1 - share).add_(now, share); });
  };
  if (parameter.value.dim() < 2) return {averaged("square", squares).rsqrt()};
  // Only a matrix is sharded along an axis that is averaged over.
  const auto mean_over_rows = [&](const Tensor& x) {
    if (parameter.value.dim() > 2) return x.mean(-2, true);
    const Tensor sum = x.sum(-2, true);
    if (parameter.is_shard) update.sum_over_ranks(sum);
    return sum / parameter.rows;
  };
  const Tensor by_row = averaged("rows", squares.mean(-1, true));
  const Tensor by_column = averaged("columns", mean_over_rows(std::exchange(squares, {})));
  return {(by_row / mean_over_rows(by_row)).rsqrt_(), by_column.rsqrt()};
}

}  // namespace optimizers
