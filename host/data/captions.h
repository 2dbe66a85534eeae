#pragma once

#include "config/config.h"

namespace gesso {

/// One of the forms that the rules give a caption. It is a pure function of its arguments.
std::string caption_variant(const std::string& caption, const CaptionRules& rules, int64_t variant);

}  // namespace gesso
