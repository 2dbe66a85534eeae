#pragma once

#include "plan/plan.h"

/// The plan's memory and disk, as JSON and from that for people.
namespace gesso {

Json memory_json(const Plan& plan, const Pipeline& pipeline);

std::string memory_text(const Json& plan);
std::string levers_text(const Json& plan);
std::string disk_text(const Json& plan);

}  // namespace gesso
