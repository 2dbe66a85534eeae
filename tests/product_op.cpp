// Gesso's CPU product as an op of PyTorch, for its test and for the benchmark's peer.

#include <torch/library.h>

#include "../plugins/compile/fused/cpu_product.h"

TORCH_LIBRARY(gesso, library) {
  library.def("suits_cpu_product", fused::suits_cpu_product);
  library.def("cpu_product", [](const at::Tensor& x, const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
    return fused::cpu_product(x, weight, bias.value_or(at::Tensor()));
  });
}
