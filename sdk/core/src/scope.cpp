#include <gesso/error.h>
#include <gesso/runtime/network.h>

namespace gesso {
namespace {

/// Counts that are each within their limit may still multiply. The largest real networks have a tenth of these.
constexpr size_t most_blocks = 2048;
constexpr size_t most_weights = 32768;

}  // namespace

Scope Scope::operator/(const std::string& name) const {
  if (const Network& network = *state_->network;
      network.blocks.size() > most_blocks || network.weights.size() > most_weights) {
    fail(network.spec.folder, "/config.json asks for more than the limit of ", most_blocks, " blocks and ",
         most_weights, " weights, which is reached at ", state_->path_of(name), ". Check its counts of layers.");
  }
  auto child = std::make_shared<ScopeState>(*state_);
  child->path = state_->path_of(name);
  return Scope(std::move(child));
}

Scope Scope::unused() const {
  auto same = std::make_shared<ScopeState>(*state_);
  same->unused = true;
  state_->network->unused.push_back(state_->path);
  return Scope(std::move(same));
}

Weight Scope::weight(const std::string& name, const Shape& shape) const {
  return state_->declare({.stored = {{state_->path_of(name), shape}}, .shape = shape});
}

Weight Scope::buffer(const std::string& name, const Shape& shape) const {
  return state_->declare({.stored = {{state_->path_of(name), shape}}, .shape = shape, .is_buffer = true});
}

Block Scope::declare_block(const std::string& class_name, const std::function<BlockBody(const Scope&)>& build) const {
  auto block = std::make_shared<BlockState>(BlockState{.path = state_->path, .class_name = class_name});
  state_->network->blocks.push_back(block);

  auto inside = std::make_shared<ScopeState>(*state_);
  inside->enclosing.push_back(block);
  block->body = build(Scope(std::move(inside)));
  return Block(std::move(block));
}

}  // namespace gesso
