#pragma once

#include "conformance/suite.h"

namespace gesso::conformance {

/// Its options, and then the checks of its kind, under their defaults.
void check_component(Suite& suite, const std::string& kind, const std::string& name);

void check_family(Suite& suite, const std::string& name);
void check_adapter(Suite& suite, const std::string& name);
void check_objective(Suite& suite, const std::string& name);
void check_optimizer(Suite& suite, const std::string& name);
void check_scheduler(Suite& suite, const std::string& name);
void check_strategy(Suite& suite, const std::string& name);

}  // namespace gesso::conformance
