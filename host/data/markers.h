#pragma once

#include <cstdint>
#include <string>
#include <string_view>

/// ai-toolkit's [trigger] and [name], which stand for the trigger in a caption.
namespace gesso {

int64_t count_markers(std::string_view caption);

/// Without a trigger, each marker goes, with the space and the comma that it would leave.
std::string with_markers_filled(std::string_view caption, const std::string& trigger);

}  // namespace gesso
