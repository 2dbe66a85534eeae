#pragma once

#include <gesso/api.h>

#include <string_view>

/// What a run's summary says of the fast ways of doing its work. The host reports a strategy's kernels by itself. Any
/// thread may call these, any number of times. Since SDK 1.1.
namespace gesso::fast_path {

/// As in ("fused kernel", "the optimizer").
GESSO_API void taken(std::string_view path, std::string_view work);

/// It is not meant for this card or this work. `reason` is a clause.
GESSO_API void unsuited(std::string_view path, std::string_view reason);

/// It should have worked, and a slower way runs in its place. `warning` is logged. With GESSO_NO_FALLBACK set, as it is
/// in tests, this ends the program.
GESSO_API void failed(std::string_view path, std::string_view warning);

}  // namespace gesso::fast_path
