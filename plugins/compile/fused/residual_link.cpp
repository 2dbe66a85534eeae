#include "residual_link.h"

#include <torch/csrc/autograd/function.h>

#include <set>

namespace fused {

using gesso::Tensor;
using torch::autograd::Node;

namespace {

thread_local std::map<const Node*, std::weak_ptr<ResidualLink>> offered;

}  // namespace

void offer_link(const Tensor& x, const Tensor& normed, const std::shared_ptr<ResidualLink>& link) {
  if (!x.requires_grad() || !normed.grad_fn()) return;
  std::erase_if(offered, [](const auto& entry) { return entry.second.expired(); });
  offered[normed.grad_fn().get()] = link;
}

std::shared_ptr<ResidualLink> claim_link(const Tensor& x, const Tensor& branch) {
  if (!at::GradMode::is_enabled() || !x.requires_grad() || !branch.grad_fn()) return nullptr;
  const torch::autograd::Edge to_x = torch::autograd::impl::gradient_edge(x);
  const uint64_t oldest = x.grad_fn() ? x.grad_fn()->sequence_nr() : 0;
  std::vector<const Node*> left{branch.grad_fn().get()};
  std::set<const Node*> seen;
  while (!left.empty()) {
    const Node* node = left.back();
    left.pop_back();
    if (node == nullptr || node->sequence_nr() < oldest || !seen.insert(node).second) continue;
    if (offered.contains(node) && node->num_outputs() > 0 && node->next_edge(0) == to_x)
      return offered.extract(node).mapped().lock();
    for (const torch::autograd::Edge& edge : node->next_edges()) left.push_back(edge.function.get());
  }
  return nullptr;
}

}  // namespace fused
