// The compile plugin's launcher, followed by the CPU's version of the kernel, which gives the values.

#define launch_cuda launch_without_values  // NOLINT(readability-identifier-naming)
#include "compile/fused/launch_cuda.cu"    // NOLINT(bugprone-suspicious-include)
#undef launch_cuda

#include <cstring>
#include <utility>

#include "mock.h"

namespace fused {
namespace {

/// What a kernel only passes on counts as a join.
template <class Kernel>
int64_t copied_bytes(const Kernel& kernel) {
  if constexpr (std::is_same_v<Kernel, ActivateForward> || std::is_same_v<Kernel, ActivateBackward>) {
    return 2 * kernel.beside.from.bytes;
  } else if constexpr (std::is_same_v<Kernel, HeadsForward>) {
    return 2 * kernel.parts[2].output.bytes;
  } else if constexpr (std::is_same_v<Kernel, HeadsBackward>) {
    return 2 * kernel.parts[2].gradient.bytes;
  } else {
    return 0;
  }
}

template <class Kernel>
std::vector<mock::Cost> costs_of(const Kernel& kernel) {
  int64_t bytes = 0;
  for (const Rows& operand : kernel.operands()) bytes += operand.bytes;
  if (std::is_same_v<Kernel, QuantizeRows> || std::is_same_v<Kernel, RescaleRows>) return {{"8-bit", bytes}};
  if (std::is_same_v<Kernel, WidenBytes> || std::is_same_v<Kernel, WidenNibbles>) return {{"widening", bytes}};
  if (std::is_same_v<Kernel, CopyMatrices>) return {{"adapters", bytes}};
  return {{"rows", bytes - copied_bytes(kernel)}, {"joins", copied_bytes(kernel)}};
}

/// In a hollow run, the sums that become a weight's gradient must be finite although nothing has computed them.
void clear_sums(const RowKernel& kernel) {
  const auto clear = [](const Rows& rows) {
    if (rows.data != nullptr && !mock::is_skipped(rows.bytes)) std::memset(rows.data, 0, rows.bytes);
  };
  if (const auto* ending = std::get_if<AddUpRuns>(&kernel)) {
    for (const Rows& total : ending->totals) clear(total);
  } else if (const auto* sums = std::get_if<PixelGradientSums>(&kernel)) {
    for (const Rows& each : {sums->sums, sums->products, sums->of.coefficients}) clear(each);
  }
}

}  // namespace

void launch_cuda(const RowKernel& kernel, Element element, int device, void* stream) {
  const bool widens = std::holds_alternative<WidenBytes>(kernel) || std::holds_alternative<WidenNibbles>(kernel);
  mock::Operation operation("row kernel");
  launch_without_values(kernel, element, device, stream);
  int64_t largest = 0;
  std::visit(
      [&](const auto& arguments) {
        operation.costs = costs_of(arguments);
        for (const Rows& operand : arguments.operands()) largest = std::max(largest, operand.bytes);
      },
      kernel);
  const Grid grid = std::visit([](const auto& arguments) { return arguments.grid; }, kernel);
  operation.finish([=] {
    if (std::holds_alternative<GatedResidualBackward>(kernel) && mock::fault("illegal-address"))
      return mock::end_context(cudaErrorIllegalAddress);
    if (widens) mock::count("widened weights", int64_t{grid.tokens} * grid.width);
    static bool skipped = false;
    const bool last_was_skipped = std::exchange(skipped, mock::is_skipped(largest));
    if (!skipped) launch_cpu(kernel, element);
    if (skipped || last_was_skipped) clear_sums(kernel);
  });
}

}  // namespace fused
