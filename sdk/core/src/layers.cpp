#include <gesso/runtime/network.h>

#include <numeric>

namespace gesso {

Linear::Linear(const Scope& scope, int64_t in, int64_t out, Bias bias)
    : Linear(scope, in, std::vector<Part>{{.name = "", .features = out}}, bias) {}

Linear::Linear(const Scope& scope, int64_t in, const std::vector<Part>& parts, Bias bias)
    : site_(std::make_shared<LinearSite>()) {
  auto matrix = std::make_shared<WeightState>();
  auto offsets = std::make_shared<WeightState>();
  for (const Part& part : parts) {
    const std::string path = (scope / part.name).path_;
    site_->parts.push_back({.name = path, .features = part.features});
    site_->out += part.features;
    matrix->stored.push_back({.name = path + ".weight", .shape = {part.features, in}});
    offsets->stored.push_back({.name = path + ".bias", .shape = {part.features}});
  }
  matrix->shape = {site_->out, in};
  offsets->shape = {site_->out};

  site_->in = in;
  site_->in_block = !scope.enclosing_.empty();
  matrix->is_block_matrix = site_->in_block;
  site_->weight = scope.declare(matrix);
  if (bias == Bias::yes) site_->bias = scope.declare(offsets);
  scope.network_->linears.push_back(site_);
  for (const auto& block : scope.enclosing_) block->linears.push_back(site_);
}

Tensor Linear::operator()(const Tensor& x) const {
  const ops::Linear base{.x = x.to(site_->weight.type()), .weight = site_->weight, .bias = site_->bias};
  return site_->adapter ? site_->adapter->apply(base) : ops::run(base);
}

Tensors Linear::parts(const Tensor& x) const {
  Shape sizes;
  for (const Part& part : site_->parts) sizes.push_back(part.features);
  return (*this)(x).split_with_sizes(sizes, -1);
}

Linears::Linears(const Scope& scope, int64_t in, const std::vector<Linear::Part>& parts)
    : whole_(std::make_shared<WeightState>(WeightState{.shape = {0, in}})) {
  Joined joined{.whole = whole_};
  for (const auto& [name, features] : parts) {
    layers_.emplace_back(scope / name, in, features, Bias::no);
    joined.members.push_back(scope.network_->weights.back());
    whole_->shape[0] += features;
  }
  scope.network_->joined.push_back(std::move(joined));
}

Tensors Linears::operator()(const Tensor& x) const {
  ops::Linear op{.weight = Weight(whole_)};
  bool together = whole_->value.defined();
  Shape sizes;
  for (const Linear& layer : layers_) {
    const auto& adapter = layer.site_->adapter;
    if (auto lora = adapter ? adapter->low_rank() : std::nullopt) {
      lora->first_row = std::reduce(sizes.begin(), sizes.end());
      op.loras.push_back(*lora);
    } else if (adapter) {
      together = false;
    }
    sizes.push_back(layer.site_->out);
  }
  if (together) {
    op.x = x.to(op.weight.type());
    return ops::run(op).split_with_sizes(sizes, -1);
  }
  Tensors results;
  std::ranges::transform(layers_, std::back_inserter(results), [&](const Linear& layer) { return layer(x); });
  return results;
}

Conv2d::Conv2d(const Scope& scope, int64_t in, int64_t out, Window window)
    : weight_(scope.weight("weight", {out, in, window.size, window.size})),
      bias_(scope.weight("bias", {out})),
      window_(window) {}

Tensor Conv2d::operator()(const Tensor& x) const {
  return ops::run(ops::Convolution{.x = x.to(weight_.type()),
                                   .weight = weight_,
                                   .bias = bias_,
                                   .stride = window_.stride,
                                   .padding = window_.padding});
}

LayerNorm::LayerNorm(const Scope& scope, int64_t width, double epsilon)
    : weight_(scope.weight("weight", {width})), bias_(scope.weight("bias", {width})), epsilon_(epsilon) {}

Tensor LayerNorm::operator()(const Tensor& x) const {
  return ops::run(ops::LayerNorm{.x = x, .weight = weight_, .bias = bias_, .epsilon = epsilon_});
}

RmsNorm::RmsNorm(const Scope& scope, int64_t width, double epsilon)
    : weight_(scope.weight("weight", {width})), epsilon_(epsilon) {}

Tensor RmsNorm::operator()(const Tensor& x) const {
  return ops::run(ops::RmsNorm{.x = x, .weight = weight_, .epsilon = epsilon_});
}

GroupNorm::GroupNorm(const Scope& scope, int64_t groups, int64_t channels, double epsilon)
    : weight_(scope.weight("weight", {channels})),
      bias_(scope.weight("bias", {channels})),
      groups_(groups),
      epsilon_(epsilon) {}

Tensor GroupNorm::operator()(const Tensor& x) const {
  return ops::run(ops::GroupNorm{.x = x, .weight = weight_, .bias = bias_, .groups = groups_, .epsilon = epsilon_});
}

Tensor GroupNorm::then_silu(const Tensor& x) const {
  return ops::run(
      ops::GroupNorm{.x = x, .weight = weight_, .bias = bias_, .groups = groups_, .epsilon = epsilon_, .silu = true});
}

Embedding::Embedding(const Scope& scope, int64_t entries, int64_t width)
    : weight_(scope.weight("weight", {entries, width})) {}

Tensor Embedding::operator()(const Tensor& ids) const {
  const Tensor table = weight_.get();
  return at::embedding(table, ids.to(table.device()));
}

}  // namespace gesso
