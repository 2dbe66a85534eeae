// From how matrices are stored to the compute type: quantised weights, and the fp32 LoRAs.

#include <gesso/fast_path.h>

#include "fused.h"
#include "rows.h"

namespace fused {

using namespace gesso;

namespace {

using Copies = std::vector<ReadsLoraCopies::Copy>;

std::function<void()> in_one_launch(const Copies& copies) {
  constexpr uint32_t shares = 8;
  constexpr int threads = 256;
  std::vector<CopyMatrices::Entry> entries;
  Rows all;
  for (const auto& [to, from, factor] : copies) {
    entries.push_back({address<float>(from), address(to), static_cast<int>(to.size(0)), static_cast<int>(to.size(1)),
                       to.stride(0), static_cast<float>(factor)});
    all.bytes += rows(to).bytes + rows(from).bytes;
    all.aligned &= rows(to).aligned && rows(from).aligned && to.size(1) % CopyMatrices::pack<float> == 0;
  }
  const Tensor& first = copies[0].to;
  const Tensor table =
      at::empty({static_cast<int64_t>(entries.size() * sizeof entries[0])}, first.options().dtype(at::kByte));
  if (!table.is_meta()) table.copy_(at::from_blob(entries.data(), table.sizes(), at::kByte));
  const CopyMatrices kernel{
      {}, {static_cast<uint32_t>(entries.size()), shares, 1, threads}, address<CopyMatrices::Entry>(table), all};
  return [kernel, table, copies] { launch(kernel, copies[0].to); };
}

/// Throws unless it gives ATen's result, with and without whole packs.
void try_one_launch(at::TensorOptions compute) {
  for (const int64_t columns : {16, 5}) {
    const Tensor from = at::linspace(-3, 2, 300 * columns).view({300, columns});
    const Tensor to = at::zeros({300, 24}, compute);
    in_one_launch({{to.narrow(1, 8, columns), from.to(compute.device()), 0.5}})();
    if (!to.cpu().equal(at::constant_pad_nd(from / 2, {8, 16 - columns}).to(to.scalar_type())))
      fail("its result differs from ATen's");
  }
}

}  // namespace

Tensor dequantize(const ops::Dequantize& op, const Settings& /*settings*/) {
  const bool nibbles = op.levels.defined();
  const int64_t columns = op.codes.size(1) * (nibbles ? 2 : 1);
  const Tensor y = at::empty({1, op.codes.size(0), columns}, op.codes.options().dtype(op.type));
  if (!suits(y, 3) || op.scales.size(1) * (nibbles ? WidenNibbles::block : columns) != columns) return {};
  const Tensor codes = with_whole_rows(op.codes).unsqueeze(0);
  const Tensor scales = (nibbles ? with_whole_rows(op.scales) : op.scales).unsqueeze(0);
  if (nibbles) {
    const Tensor levels = op.levels.contiguous();
    launch(WidenNibbles{{}, grid(y), rows(codes), rows(scales), rows(levels), rows(y)}, y);
  } else {
    launch(WidenBytes{{}, grid(y), rows(codes), rows(scales), rows(y), op.codes.scalar_type() != at::kChar}, y);
  }
  return y[0];
}

std::function<void()> lora_copier(const Copies& copies) {
  const Tensor& first = copies.at(0).to;
  try {
    if (has_cuda_kernels || first.is_cpu()) {
      if (!first.is_meta()) try_one_launch(first.options());
      return in_one_launch(copies);
    }
  } catch (const std::exception& error) {
    if (is_out_of_memory(error) || ends_the_device(error)) throw;
    fast_path::failed("fused kernel for the LoRAs' copies",
                      concat("The LoRAs are copied one by one, because their kernel fails: ", first_line(error)));
  }
  return [copies] {
    for (auto [to, from, factor] : copies) at::mul_out(to, from, at::scalar_tensor(factor));
  };
}

}  // namespace fused
