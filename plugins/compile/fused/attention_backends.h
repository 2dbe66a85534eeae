#pragma once

#include <gesso/ops.h>

namespace fused {

/// Attention's arguments as the libraries take them: q, k and v are [B, H, T, D], with equally many heads.
struct Heads {
  gesso::Tensor q, k, v, mask;
  bool causal = false;
  std::optional<double> scale;
};

struct AttentionBackend {
  std::string name;
  bool (*takes)(const Heads& heads);
  /// The output, and then whatever else backward needs.
  gesso::Tensors (*forward)(const Heads& heads);
  /// The gradients of q, k and v.
  gesso::Tensors (*backward)(const Heads& heads, const gesso::Tensors& from_forward, const gesso::Tensor& gradient);
};

/// The best first. The last takes everything, and needs only matrix products.
std::vector<AttentionBackend> attention_backends(at::DeviceType device);

}  // namespace fused
