#pragma once

#include <gesso/ops.h>
#include <gesso/strategy.h>

namespace fused {

/// Attention's arguments as the libraries take them: q, k and v are [B, H, T, D], with equally many heads.
struct Heads {
  gesso::Tensor q, k, v, mask;
  bool causal = false;
  std::optional<double> scale;
};

inline bool is_for_keys(const gesso::Tensor& mask) { return mask.dim() == 4 && mask.size(2) == 1; }

struct AttentionBackend {
  std::string name;
  bool (*takes)(const Heads& heads);
  /// The output, and then whatever else backward needs.
  gesso::Tensors (*forward)(const Heads& heads);
  /// The gradients of q, k and v.
  gesso::Tensors (*backward)(const Heads& heads, const gesso::Tensors& from_forward, const gesso::Tensor& gradient);
};

/// It takes everything, and needs only matrix products.
const AttentionBackend& chunked_attention();

/// Why the back end that `compile.attention` calls so cannot run there. Empty if it can.
std::string attention_obstacle(const std::string& choice, const gesso::Platform& platform);

/// Those that suit the platform, the chosen or the best first. The last is the chunked one.
std::vector<AttentionBackend> attention_backends(const std::string& choice, const gesso::Platform& platform);

}  // namespace fused
