#pragma once

#include <gesso/adapter.h>

namespace adapters {

using namespace gesso;

std::unique_ptr<AdapterKind> lora();
std::unique_ptr<AdapterKind> dora();
std::unique_ptr<AdapterKind> lokr();

/// As a fresh linear layer is: uniform within 1 / sqrt(columns).
inline Tensor random_matrix(int64_t rows, int64_t columns, const AdapterKind::Uniform& uniform) {
  return uniform({rows, columns}, 1 / std::sqrt(static_cast<double>(columns)));
}

inline Tensor alpha_tensor(const RankAndScale& update) {
  return at::scalar_tensor(update.scale * static_cast<double>(update.rank));
}

/// alpha / rank, if the file has an alpha.
inline std::optional<double> take_scale(StoredUpdate& stored, int64_t rank) {
  const Tensor alpha = stored.take("alpha");
  if (!alpha.defined()) return std::nullopt;
  if (alpha.numel() != 1 || !std::isfinite(alpha.item<double>()))
    fail(stored.name, " has an alpha that is not one finite number. The file is damaged.");
  return alpha.item<double>() / static_cast<double>(rank);
}

/// 0 if there is no such matrix.
inline int64_t rows_of(const TensorMap& tensors, const std::string& name) {
  const auto entry = tensors.find(name);
  return entry != tensors.end() && entry->second.dim() > 0 ? entry->second.size(0) : 0;
}

}  // namespace adapters
