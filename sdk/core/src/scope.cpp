#include <gesso/autograd.h>
#include <gesso/error.h>
#include <gesso/runtime/network.h>

namespace gesso {

namespace {

Stored on_device(const WeightState& weight) {
  if (weight.residence != nullptr) return weight.residence->fetch(weight);
  if (!weight.value.defined()) {
    fail("The weight ", weight.stored.front().name, " was used while its network is not loaded. ",
         "The family has given that network the wrong role.");
  }
  return {weight.value, weight.scales};
}

}  // namespace

Tensor Weight::get() const {
  if (!state_) return {};
  const auto fetch = [&] { return widened(on_device(*state_), state_->format, state_->compute_type); };
  if (state_->residence == nullptr) return fetch();
  return with_backward({state_->leaf}, [&] {
    return Forward{.outputs = {fetch().detach()}, .backward = [](const Backward& pass) { return pass.gradients; }};
  })[0];
}

std::pair<Tensor, Tensor> Weight::eight_bit() const {
  if (state_->format != Format::int8 && state_->format != Format::fp8) return {};
  const Stored stored = on_device(*state_);
  return {stored.values, stored.scales};
}

const Shape& Weight::shape() const { return state_->shape; }

at::ScalarType Weight::type() const { return state_->compute_type; }

bool Weight::trainable() const { return state_ && state_->leaf.defined(); }

Scope Scope::operator/(const std::string& name) const {
  Scope child = *this;
  child.path_ += path_.empty() || name.empty() ? name : "." + name;
  return child;
}

Weight Scope::weight(const std::string& name, Shape shape) const { return declare(name, std::move(shape), false); }

Weight Scope::buffer(const std::string& name, Shape shape) const { return declare(name, std::move(shape), true); }

Weight Scope::declare(const std::string& name, Shape shape, bool is_buffer) const {
  auto state = std::make_shared<WeightState>();
  state->is_buffer = is_buffer;
  state->stored = {{.name = (*this / name).path_, .shape = shape}};
  state->shape = std::move(shape);
  return declare(std::move(state));
}

Weight Scope::declare(std::shared_ptr<WeightState> state) const {
  network_->weights.push_back(state);
  for (const auto& block : enclosing_) block->weights.push_back(state);
  return Weight(std::move(state));
}

Block Scope::declare_block(const std::string& class_name, const std::function<BlockBody(const Scope&)>& build) const {
  auto block = std::make_shared<BlockState>();
  block->path = path_;
  block->class_name = class_name;
  network_->blocks.push_back(block);

  Scope inside = *this;
  inside.enclosing_.push_back(block);
  block->body = build(inside);
  return Block(std::move(block));
}

}  // namespace gesso
