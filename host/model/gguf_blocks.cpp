// ggml's quantised types. Each value is a small integer times its group's scale, plus for some types the group's
// offset.

#include "model/gguf_blocks.h"

namespace gesso {
namespace {

struct Groups {
  Tensor codes;            ///< [blocks, values], which any floating type holds exactly
  Tensor scales, offsets;  ///< [blocks, groups] in fp32
};

/// Each run of `run` bytes gives that many values from its lowest `bits` bits, then as many from the next, and so on.
Tensor unpacked(const Tensor& bytes, int64_t bits, int64_t run) {
  const Tensor shifts = at::arange(0, 8, bits, bytes.options()).unsqueeze(1);
  return at::bitwise_right_shift(bytes.unflatten(1, {-1, 1, run}), shifts).bitwise_and_((1 << bits) - 1).flatten(1);
}

/// The codes that `low` and `high` are the parts of, less `zero`.
Tensor joined(const Tensor& low, const Tensor& high, int64_t low_bits, int64_t zero = 0) {
  const Tensor codes = low.add_(high, 1 << low_bits).view(at::kChar);
  return zero == 0 ? codes : codes.sub_(zero);
}

/// Hands out the fields of all blocks, in their order.
class Fields {
 public:
  explicit Fields(Tensor blocks) : blocks_(std::move(blocks)) {}

  Tensor bytes(int64_t count) { return blocks_.narrow(1, std::exchange(next_, next_ + count), count); }
  Tensor half() { return bytes(2).view(at::kHalf).to(at::kFloat); }

 private:
  Tensor blocks_;
  int64_t next_ = 0;
};

Groups q8_0(Fields fields) {
  const Tensor scale = fields.half();
  return {.codes = fields.bytes(32).view(at::kChar), .scales = scale};
}

/// Q4_0, Q4_1, Q5_0 and Q5_1. Without an offset, zero is the middle code.
template <int bits, bool has_offset>
Groups small_blocks(Fields fields) {
  const Tensor scale = fields.half();
  const Tensor offset = has_offset ? fields.half() : Tensor();
  const Tensor high = bits == 5 ? unpacked(fields.bytes(4), 1, 1) : Tensor();
  const Tensor low = unpacked(fields.bytes(16), 4, 16);
  const Tensor codes = bits == 5 ? joined(low, high, 4) : low.view(at::kChar);
  return {.codes = has_offset ? codes : codes.sub_(1 << (bits - 1)), .scales = scale, .offsets = offset};
}

Groups q2_k(Fields fields) {
  const Tensor factors = unpacked(fields.bytes(16), 4, 16);
  const Tensor codes = unpacked(fields.bytes(64), 2, 32);
  const Tensor scale = fields.half();
  const Tensor minimum = fields.half();
  return {.codes = codes, .scales = scale * factors.slice(1, 0, 16), .offsets = -minimum * factors.slice(1, 16)};
}

Groups q3_k(Fields fields) {
  const Tensor high = unpacked(fields.bytes(32), 1, 32);
  const Tensor codes = joined(unpacked(fields.bytes(64), 2, 32), high, 2, 4);
  const Tensor low_factors = unpacked(fields.bytes(8), 4, 8);
  const Tensor factors = joined(low_factors, unpacked(fields.bytes(4), 2, 4), 4, 32);
  return {.codes = codes, .scales = fields.half() * factors};
}

/// Q4_K and Q5_K. Eight scales and eight minima have six bits each. The first four of either kind fill the low bits of
/// a byte, and the others a nibble of the last four bytes, under those bytes' two spare bits.
template <int bits>
Groups q4_or_q5_k(Fields fields) {
  const Tensor scale = fields.half();
  const Tensor minimum = fields.half();
  const Tensor first = fields.bytes(8);
  const Tensor last = joined(unpacked(fields.bytes(4), 4, 4), at::bitwise_right_shift(first, 6), 4).view(at::kByte);
  const Tensor factors = at::cat({first.bitwise_and(63).unflatten(1, {2, 4}), last.unflatten(1, {2, 4})}, 2);
  const Tensor high = bits == 5 ? unpacked(fields.bytes(32), 1, 32) : Tensor();
  const Tensor low = unpacked(fields.bytes(128), 4, 32);
  return {.codes = bits == 5 ? joined(low, high, 4) : low,
          .scales = scale * factors.select(1, 0),
          .offsets = -minimum * factors.select(1, 1)};
}

Groups q6_k(Fields fields) {
  const Tensor low = unpacked(fields.bytes(128), 4, 64);
  const Tensor codes = joined(low, unpacked(fields.bytes(64), 2, 32), 4, 32);
  const Tensor factors = fields.bytes(16).view(at::kChar);
  return {.codes = codes, .scales = fields.half() * factors};
}

}  // namespace

Tensor widen_blocks(const Tensor& rows, const GgufType& stored, at::ScalarType type) {
  static const std::map<std::string_view, Groups (*)(Fields)> readers{{"Q8_0", q8_0},
                                                                      {"Q4_0", small_blocks<4, false>},
                                                                      {"Q4_1", small_blocks<4, true>},
                                                                      {"Q5_0", small_blocks<5, false>},
                                                                      {"Q5_1", small_blocks<5, true>},
                                                                      {"Q2_K", q2_k},
                                                                      {"Q3_K", q3_k},
                                                                      {"Q4_K", q4_or_q5_k<4>},
                                                                      {"Q5_K", q4_or_q5_k<5>},
                                                                      {"Q6_K", q6_k}};
  Groups groups = readers.at(stored.name)(Fields(rows.reshape({-1, stored.block_bytes})));
  Tensor values = std::exchange(groups.codes, {}).to(type).unflatten(1, {groups.scales.size(1), -1});
  // One op, so that a 16-bit value is rounded once. A CPU does that on copies in fp32, so it takes a part at a time.
  const int64_t step = values.is_cpu() ? (1 << 18) / stored.block_values : values.size(0);
  for (int64_t first = 0; first < values.size(0); first += step) {
    const auto some = [&](const Tensor& x) { return x.slice(0, first, first + step).unsqueeze(2); };
    Tensor part = values.slice(0, first, first + step);
    groups.offsets.defined() ? at::addcmul_out(part, some(groups.offsets), part, some(groups.scales))
                             : part.mul_(some(groups.scales));
  }
  return values.view({rows.size(0), -1});
}

}  // namespace gesso
