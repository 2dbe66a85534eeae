#pragma once

#include "model/opened_model.h"

namespace gesso {

inline bool is_quantized_in(const WeightState& weight, Format format) {
  return weight.is_block_matrix && can_quantize(weight.shape, format);
}

/// A network's block matrices in that format, as views of a mapped file in the cache, by their first declared names.
/// The file is made, a tensor at a time, if it is missing or damaged.
std::map<std::string, Stored> open_quantized(const OpenedModel& opened, const Network& network, Format format,
                                             const fs::path& cache_folder);

/// As in `memory.quantize`, both ways.
Format format_named(const std::string& name);
std::string name_of(Format format);

}  // namespace gesso
