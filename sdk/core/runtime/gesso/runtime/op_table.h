#pragma once

#include <gesso/kernel.h>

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

/// The name of the kernel that was last started, forward or backward. Empty if there is none.
GESSO_API std::string last_kernel();

/// Runs a kernel and its op's plain version on the example that `seed` gives, forward and backward.
/// Returns how the kernel failed or differed, or nothing if it agreed.
GESSO_API std::optional<std::string> try_kernel(const Kernel& kernel, at::TensorOptions compute, uint64_t seed);

/// The kernels that pass a few trials on this device. Each of the others gets one line in the log.
GESSO_API std::vector<Kernel> trusted_kernels(std::vector<Kernel> kernels, at::TensorOptions compute);

}  // namespace gesso
