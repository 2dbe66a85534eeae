#include <ATen/ceil_div.h>
#include <gesso/runtime/lora_layout.h>

namespace gesso {
namespace {

/// Rows of 16-bit values then still start on the 128-byte lines that the libraries' products are fastest with.
constexpr int64_t border_step = 64;
constexpr int64_t widest_border = 128;

bool stays_as_it_is(const WeightState& weight) {
  return weight.format == Format::plain && weight.residence == nullptr && !weight.leaf.defined() &&
         !weight.offset.defined();
}

}  // namespace

std::vector<ReadsLoraCopies::Copy> lay_out_loras(WeightState& matrix, const WeightState* bias,
                                                 const std::vector<ops::Lora>& loras, bool bordered) {
  const at::NoGradGuard no_grad;
  const auto padded_rank = [](const ops::Lora& lora) { return at::round_up(lora.down.size(0), LoraCopies::rank_step); };
  const int64_t out = matrix.shape[0];
  const int64_t in = matrix.shape[1];
  const auto options = loras[0].down.options().dtype(matrix.compute_type);
  int64_t ranks = 0;
  for (const ops::Lora& lora : loras) ranks += padded_rank(lora);

  LoraCopies& made = matrix.lora_copies.emplace(LoraCopies{.of = loras});
  const int64_t border = at::round_up(ranks, border_step);
  if (bordered && border <= widest_border && stays_as_it_is(matrix) && (bias == nullptr || stays_as_it_is(*bias))) {
    made.bordered = at::constant_pad_nd(matrix.value, {0, border, 0, border});
    if (bias != nullptr) made.bordered_bias = at::constant_pad_nd(bias->value, {0, border});
    matrix.value = made.bordered.narrow(0, 0, out).narrow(1, 0, in);
    made.downs = made.bordered.narrow(0, out, ranks).narrow(1, 0, in);
    made.ups = made.bordered.narrow(0, 0, out).narrow(1, in, ranks);
  } else {
    made.downs = at::zeros({ranks, in}, options);
    made.ups = at::zeros({out, ranks}, options);
  }

  std::vector<ReadsLoraCopies::Copy> copies;
  for (int64_t first = 0; const ops::Lora& lora : loras) {
    const int64_t rank = lora.down.size(0);
    copies.push_back({made.downs.narrow(0, first, rank), lora.down.detach()});
    copies.push_back(
        {made.ups.narrow(0, lora.first_row, lora.up.size(0)).narrow(1, first, rank), lora.up.detach(), lora.scale});
    first += padded_rank(lora);
  }
  return copies;
}

}  // namespace gesso
