#pragma once

#include <variant>

#include "moment_kernels.h"
#include "other_kernels.h"

namespace optimizers {

using StepKernel = std::variant<Plain<AdamW>, EightBit<AdamW>, Plain<Lion>, EightBit<Lion>, Plain<Assign>, SgdStep,
                                ProdigyAverages, ProdigyStep, AverageShares, ScheduleFreeStep, MovingAverage>;

/// The tensors of a pass, none of them empty.
struct Pass {
  const Entry* entries;
  int64_t count, blocks;
  const float* totals = nullptr;  ///< with the next three, as in `StepsAhead::Clipping`; or null
  float factor = 1, most_norm = INFINITY, most_value = INFINITY;

  template <class Kernel, class Team>
  STEP_INLINE void run(const Kernel& kernel, int64_t block, const Team& team) const {
    float clipped = factor;
    if (totals != nullptr) {
      if (totals[0] * 0 + totals[1] * 0 != 0) return;  // one is not finite
      clipped *= fminf(1, most_norm / (factor * sqrtf(totals[1]) + 1e-6F));
    }
    int64_t low = 0;
    for (int64_t high = count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (entries[middle].first_block <= block ? low : high) = middle;
    }
    const Block own{entries[low], block - entries[low].first_block, clipped, most_value};
    own.entry.bf16 ? kernel.template run<uint16_t>(own, team) : kernel.template run<float>(own, team);
  }
};

void launch_cpu(const StepKernel& kernel, const Pass& pass);

/// The entries are on the device. It queues the kernel on a cudaStream_t, and throws if the launch is refused.
void launch_cuda(const StepKernel& kernel, const Pass& pass, int device, void* stream);

}  // namespace optimizers
