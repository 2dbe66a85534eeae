#include <gesso/autograd.h>
#include <gesso/runtime/network.h>
#include <torch/csrc/autograd/autograd.h>

#include "kept.h"
#include "kept_results.h"

namespace gesso {
namespace {

Tensors run_body(const BlockState& block, const Tensors& inputs, KeptResults* kept) {
  const KeptResults::InUse in_use(kept);
  return block.body(inputs);
}

int64_t size_of(const Tensor& x) { return x.defined() ? x.numel() : 0; }

/// Every checkpointed block keeps what is tiny beside its input, such as a modulation, whose weights backward then
/// does without.
int64_t most_kept_bytes(const BlockState& block, const Tensors& inputs) {
  constexpr int64_t input_values_for_a_byte = 32;
  if (block.selective) return std::numeric_limits<int64_t>::max();
  return inputs.empty() ? 0 : size_of(std::ranges::max(inputs, {}, size_of)) / input_values_for_a_byte;
}

Tensors trainable_tensors(const BlockState& block) {
  Tensors found;
  const auto consider = [&](const Tensor& tensor) {
    if (tensor.defined() && tensor.requires_grad()) found.push_back(tensor);
  };
  for (const auto& weight : block.weights) consider(weight->leaf);
  for (const auto& layer : block.layers) {
    if (!layer->adapter) continue;
    for (const auto& [name, tensor] : layer->adapter->tensors()) consider(tensor);
  }
  return found;
}

/// Runs the body again with autograd on, and returns the gradients of its inputs and then of its trainable tensors.
Tensors rerun_and_differentiate(const BlockState& block, const Backward& pass, KeptResults& kept) {
  Tensors inputs;
  for (size_t i = 0; i < pass.saved.size(); ++i) {
    inputs.push_back(pass.saved[i].defined() ? pass.saved[i].detach().requires_grad_(pass.wanted[i]) : Tensor());
  }
  const at::AutoGradMode recording(true);
  const NoRecipes short_lived;
  kept.start_second_run();
  const Tensors outputs = run_body(block, inputs, &kept);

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

/// The places of the inputs that wait on the host. Small ones are mostly shared with other blocks, so moving them would
/// free nothing.
std::vector<size_t> offloaded_places(const BlockState& block, const Tensors& inputs) {
  std::vector<size_t> places;
  for (size_t i = 0; i < inputs.size() && block.offload; ++i) {
    if (4 * size_of(inputs[i]) > size_of(std::ranges::max(inputs, {}, size_of))) places.push_back(i);
  }
  return places;
}

Forward first_run(const std::shared_ptr<BlockState>& block, const Tensors& inputs) {
  Forward forward{.saved = inputs};
  const std::vector<size_t> places = offloaded_places(*block, inputs);
  Tensors leaving;
  for (const size_t place : places) leaving.push_back(std::exchange(forward.saved[place], {}));
  const Offloaded offloaded = places.empty() ? Offloaded{[] {}, [] { return Tensors(); }} : block->offload(leaving);

  const auto kept = std::make_shared<KeptResults>(most_kept_bytes(*block, inputs));
  forward.outputs = run_body(*block, inputs, kept.get());
  offloaded.settle();
  forward.backward = [block, kept, places, give_back = offloaded.give_back](Backward pass) {
    for (size_t i = 0; Tensor & back : give_back()) pass.saved[places[i++]] = std::move(back);
    return rerun_and_differentiate(*block, pass, *kept);
  };
  return forward;
}

}  // namespace

Tensors Block::operator()(const Tensors& inputs) const {
  if (!state_->checkpointed || !at::GradMode::is_enabled()) return run_body(*state_, inputs, nullptr);

  // Under an adapter the first block's inputs take no gradient, so the node must depend on what is trained as well.
  Tensors dependencies = inputs;
  std::ranges::copy(trainable_tensors(*state_), std::back_inserter(dependencies));
  return with_backward(dependencies, [&] { return first_run(state_, inputs); });
}

}  // namespace gesso
