// The gradient of a split tensor is one buffer, which its parts' consumers fill.

#include <ATen/TensorUtils.h>
#include <gesso/buffers.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

namespace gesso {
namespace {

using torch::autograd::AutogradContext;

struct Whole : torch::CustomClassHolder {
  Shape shape, sizes;
  int64_t axis = 0;
  at::TensorOptions options;
  GradientRoom outer;
  std::vector<bool> claimed;
  Tensor gradient;  ///< from the first part's backward to its own

  Tensor part(size_t index) {
    if (!gradient.defined()) gradient = outer.take();
    if (!gradient.defined()) gradient = at::empty(shape, options);
    const auto before = sizes.begin() + static_cast<int64_t>(index);
    return gradient.narrow(axis, std::reduce(sizes.begin(), before), sizes[index]);
  }
};

c10::intrusive_ptr<Whole> whole_of(AutogradContext& context) {
  return c10::static_intrusive_pointer_cast<Whole>(context.saved_data["whole"].toCapsule());
}

struct Split : torch::autograd::Function<Split> {
  static Tensors forward(AutogradContext* context, const Tensor& x, const c10::intrusive_ptr<Whole>& whole) {
    context->saved_data["whole"] = c10::IValue::make_capsule(whole);
    Tensors parts = x.split_with_sizes(whole->sizes, whole->axis);
    for (Tensor& part : parts) part = part.detach();
    return parts;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const auto whole = whole_of(*context);
    if (!whole->gradient.defined()) return {at::cat(gradients, whole->axis), {}};
    for (size_t i = 0; i < gradients.size(); ++i) {
      const Tensor place = whole->part(i);
      if (!gradients[i].is_alias_of(place) || gradients[i].storage_offset() != place.storage_offset())
        place.copy_(gradients[i]);
    }
    return {std::exchange(whole->gradient, {}), {}};
  }
};

}  // namespace

Tensors ops::split(const Tensor& x, const Shape& sizes, int64_t axis) {
  if (!at::GradMode::is_enabled() || !x.requires_grad()) return x.split_with_sizes(sizes, axis);
  const auto whole = c10::make_intrusive<Whole>();
  whole->shape = x.sizes().vec();
  whole->sizes = sizes;
  whole->axis = axis;
  whole->options = x.options();
  whole->outer = GradientRoom(x);
  whole->claimed.resize(sizes.size());
  return Split::apply(x, whole);
}

struct GradientRoom::Claim {
  c10::intrusive_ptr<Whole> whole;
  size_t index;
  Shape shape;
};

GradientRoom::GradientRoom(const Tensor& x) {
  if (!at::GradMode::is_enabled() || !x.defined() || !x.requires_grad()) return;
  torch::autograd::Edge edge(x.grad_fn(), x.output_nr());
  while (edge.function && edge.function->name() == "ViewBackward0")
    edge = torch::autograd::Edge(edge.function->next_edge(0));
  auto* node = dynamic_cast<torch::autograd::CppNode<Split>*>(edge.function.get());
  if (node == nullptr) return;
  const auto whole = whole_of(node->ctx_);
  if (whole->claimed[edge.input_nr]) return;
  whole->claimed[edge.input_nr] = true;
  claim_ = std::make_shared<const Claim>(Claim{whole, edge.input_nr, x.sizes().vec()});
}

Tensor GradientRoom::take() const {
  if (!claim_) return {};
  const Tensor part = claim_->whole->part(claim_->index);
  const auto strides = at::detail::computeStride(part.sizes(), part.strides(), at::IntArrayRef(claim_->shape));
  return strides && strides->back() == 1 ? part.view(claim_->shape) : Tensor();
}

}  // namespace gesso
