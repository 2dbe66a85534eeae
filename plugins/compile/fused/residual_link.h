#pragma once

#include <gesso/tensor.h>

#include <memory>

/// In x + f(norm(x)), autograd would add up the two gradients of x in a pass of its own. Here the sum's backward hands
/// its share to the norm's, which comes later and writes that gradient anyway.
namespace fused {

struct ResidualLink {
  gesso::Tensor gradient;
};

/// After a norm has been recorded, with x as its first input. Its backward must hold the link, and add what is in it.
void offer_link(const gesso::Tensor& x, const gesso::Tensor& normed, const std::shared_ptr<ResidualLink>& link);

/// The link of a norm of `x` that `branch` depends on. Null if there is none, or it has been claimed.
std::shared_ptr<ResidualLink> claim_link(const gesso::Tensor& x, const gesso::Tensor& branch);

}  // namespace fused
