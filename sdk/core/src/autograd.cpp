#include <gesso/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <utility>

#include "kept.h"
#include "kernel_call.h"

namespace gesso {
namespace {

using torch::autograd::AutogradContext;

bool takes_gradient(const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

struct Recorded : torch::CustomClassHolder {
  std::function<Tensors(const Backward&)> backward;
  std::vector<bool> wanted;
  std::map<size_t, Kept> remade;  ///< by their places among the saved tensors
  std::shared_ptr<Recipe> own_recipe;
  KernelCall call;
};

/// The node's edges go to the wanted inputs alone.
struct Node : torch::autograd::Function<Node> {
  static Tensors forward(AutogradContext* context, at::TensorList /*edges*/, const std::function<Forward()>* run,
                         const std::vector<bool>* wanted) {
    Forward result = (*run)();
    auto recorded = c10::make_intrusive<Recorded>();
    recorded->backward = std::move(result.backward);
    recorded->wanted = *wanted;
    recorded->call = KernelCall::current();
    for (size_t i = 0; i < result.saved.size(); ++i) {
      if (const Kept kept(result.saved[i]); kept.is_recipe()) {
        recorded->remade.emplace(i, kept);
        result.saved[i].reset();
      }
    }
    recorded->own_recipe = offer_recipe(result.outputs.at(0), std::move(result.remake));
    context->saved_data["recorded"] = c10::IValue::make_capsule(std::move(recorded));
    context->save_for_backward(std::move(result.saved));
    return result.outputs;
  }

  static Tensors backward(AutogradContext* context, Tensors gradients) {
    const auto recorded = c10::static_intrusive_pointer_cast<Recorded>(context->saved_data["recorded"].toCapsule());
    recorded->own_recipe.reset();
    Backward pass{
        .saved = context->get_saved_variables(), .gradients = std::move(gradients), .wanted = recorded->wanted};
    for (const auto& [place, kept] : std::exchange(recorded->remade, {})) pass.saved[place] = kept.get();
    const Tensors by_input = recorded->call.backward([&] { return recorded->backward(pass); });
    recorded->backward = nullptr;
    Tensors by_edge;
    for (size_t i = 0; i < recorded->wanted.size(); ++i) {
      if (recorded->wanted[i]) by_edge.push_back(by_input.at(i));
    }
    by_edge.resize(by_edge.size() + 2);  // `run` and `wanted` count as arguments
    return by_edge;
  }
};

}  // namespace

Tensors with_backward(const Tensors& inputs, const std::function<Forward()>& forward) {
  Tensors edges;
  std::vector<bool> wanted;
  for (const Tensor& input : inputs) {
    wanted.push_back(takes_gradient(input));
    if (wanted.back()) edges.push_back(input);
  }
  if (!at::GradMode::is_enabled() || edges.empty()) return forward().outputs;
  return Node::apply(at::TensorList(edges), &forward, &std::as_const(wanted));
}

}  // namespace gesso
