#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <map>
#include <string>

namespace gesso {

/// The numbers that steps leave behind, which a checkpoint saves.
struct Counters {
  int64_t applied = 0, skipped = 0;
  int64_t skipped_in_a_row = 0;
  bool moved = false;  ///< whether any step has had a gradient and changed the weights
  /// In fp16 the loss is multiplied by this, so that small gradients do not round to zero.
  double loss_scale = 65536;
  int64_t updates_at_scale = 0;
  std::map<std::string, double> optimizer;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Counters, applied, skipped, skipped_in_a_row, moved, loss_scale, updates_at_scale,
                                   optimizer)

}  // namespace gesso
