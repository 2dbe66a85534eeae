#pragma once

#include <optional>
#include <string_view>

namespace gesso {

/// A text file from under share/, such as "web/index.html". They are compiled into the program.
std::optional<std::string_view> embedded_file(std::string_view name);

}  // namespace gesso
