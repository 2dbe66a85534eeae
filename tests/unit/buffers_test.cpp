// What ops hand each other beside their results: places for gradients, residual links, and results that a block keeps.

#include <gesso/autograd.h>
#include <gesso/runtime/ample_memory.h>
#include <gesso/runtime/meta_trace.h>
#include <gesso/runtime/network.h>
#include <gesso/runtime/op_table.h>
#include <torch/csrc/autograd/autograd.h>

#include "support.h"

using namespace gesso;

namespace {

Tensor random(const Shape& shape) { return at::randn(shape, at::device(test::device().get())); }

Weight frozen(const Tensor& value) {
  return Weight(std::make_shared<WeightState>(WeightState{.shape = value.sizes().vec(), .value = value}));
}

/// The gradient of `x` with the fused kernels, against plain ATen's.
void check_gradient(const Tensor& x, const std::function<Tensor(const Tensor&)>& compute) {
  const auto gradient = [&](const std::string& strategy) {
    const ActiveKernels active(test::kernels_of(strategy));
    const Tensor leaf = x.detach().requires_grad_();
    return torch::autograd::grad({compute(leaf * 1).square().sum()}, {leaf})[0];
  };
  CHECK(test::relative_error(gradient("fused"), gradient("eager")) < 1e-5);
}

Tensor activated(const Tensor& x) { return ops::activate(x, ops::Activation::silu); }

}  // namespace

TEST_SUITE_BEGIN("ops");

TEST_CASE("a split's gradient is ATen's, whether its parts are used once, twice, never or through another split") {
  const ActiveKernels active(test::kernels_of("fused"));
  const Tensor x = random({2, 5, 48}).requires_grad_();
  const auto gradient = [&](const std::function<Tensors(const Tensor&, const Shape&, int64_t)>& split) {
    const Tensors parts = split(x, {8, 8, 8, 8, 16}, -1);
    const Tensors halves = split(parts[4], {2, 3}, 1);
    const Tensor sum = activated(parts[0]) + activated(parts[1]) * activated(parts[1]) + activated(parts[2]) * parts[2];
    return torch::autograd::grad({sum.square().sum() + activated(halves[0]).sum() + halves[1].sin().sum()}, {x})[0];
  };
  const auto plain = [](const Tensor& whole, const Shape& sizes, int64_t axis) {
    return whole.split_with_sizes(sizes, axis);
  };
  CHECK(test::relative_error(gradient(ops::split), gradient(plain)) < 1e-6);
}

TEST_CASE("a part has room for one kernel, also through a view") {
  const Tensors parts = ops::chunk(random({1, 3, 32}).requires_grad_(), 2, -1);
  const Tensor first = GradientRoom(parts[0]).take();
  const Tensor second = GradientRoom(ops::split_heads(parts[1], 2)).take();
  CHECK(second.is_alias_of(first));
  CHECK(second.sizes() == at::IntArrayRef{1, 3, 2, 8});
  CHECK(second.storage_offset() == 16);
  CHECK_FALSE(GradientRoom(parts[0]).take().defined());
}

TEST_CASE("a residual's gradient reaches its input whatever became of the norm") {
  const Tensor shift = random({2, 24});
  const auto norm = [&](const Tensor& x) { return ops::norm_modulate(x, shift, shift); };
  const Tensor x = random({2, 5, 24});
  check_gradient(x, [&](const Tensor& own) { return ops::residual(own, activated(norm(own))); });
  check_gradient(x, [&](const Tensor& own) {
    const Tensor unused = norm(own);
    return ops::residual(own, activated(own));
  });
  check_gradient(x, [&](const Tensor& own) {
    const Tensor normed = norm(own);
    return ops::residual(own, normed) * ops::gated_residual(own, shift, activated(normed));
  });
  check_gradient(x, [&](const Tensor& own) { return ops::residual(own, norm(own.sin())); });
}

TEST_CASE("spare columns go to one caller, and only while memory is ample") {
  const Tensor x = random({2, 3, 8});
  CHECK_FALSE(claim_spare_columns(empty_with_spare_columns(x), 8).defined());
  const AmpleMemory ample(16);
  const Tensor y = empty_with_spare_columns(x).copy_(x);
  CHECK_FALSE(claim_spare_columns(y, 24).defined());
  CHECK_FALSE(claim_spare_columns(y[0], 8).defined());
  claim_spare_columns(y, 16).narrow(1, 8, 16).fill_(NAN);
  CHECK(y.equal(x));
  CHECK_FALSE(claim_spare_columns(y, 8).defined());
}

TEST_CASE("a selective block repeats only its widening products, and anything that was changed in place") {
  const ActiveKernels active(test::kernels_of("fused"));
  const auto block_on = [](at::Device device, bool changes) {
    at::manual_seed(0);
    const Weight up = frozen(at::randn({96, 16}).to(device));
    const Weight down = frozen(at::randn({16, 32}).to(device));
    const auto body = [=](const Tensors& inputs) {
      Tensors qkv = ops::chunk(ops::run(ops::Linear{.x = inputs[0] / 4, .weight = up}), 3, -1);
      for (Tensor& part : qkv) part = ops::split_heads(part, 4);
      const Tensor y = ops::run(ops::Linear{.x = ops::attention(qkv[0], qkv[1], qkv[2]), .weight = down});
      return Tensors{(changes ? y.mul_(2) : y).sin()};
    };
    return std::make_shared<BlockState>(BlockState{.body = body});
  };
  const auto gradient = [](const std::shared_ptr<BlockState>& block, const Tensor& x, bool checkpointed) {
    block->checkpointed = block->selective = checkpointed;
    const Tensor leaf = x.detach().requires_grad_();
    return torch::autograd::grad({Block(block)({leaf})[0].sum()}, {leaf})[0];
  };
  for (const bool changes : {false, true}) {
    const auto block = block_on(test::device().get(), changes);
    const Tensor x = random({1, 40, 16});
    CHECK(test::relative_error(gradient(block, x, true), gradient(block, x, false)) < 1e-6);

    const auto flops = [&](bool checkpointed) {
      const MetaTrace trace;
      gradient(block_on(at::kMeta, changes), at::empty({1, 40, 16}, at::kMeta), checkpointed);
      return trace.flops();
    };
    CHECK(flops(true) - flops(false) == 2 * 40 * 16 * (changes ? 96 + 32 : 96));
  }
}

TEST_SUITE_END();
