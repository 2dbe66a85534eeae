#include "adapters/adapter.h"

#include <ATen/CPUGeneratorImpl.h>

namespace gesso {

Tensor AdapterTensors::take(const std::string& suffix) {
  const auto entry = tensors.extract(suffix);
  return entry.empty() ? Tensor() : entry.mapped();
}

double AdapterTensors::take_scale(int64_t rank) {
  const Tensor alpha = take("alpha");
  if (alpha.defined() && alpha.numel() != 1) fail(name, " has an alpha that is not one number. The file is damaged.");
  return alpha.defined() ? alpha.item<double>() / static_cast<double>(rank) : 1;
}

void AdapterTensors::does_not_fit(const LinearSite& layer) const {
  fail(name, " does not fit that layer, which is [", layer.out, ", ", layer.in,
       "]. Use the model that this adapter was made for.");
}

Tensor random_matrix(int64_t rows, int64_t columns, Random& random, at::Device device) {
  if (device.is_meta()) return at::empty({rows, columns}, at::kMeta);
  const double bound = 1 / std::sqrt(static_cast<double>(columns));
  return at::empty({rows, columns}).uniform_(-bound, bound, at::detail::createCPUGenerator(random.next())).to(device);
}

}  // namespace gesso
