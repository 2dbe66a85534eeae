#pragma once

#include <gesso/family.h>

namespace flux {

std::unique_ptr<gesso::Family> flux1_family();

}  // namespace flux
