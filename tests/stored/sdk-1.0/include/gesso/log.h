#pragma once

#include <gesso/api.h>

#include <string_view>

/// Lines for standard error and the run's train.log. Any thread may call these.
namespace gesso::log {

GESSO_API void info(std::string_view line);
/// One that repeats the last is left out.
GESSO_API void warn(std::string_view line);

}  // namespace gesso::log
