#pragma once

#include <gesso/api.h>

#include <exception>

/// A GPU reports a fault at some call after the one that caused it.
namespace gesso {

/// Names the GPU that this process computes on.
GESSO_API void watch_gpu(int index);
GESSO_API bool watches_a_gpu();

/// Throws any fault of the work so far. Without a GPU it does nothing.
GESSO_API void wait_for_gpu();

/// Whether it only says that a call is not allowed during the capture of a CUDA graph, or that the capture has failed.
GESSO_API bool is_about_capture(const std::exception& error);

}  // namespace gesso
