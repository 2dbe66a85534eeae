#pragma once

#include <gesso/kernel.h>
#include <gesso/runtime/quantized.h>

#include <vector>

namespace gesso {

struct ActiveKernel;

/// Makes these kernels the active ones while it lives. It holds for the whole process, because backward may run on
/// autograd's threads.
class GESSO_API ActiveKernels {
 public:
  explicit ActiveKernels(std::vector<Kernel> kernels);
  ~ActiveKernels();
  ActiveKernels(const ActiveKernels&) = delete;
  ActiveKernels& operator=(const ActiveKernels&) = delete;

 private:
  std::vector<std::shared_ptr<ActiveKernel>> previous_;
};

/// As in "flash kernel for attention".
GESSO_API std::string name_of(const Kernel& kernel);

/// The host waits for a GPU before and after a kernel's first call for each signature. This makes it do so at every
/// call, so that a fault shows in the kernel that causes it.
GESSO_API void await_every_kernel(bool every);
GESSO_API bool awaits_every_kernel();

/// The name of the kernel that has ended the device while it was awaited. Empty if there is none.
GESSO_API std::string faulty_kernel();

/// Passes over the best kernel that has trained this op, if another comes after it. Returns its name, or nothing.
GESSO_API std::string set_kernel_aside(std::string_view op);
GESSO_API void take_kernel_back(const std::string& name);

/// The names of the active kernels that have passed every call on, where no better one has taken any.
GESSO_API std::vector<std::string> idle_kernels();

struct TrialResult {
  int64_t taken = 0;                 ///< how many examples the kernel has not passed on
  std::optional<std::string> fault;  ///< how it failed or differed, at the first example where it did
};

/// What else a strategy's kernels for linear layers will meet. They get as many examples again of each.
struct FrozenLayers {
  Format format = Format::plain;  ///< if it has 8 bits
  bool lora_copies = false;
};

/// Runs a kernel and its op's plain version on so many seeded examples, forward and backward.
GESSO_API TrialResult try_kernel(const Kernel& kernel, at::TensorOptions compute, uint64_t examples,
                                 FrozenLayers frozen = {});

/// The kernels that pass a few trials on this device. Each of the others gets one line in the log.
GESSO_API std::vector<Kernel> trusted_kernels(std::vector<Kernel> kernels, at::TensorOptions compute,
                                              FrozenLayers frozen = {});

}  // namespace gesso
