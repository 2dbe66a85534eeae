#include "data/markers.h"

namespace gesso {
namespace {

/// The length of the marker that the text starts with, or 0.
size_t marker_length(std::string_view text) {
  for (const std::string_view marker : {"[trigger]", "[name]"}) {
    if (text.starts_with(marker)) return marker.size();
  }
  return 0;
}

void close_gap(std::string& before, std::string_view& after) {
  const auto drop_last = [&](const char* letters) { before.erase(before.find_last_not_of(letters) + 1); };
  if (after.empty() || after.starts_with('\n') || after.starts_with(',')) {
    drop_last(", ");
  } else if (after.starts_with(' ') || after.starts_with('.')) {
    drop_last(" ");
  }
  if (!before.empty() && !before.ends_with('\n')) return;
  while (after.starts_with(',') || after.starts_with(' ')) after.remove_prefix(1);
}

}  // namespace

int64_t count_markers(std::string_view caption) {
  int64_t count = 0;
  for (size_t at = caption.find('['); at != std::string_view::npos; at = caption.find('[', at + 1))
    count += marker_length(caption.substr(at)) > 0 ? 1 : 0;
  return count;
}

std::string with_markers_filled(std::string_view caption, const std::string& trigger) {
  std::string result;
  for (size_t at = caption.find('['); at != std::string_view::npos; at = caption.find('[')) {
    const size_t length = marker_length(caption.substr(at));
    result.append(caption.substr(0, at)).append(length > 0 ? trigger : "[");
    caption.remove_prefix(at + (length > 0 ? length : 1));
    if (length > 0 && trigger.empty()) close_gap(result, caption);
  }
  return result.append(caption);
}

}  // namespace gesso
