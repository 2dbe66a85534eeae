#include <gesso/autograd.h>
#include <gesso/runtime/network.h>
#include <torch/csrc/autograd/autograd.h>

#include "kept.h"

namespace gesso {
namespace {

Tensors trainable_tensors(const BlockState& block) {
  Tensors found;
  const auto consider = [&](const Tensor& tensor) {
    if (tensor.defined() && tensor.requires_grad()) found.push_back(tensor);
  };
  for (const auto& weight : block.weights) consider(weight->leaf);
  for (const auto& linear : block.linears) {
    if (!linear->adapter) continue;
    for (const auto& [name, tensor] : linear->adapter->tensors()) consider(tensor);
  }
  return found;
}

/// Runs the body again with autograd on, and returns the gradients of its inputs and then of its trainable tensors.
Tensors rerun_and_differentiate(const BlockState& block, const Backward& pass) {
  Tensors inputs;
  for (size_t i = 0; i < pass.saved.size(); ++i) {
    inputs.push_back(pass.saved[i].defined() ? pass.saved[i].detach().requires_grad_(pass.wanted[i]) : Tensor());
  }
  const at::AutoGradMode recording(true);
  const NoRecipes short_lived;
  const Tensors outputs = block.body(inputs);

  Tensors roots;
  Tensors seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].requires_grad()) continue;
    roots.push_back(outputs[i]);
    seeds.push_back(pass.gradients[i]);
  }
  Tensors leaves;
  std::ranges::copy_if(inputs, std::back_inserter(leaves),
                       [](const Tensor& x) { return x.defined() && x.requires_grad(); });
  std::ranges::copy(trainable_tensors(block), std::back_inserter(leaves));

  Tensors gradients(pass.wanted.size());
  if (roots.empty()) return gradients;
  const Tensors found = torch::autograd::grad(roots, leaves, seeds, false, false, /*allow_unused=*/true);
  auto next = found.begin();
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (pass.wanted[i]) gradients[i] = *next++;
  }
  return gradients;
}

/// Small inputs are mostly shared with other blocks, so moving them would free nothing.
std::map<size_t, std::function<Tensor()>> offload_large(const BlockState& block, Tensors& saved) {
  std::map<size_t, std::function<Tensor()>> offloaded;
  if (!block.offload) return offloaded;
  const auto size = [](const Tensor& x) { return x.defined() ? x.numel() : 0; };
  const int64_t largest = size(std::ranges::max(saved, {}, size));
  for (size_t i = 0; i < saved.size(); ++i) {
    if (4 * size(saved[i]) > largest) offloaded[i] = block.offload(std::exchange(saved[i], {}));
  }
  return offloaded;
}

}  // namespace

Tensors Block::operator()(const Tensors& inputs) const {
  if (!state_->checkpointed || !at::GradMode::is_enabled()) return state_->body(inputs);

  // Under an adapter the first block's inputs take no gradient, so the node must depend on what is trained as well.
  Tensors dependencies = inputs;
  std::ranges::copy(trainable_tensors(*state_), std::back_inserter(dependencies));
  return with_backward(dependencies, [&] {
    Forward forward{.outputs = state_->body(inputs), .saved = inputs};
    forward.backward = [block = state_, offloaded = offload_large(*state_, forward.saved)](Backward pass) {
      for (const auto& [place, give_back] : offloaded) pass.saved[place] = give_back();
      return rerun_and_differentiate(*block, pass);
    };
    return forward;
  });
}

}  // namespace gesso
