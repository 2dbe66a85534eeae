// The compile plugin's launcher for tiles, followed by the CPU's version of the kernel, which gives the values.

#define launch_cuda launch_without_values  // NOLINT(readability-identifier-naming)
#include "compile/fused/tiles_cuda.cu"     // NOLINT(bugprone-suspicious-include)
#undef launch_cuda

#include "mock.h"

namespace fused::tiles {
namespace {

mock::Cost cost_of(const Int8Product& p) {
  const int64_t results = int64_t{p.rows} * p.columns;
  return {"8-bit products", (int64_t{p.rows} + p.columns) * p.depth + 2 * results, 2 * results * p.depth};
}

mock::Cost cost_of(const LoraGradients& all) {
  mock::Cost cost{"adapters"};
  for (int i = 0; i < all.count; ++i) {
    const int64_t rank = all.jobs[i].rank;
    const int64_t columns = all.jobs[i].columns;
    cost.bytes += 2 * (rank + columns) * all.tokens + 8 * rank * columns;
    cost.flops += 2 * rank * columns * all.tokens;
  }
  return cost;
}

mock::Cost cost_of(const Transpose& t) { return {"8-bit", int64_t{2} * t.rows * t.columns}; }

}  // namespace

void launch_cuda(const Kernel& kernel, Element element, int device, void* stream) {
  mock::Operation operation("tile kernel");
  const mock::Cost cost = std::visit([](const auto& one) { return cost_of(one); }, kernel);
  operation.costs = {cost};
  if (std::holds_alternative<Int8Product>(kernel)) operation.int8_operations = cost.flops;
  launch_without_values(kernel, element, device, stream);
  operation.finish([=] {
    if (!mock::is_skipped(cost.bytes)) launch_cpu(kernel, element);
  });
}

}  // namespace fused::tiles
