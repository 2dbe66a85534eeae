#include <gesso/runtime/network.h>

namespace gesso {
namespace {

std::vector<const Adapter*> adapters_in_use(const LinearSite& layer) {
  std::vector<const Adapter*> all;
  for (const auto& adapter : layer.frozen) {
    if (adapter->is_on()) all.push_back(adapter.get());
  }
  if (layer.adapter && layer.adapter->is_on()) all.push_back(layer.adapter.get());
  return all;
}

}  // namespace

Linear::Linear(const Scope& scope, int64_t in, int64_t out, Bias bias)
    : Linear(scope, in, std::vector<Part>{{.name = "", .features = out}}, bias) {}

Linear::Linear(const Scope& scope, int64_t in, const std::vector<Part>& parts, Bias bias)
    : site_(std::make_shared<LinearSite>()) {
  const ScopeState& place = *scope.state_;
  WeightState matrix;
  WeightState offsets;
  for (const Part& part : parts) {
    const std::string path = place.path_of(part.name);
    site_->parts.push_back({.name = path, .features = part.features});
    site_->out += part.features;
    matrix.stored.push_back({.name = path + ".weight", .shape = {part.features, in}});
    offsets.stored.push_back({.name = path + ".bias", .shape = {part.features}});
  }
  matrix.shape = {site_->out, in};
  offsets.shape = {site_->out};

  site_->in = in;
  site_->unused = place.unused;
  matrix.is_block_matrix = site_->in_block = !place.enclosing.empty();
  site_->weight = place.declare(std::move(matrix));
  site_->weight_state = place.network->weights.back();
  if (bias == Bias::yes) {
    site_->bias = place.declare(std::move(offsets));
    site_->bias_state = place.network->weights.back();
  }
  place.network->linears.push_back(site_);
  for (const auto& block : place.enclosing) block->layers.push_back(site_);
}

Linear Linear::pointwise(const Scope& scope, int64_t in, int64_t out) {
  Linear layer(scope, in, out);
  layer.site_->weight_state->stored[0].pointwise = true;
  return layer;
}

// Updates of low rank join the layer's product. Each other adapter adds the change that it makes to that.
Tensor Linear::operator()(const Tensor& x) const {
  ops::Linear base{.x = x.to(site_->weight.type()), .weight = site_->weight, .bias = site_->bias};
  std::vector<const Adapter*> others;
  for (const Adapter* adapter : adapters_in_use(*site_)) {
    const std::optional<ops::Lora> lora = adapter->low_rank();
    lora ? base.loras.push_back(*lora) : others.push_back(adapter);
  }
  if (others.empty()) return ops::run(base);
  Tensor y = others[0]->apply(base);
  for (size_t i = 1; i < others.size(); ++i) y = y + (others[i]->apply(base) - ops::run(base));
  return y;
}

Tensors Linear::parts(const Tensor& x) const {
  Shape sizes;
  for (const Part& part : site_->parts) sizes.push_back(part.features);
  return ops::split((*this)(x), sizes, -1);
}

std::optional<std::vector<ops::Lora>> stacked_loras(const std::vector<std::shared_ptr<LinearSite>>& layers) {
  std::vector<ops::Lora> loras;
  for (int64_t row = 0; const auto& layer : layers) {
    for (const Adapter* adapter : adapters_in_use(*layer)) {
      const std::optional<ops::Lora> lora = adapter->low_rank();
      if (!lora) return std::nullopt;
      loras.emplace_back(*lora).first_row += row;
    }
    row += layer->out;
  }
  return loras;
}

struct Linears::State {
  Joined joined;
  Shape sizes;
  std::vector<Linear> layers;
};

Linears::Linears(const Scope& scope, int64_t in, const std::vector<Linear::Part>& parts) {
  Network& network = *scope.state_->network;
  State state{.joined = {.whole = std::make_shared<WeightState>(WeightState{.shape = {0, in}})}};
  for (const auto& [name, features] : parts) {
    const auto& site = state.layers.emplace_back(scope / name, in, features, Bias::no).site_;
    state.joined.members.push_back(site->weight_state);
    state.joined.layers.push_back(site);
    state.joined.whole->shape[0] += state.sizes.emplace_back(features);
  }
  network.joined.push_back(state.joined);
  state_ = std::make_shared<const State>(std::move(state));
}

Tensors Linears::operator()(const Tensor& x) const {
  const Joined& joined = state_->joined;
  if (const auto loras = stacked_loras(joined.layers); loras && joined.whole->value.defined()) {
    const Weight whole(joined.whole);
    return ops::split(ops::run(ops::Linear{.x = x.to(whole.type()), .weight = whole, .loras = *loras}), state_->sizes,
                      -1);
  }
  Tensors results;
  std::ranges::transform(state_->layers, std::back_inserter(results), [&](const Linear& layer) { return layer(x); });
  return results;
}

namespace {

/// The state of each layer below is its op, less the input.
template <class State, class Op>
std::shared_ptr<const State> holding(Op op) {
  return std::make_shared<const State>(State{std::move(op)});
}

template <class Op>
Tensor run_on(const Tensor& x, Op op) {
  op.x = x;
  return ops::run(op);
}

}  // namespace

struct Conv2d::State {
  std::shared_ptr<LinearSite> site;
};

Conv2d::Conv2d(const Scope& scope, int64_t in, int64_t out, Window window) {
  const ScopeState& place = *scope.state_;
  const auto site = std::make_shared<LinearSite>(LinearSite{.parts = {{place.path, out}},
                                                            .in = in * window.size * window.size,
                                                            .out = out,
                                                            .window = window,
                                                            .in_block = !place.enclosing.empty(),
                                                            .unused = place.unused});
  site->weight = scope.weight("weight", {out, in, window.size, window.size});
  site->weight_state = place.network->weights.back();
  site->bias = scope.weight("bias", {out});
  place.network->convolutions.push_back(site);
  for (const auto& block : place.enclosing) block->layers.push_back(site);
  state_ = holding<State>(site);
}

Conv2d Conv2d::widened(const Scope& scope, int64_t stored_in, int64_t in, int64_t out) {
  Conv2d layer(scope, in, out);
  layer.state_->site->weight_state->stored[0].stored_in = stored_in;
  return layer;
}

Tensor Conv2d::operator()(const Tensor& x) const {
  const auto& site = state_->site;
  const ops::Convolution base{.x = x.to(site->weight.type()),
                              .weight = site->weight,
                              .bias = site->bias,
                              .stride = site->window->stride,
                              .padding = site->window->padding};
  Tensor y = ops::run(base);
  for (const Adapter* adapter : adapters_in_use(*site)) y = y + adapter->added_to(base);
  return y;
}

struct LayerNorm::State {
  ops::LayerNorm op;
};

LayerNorm::LayerNorm(const Scope& scope, int64_t width, double epsilon)
    : state_(holding<State>(ops::LayerNorm{
          .weight = scope.weight("weight", {width}), .bias = scope.weight("bias", {width}), .epsilon = epsilon})) {}

Tensor LayerNorm::operator()(const Tensor& x) const { return run_on(x, state_->op); }

struct RmsNorm::State {
  ops::RmsNorm op;
};

RmsNorm::RmsNorm(const Scope& scope, int64_t width, double epsilon)
    : state_(holding<State>(ops::RmsNorm{.weight = scope.weight("weight", {width}), .epsilon = epsilon})) {}

Tensor RmsNorm::operator()(const Tensor& x) const { return run_on(x, state_->op); }

struct GroupNorm::State {
  ops::GroupNorm op;
};

GroupNorm::GroupNorm(const Scope& scope, int64_t groups, int64_t channels, double epsilon)
    : state_(holding<State>(ops::GroupNorm{.weight = scope.weight("weight", {channels}),
                                           .bias = scope.weight("bias", {channels}),
                                           .groups = groups,
                                           .epsilon = epsilon})) {}

Tensor GroupNorm::operator()(const Tensor& x) const { return run_on(x, state_->op); }

Tensor GroupNorm::then_silu(const Tensor& x) const {
  ops::GroupNorm op = state_->op;
  op.silu = true;
  return run_on(x, std::move(op));
}

struct Embedding::State {
  std::shared_ptr<WeightState> table;
};

Embedding::Embedding(const Scope& scope, int64_t entries, int64_t width) {
  scope.weight("weight", {entries, width});
  state_ = holding<State>(scope.state_->network->weights.back());
}

Tensor Embedding::operator()(const Tensor& ids) const {
  const Tensor table = Weight(state_->table).get();
  const Tensor own = ids.to(table.device());
  if (state_->table->new_rows.empty()) return at::embedding(table, own);
  // As a product, the new rows' gradients are summed in one order on every device.
  const Tensor rows = at::cat(state_->table->new_rows);
  const int64_t entries = table.size(0);
  const Tensor chosen = own.unsqueeze(-1).eq(at::arange(entries, entries + rows.size(0), own.options()));
  return at::where(own.ge(entries).unsqueeze(-1), chosen.to(at::kFloat).matmul(rows).to(table.scalar_type()),
                   at::embedding(table, own.clamp_max(entries - 1)));
}

WeightState& EmbeddingTable::of(const Embedding& embedding) { return *embedding.state_->table; }

}  // namespace gesso
