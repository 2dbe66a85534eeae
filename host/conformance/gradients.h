#pragma once

#include "conformance/miniature.h"

/// Checks of a whole run, for each kind of component that takes part in its gradients.
namespace gesso::conformance {

/// That the gradients under these settings are finite, and the same under each way to save memory. `whose` starts the
/// claims. Returns whether there are any.
bool check_gradients(Suite& suite, Miniature& miniature, const Json& settings, const std::string& whose);

void check_two_ranks(Suite& suite, Miniature& miniature, const Json& settings);

/// `key` is the setting that takes an export.
void require_exports_load(Miniature& miniature, const Json& settings, const std::string& key);

}  // namespace gesso::conformance
