#pragma once

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <array>
#include <map>
#include <string>
#include <vector>

namespace gesso {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using TensorMap = std::map<std::string, Tensor>;
using Shape = std::vector<int64_t>;

/// The first few of a list, for structured bindings.
template <size_t count>
std::array<Tensor, count> unpack(const Tensors& tensors) {
  std::array<Tensor, count> result;
  for (size_t i = 0; i < count; ++i) result[i] = tensors.at(i);
  return result;
}

}  // namespace gesso
