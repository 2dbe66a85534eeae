#pragma once

#include <gesso/tensor.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

namespace gesso {

/// Calls `arrived` each time that backward has added to the leaf's gradient. It may be on another thread.
inline void on_gradient(const Tensor& leaf, std::function<void()> arrived) {
  struct Hook final : torch::autograd::PostAccumulateGradHook {
    explicit Hook(std::function<void()> call) : call(std::move(call)) {}
    void operator()(const Tensor& /*leaf*/) override { call(); }
    std::function<void()> call;
  };
  torch::autograd::impl::set_post_acc_grad_hooks(leaf, std::make_unique<Hook>(std::move(arrived)));
}

}  // namespace gesso
