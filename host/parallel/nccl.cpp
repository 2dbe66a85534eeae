#include <ATen/DeviceAccelerator.h>
#include <gesso/error.h>
#include <gesso/tensor.h>

#include "parallel/backends.h"
#include "util/errors.h"

#ifdef USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace gesso {

std::string nccl_advice(const std::string& message) {
  const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
  if (says("out of memory")) return "NCCL lacks VRAM. Stop other programs on the GPUs, or lower memory.budget.";
  if (says("/dev/shm") || says("shared memory"))
    return "/dev/shm is too small. Give the container more with --shm-size=1g, or set NCCL_SHM_DISABLE=1.";
  return "Check the network, and NCCL_SOCKET_IFNAME. With NCCL_DEBUG=WARN, NCCL says more.";
}

#ifdef USE_C10D_NCCL

namespace {

/// NCCL connects, and takes its buffers, at the first collective of each kind.
void use_each_collective(c10d::Backend& backend, at::Device device) {
  constexpr int64_t values = 1 << 12;
  Tensors whole{at::zeros({values * backend.getSize()}, device)};
  Tensor part = at::zeros({values}, device);
  Tensor whole_bytes = whole[0].view(at::kByte);
  Tensor part_bytes = part.view(at::kByte);
  backend.allreduce(whole)->wait();
  backend._reduce_scatter_base(part, whole[0])->wait();
  backend._allgather_base(whole_bytes, part_bytes)->wait();
  at::accelerator::synchronizeDevice(device.index());
}

}  // namespace

BackendPointer connect_nccl(const StorePointer& store, int rank, int ranks, at::Device device) {
  // By default an error aborts the process. In this mode it is only noted, for the heartbeat to find.
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", concat(c10d::CleanUpOnly).c_str(), /*replace=*/1);
  // A high priority lets a gather start while kernels are queued.
  const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = collective_timeout;
  // It is never destroyed, since that can wait for ranks that are gone.
  const auto& backend = *new BackendPointer(c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, ranks, options));
  try {
    backend->setBoundDeviceId(device);
    backend->eagerConnectSingleDevice(device);
    use_each_collective(*backend, device);
  } catch (const c10::Error& error) {
    fail("The GPUs cannot connect to each other: ", message_of(error), "\n", nccl_advice(message_of(error)));
  }
  return backend;
}

#else

BackendPointer connect_nccl(const StorePointer& /*store*/, int /*rank*/, int /*ranks*/, at::Device /*device*/) {
  fail(
      "This Gesso was built without the headers of CUDA and NCCL, so it cannot use several GPUs. Build it from source "
      "on this machine, with ./dev build.");
}

#endif

}  // namespace gesso
