#pragma once

#include <cstdint>

namespace fused {

/// The compute type, for files that include nothing of LibTorch.
enum class Element : uint8_t { fp32, bf16, fp16 };

}  // namespace fused
