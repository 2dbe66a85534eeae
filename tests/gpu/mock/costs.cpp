#include "costs.h"

#include <set>

namespace mock {

using gesso::Tensor;
using gesso::Tensors;

namespace {

/// A product with a side this short is an adapter's, unless it is the number of tokens.
constexpr int64_t thin = 48;

/// An axis that is only repeated counts once.
int64_t bytes_of(const Tensor& x) {
  if (!x.defined() || !x.is_cuda()) return 0;
  int64_t bytes = x.element_size();
  for (int64_t axis = 0; axis < x.dim(); ++axis) bytes *= x.stride(axis) == 0 ? 1 : x.size(axis);
  return bytes;
}

int64_t bytes_of(const Tensors& tensors) {
  int64_t bytes = 0;
  for (const Tensor& x : tensors) bytes += bytes_of(x);
  return bytes;
}

std::vector<Cost> of_product(const std::string& name, const Call& call, const Tensor& result) {
  const bool adds = name.starts_with("addmm");
  const Tensor left = call[adds ? "mat1" : "self"].toTensor();
  const Tensor right = call["mat2"].toTensor();
  const int64_t added = adds && call["beta"].toScalar().toDouble() != 0 ? bytes_of(call["self"].toTensor()) : 0;
  const int64_t operands = bytes_of({left, right});
  const int64_t flops = 2 * left.numel() * right.size(-1);
  if (left.element_size() == 1) {
    const int64_t sums = result.element_size() == 4 ? bytes_of(result) : 0;
    return {{"8-bit products", operands + bytes_of(result) - sums, flops}, {"8-bit", sums}};
  }
  const int64_t rows = left.size(-2);
  if (std::min(left.size(-1), right.size(-1)) <= thin || (rows <= thin && rows % 16 == 0))
    return {{"adapters", operands + added + bytes_of(result), flops}};
  if (rows <= thin) return {{"rows", operands + added + bytes_of(result), flops}};
  // Only an adapter's term is a whole matrix that a large product adds to.
  return {{"products", operands + bytes_of(result), flops}, {"adapters", added == bytes_of(result) ? added : 0}};
}

}  // namespace

std::vector<Cost> costs_of(const std::string& name, const Call& call, const Tensors& arguments,
                           const Tensors& results) {
  static const std::set<std::string> products{"mm", "addmm", "addmm_", "bmm", "_int_mm", "_scaled_mm"};
  static const std::set<std::string> overwriting{"copy_", "fill_", "zero_"};
  if (products.contains(name)) return of_product(name, call, results.at(0));

  const bool only_writes = overwriting.contains(name) || (call["out"].isTensor() && !name.ends_with("_backward"));
  const int64_t bytes = bytes_of(arguments) + (only_writes ? 0 : bytes_of(results));
  if (name.starts_with("_scaled_dot_product_")) {
    const int64_t product = 2 * call["query"].toTensor().numel() * call["key"].toTensor().size(2);
    if (name.ends_with("_backward")) return {{"attention backward", bytes, 5 * product}};
    return {{"attention forward", bytes, 2 * product}};
  }
  if (name == "cudnn_convolution" || name == "convolution_backward") {
    const Tensor filters = call["weight"].toTensor();
    const bool forward = name == "cudnn_convolution";
    const int64_t products_made =
        forward ? 1 : std::ranges::count_if(results, [](const Tensor& x) { return x.defined() && x.dim() == 4; });
    const Tensor output = forward ? results[0] : call["grad_output"].toTensor();
    // cuDNN writes and reads a copy with the channels last.
    return {{"products", bytes, products_made * 2 * output.numel() * (filters.numel() / filters.size(0))},
            {"joins", 2 * workspace_bytes(name, call)}};
  }
  if (name.starts_with("_foreach_") || name.starts_with("_fused_adam")) return {{"optimizer", 2 * bytes}};
  return {{overwriting.contains(name) || name == "cat" ? "joins" : "rows", bytes}};
}

}  // namespace mock
