#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

/// The choice of how a step saves memory. It knows a model only through the two functions that it is given.
namespace gesso {

struct MemorySettings {
  std::string quantize = "none";
  int64_t micro_batch = 1;
  int64_t checkpointed = 0;  ///< blocks, from the first
  bool offload_activations = false;
  int64_t swapped = 0;  ///< blocks
  bool mapped = true;   ///< whether frozen weights are swapped from their files, and not from a pinned copy
  bool optimizer_on_host = false;
  int64_t selective = 0;  ///< how many of the checkpointed blocks, from the last, keep their costliest results
  bool ample = false;     ///< whether speed is bought with memory: nothing is made again, and weights are bordered

  auto operator<=>(const MemorySettings&) const = default;
};

struct Range {
  int64_t least = 0, most = 0;
};

/// The values that each memory setting may take.
struct MemoryChoices {
  /// With `first`, all blocks become selective before any keeps only its inputs, which costs more for each byte.
  enum class Selective : uint8_t { never, first, always };

  std::vector<std::string> quantize{"none"};
  std::vector<int64_t> micro_batches{1};
  Range checkpointed, swapped;
  std::vector<bool> offload_activations{false}, mapped{true}, optimizer_on_host{false};
  /// Trained weights can be swapped only if the optimizer is on the host too.
  bool swap_needs_optimizer_on_host = false;
  Selective selective = Selective::never;
};

struct Bytes {
  int64_t device = 0, host = 0;
};

struct Budgets {
  std::optional<int64_t> device, host;
  std::optional<int64_t> both;  ///< where the device is a CPU, the two come out of one memory

  bool hold(const Bytes& needed) const;
};

/// The cheapest settings that fit, if any do. VRAM must not rise, nor the cost fall, with more checkpointing
/// or more blocks swapped; but the first few swapped blocks may cost more room than they free. `needs` is slow, and is
/// called sparingly.
std::optional<MemorySettings> cheapest_fit(const MemoryChoices& space, const Budgets& budgets,
                                           const std::function<Bytes(const MemorySettings&)>& needs,
                                           const std::function<double(const MemorySettings&)>& cost);

/// Those that need the least VRAM, within the budget for RAM if any are.
MemorySettings leanest(const MemoryChoices& space, const Budgets& budgets,
                       const std::function<Bytes(const MemorySettings&)>& needs);

}  // namespace gesso
