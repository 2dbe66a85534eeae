#pragma once

#include "config/config.h"

namespace gesso {

struct ModelInfo;

/// The rate that suits the optimizer, the family and what is trained. Nothing if the optimizer finds its own.
std::optional<double> usual_rate(const Config& config);

/// Of settings that are allowed, but are seldom what the user wants.
void warn_of_poor_choices(const Config& config, const ModelInfo& info);

}  // namespace gesso
