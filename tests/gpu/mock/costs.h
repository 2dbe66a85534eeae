#pragma once

#include "cuda_only_ops.h"
#include "mock.h"

namespace mock {

/// Of an ATen op that reads each of its `arguments` once, and writes each of its `results`.
std::vector<Cost> costs_of(const std::string& name, const Call& call, const gesso::Tensors& arguments,
                           const gesso::Tensors& results);

}  // namespace mock
