#pragma once

#include <gesso/strategy.h>

namespace fused {

/// Captures each frequent shape of micro-batch as a CUDA graph, and replays it. Null in a build without nvcc.
std::unique_ptr<gesso::PassRunner> graph_runner(at::Device device);

}  // namespace fused
