#pragma once

#include <gesso/family.h>

namespace flux {

std::unique_ptr<gesso::Family> flux1_family();
std::unique_ptr<gesso::Family> flux2_family();

}  // namespace flux
