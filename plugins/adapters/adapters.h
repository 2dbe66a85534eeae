#pragma once

#include <gesso/adapter.h>

namespace adapters {

using namespace gesso;

std::unique_ptr<AdapterKind> lora();
std::unique_ptr<AdapterKind> dora();
std::unique_ptr<AdapterKind> lokr();
std::unique_ptr<AdapterKind> locon();
std::unique_ptr<AdapterKind> loha();
std::unique_ptr<AdapterKind> custom_diffusion();
std::unique_ptr<AdapterKind> controlnet();
std::unique_ptr<AdapterKind> t2i_adapter();

/// The layer's input under other filters, given as a matrix.
inline Tensor convolved(const ops::Convolution& layer, const Tensor& filters) {
  const int64_t size = layer.weight.shape()[2];
  const Tensor weight = filters.to(layer.x.scalar_type()).view({filters.size(0), -1, size, size});
  return at::conv2d(layer.x, weight, {}, layer.stride, layer.padding);
}

/// A matrix for some of a layer's rows, with zeros for the others.
inline Tensor on_all_rows(const Tensor& part, const RowSpan& rows, const AdapterSite& site) {
  return at::constant_pad_nd(part, {0, 0, rows.first, site.out - rows.first - rows.count});
}

/// As a fresh linear layer is: uniform within 1 / sqrt(columns).
inline Tensor random_matrix(int64_t rows, int64_t columns, const AdapterKind::Uniform& uniform) {
  return uniform({rows, columns}, 1 / std::sqrt(static_cast<double>(columns)));
}

inline std::map<std::string, std::string> lycoris_metadata(const std::string& algorithm) {
  return {{"ss_network_module", "lycoris.kohya"}, {"ss_network_args", concat(R"({"algo": ")", algorithm, R"("})")}};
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
