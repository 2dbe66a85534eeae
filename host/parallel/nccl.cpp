#include <gesso/error.h>

#include "parallel/backends.h"

#ifdef USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace gesso {

BackendPointer connect_nccl([[maybe_unused]] const StorePointer& store, [[maybe_unused]] int rank,
                            [[maybe_unused]] int ranks) {
#ifdef USE_C10D_NCCL
  // A high priority lets a gather start while kernels are queued.
  const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = collective_timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, ranks, options);
#else
  fail(
      "This Gesso was built without the headers of CUDA and NCCL, so it cannot use several GPUs. Build it from source "
      "on this machine, with ./dev build.");
#endif
}

}  // namespace gesso
