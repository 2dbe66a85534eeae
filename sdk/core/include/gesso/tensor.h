#pragma once

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <map>
#include <string>
#include <vector>

namespace gesso {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using TensorMap = std::map<std::string, Tensor>;
using Shape = std::vector<int64_t>;

}  // namespace gesso
