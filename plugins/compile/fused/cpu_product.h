#pragma once

#include <ATen/core/Tensor.h>

/// A layer's product on a CPU with AVX2. With a few hundred tokens, the libraries reach as little as half of the
/// machine's rate. This reads the weight once, either way round, ahead of the arithmetic.
/// Its sums do not depend on the number of threads or of tokens.
namespace fused {

/// It takes fp32 matrices with whole vectors in their rows, and enough tokens to cover the wait for the weight.
bool suits_cpu_product(const at::Tensor& x, const at::Tensor& weight);

/// As at::linear.
at::Tensor cpu_product(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

}  // namespace fused
