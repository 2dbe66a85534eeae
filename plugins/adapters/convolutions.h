#pragma once

#include "adapters.h"

/// What the kinds share that adapt convolutions too, as LyCORIS's do.
namespace adapters {

inline std::vector<Option> convolution_options() {
  return {{"conv_rank",
           OptionType::integer,
           "auto",
           "The rank on 3x3 convolutions (conv dim); auto is rank, and 0 leaves the resnets out",
           0,
           4096,
           {"auto"}},
          {"conv_alpha",
           OptionType::number,
           "auto",
           "Their alpha; auto is conv_rank, or without that alpha",
           1e-6,
           65504,
           {"auto"}}};
}

inline bool wants_convolutions(const Options& options) {
  const auto* rank = options.find<int64_t>("conv_rank");
  return rank == nullptr || *rank > 0;
}

/// With the rank and the alpha that are for this layer. A 1x1 convolution has a linear layer's.
inline Options options_for(const AdapterSite& site, Options options) {
  if (!site.window || site.window->size == 1) return options;
  if (const auto* rank = options.find<int64_t>("conv_rank")) {
    options.set("alpha", static_cast<double>(*rank));
    options.set("rank", *rank);
  }
  if (const auto* alpha = options.find<double>("conv_alpha")) options.set("alpha", *alpha);
  return options;
}

/// LyCORIS's Tucker form has a core [rank, rank, k, k] after a matrix [rank, channels]. This replaces that matrix by
/// the filters of both.
inline void fold_core(const AdapterSite& site, StoredUpdate& stored, const std::string& core_name,
                      const std::string& matrix_name) {
  const Tensor core = stored.take(core_name);
  if (!core.defined()) return;
  const Tensor matrix = stored.take(matrix_name);
  if (!site.window || !matrix.defined() || matrix.dim() != 2 || core.dim() != 2 ||
      core.size(1) != matrix.size(0) * site.window->size * site.window->size)
    stored.does_not_fit(site);
  stored.tensors[matrix_name] = matrix.t().matmul(core.view({core.size(0), matrix.size(0), -1})).flatten(1);
}

}  // namespace adapters
