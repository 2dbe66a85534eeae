#pragma once

#include <functional>
#include <string>

namespace gesso {

/// Calls `work` for each number below `count`, on all cores. If that is slow, it shows progress under `label`, and
/// calls `remember` now and then and at the end, while no work runs. A stop signal ends it, after that last call.
void work_in_parallel(const std::string& label, size_t count, const std::function<void(size_t)>& work,
                      const std::function<void()>& remember);

}  // namespace gesso
