#pragma once

#include <string_view>

namespace gesso {

/// An extension of a `Model` whose files or options decide what its denoiser predicts. The plan shows it. It is a
/// `const char*` that says where that came from, such as "the file's v_pred tensor". Since SDK 1.1.
inline constexpr std::string_view prediction_origin = "gesso.prediction_origin/1";

}  // namespace gesso
