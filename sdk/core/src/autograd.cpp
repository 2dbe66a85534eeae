#include <gesso/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <utility>

namespace gesso {
namespace {

using torch::autograd::AutogradContext;

bool takes_gradient(const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

struct Recorded : torch::CustomClassHolder {
  std::function<Tensors(const Backward&)> backward;
  std::vector<bool> wanted;
};

/// The node's edges go to the wanted inputs alone.
struct Node : torch::autograd::Function<Node> {
  static Tensors forward(AutogradContext* context, at::TensorList /*edges*/, const std::function<Forward()>* run,
                         const std::vector<bool>* wanted) {
    Forward result = (*run)();
    auto recorded = c10::make_intrusive<Recorded>();
    recorded->backward = std::move(result.backward);
    recorded->wanted = *wanted;
    context->saved_data["recorded"] = c10::IValue::make_capsule(std::move(recorded));
    context->save_for_backward(std::move(result.saved));
    return result.outputs;
  }

  static Tensors backward(AutogradContext* context, Tensors gradients) {
    const auto recorded = c10::static_intrusive_pointer_cast<Recorded>(context->saved_data["recorded"].toCapsule());
    const Tensors by_input = recorded->backward(
        {.saved = context->get_saved_variables(), .gradients = std::move(gradients), .wanted = recorded->wanted});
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
