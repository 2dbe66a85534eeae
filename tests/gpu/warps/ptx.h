#pragma once

// The instructions of plugins/compile/fused/tensor_cores.h, with the layouts of the PTX manual.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <array>
#include <cstring>
#include <deque>
#include <vector>

#define GESSO_EMULATED_WARPS

namespace ptx {

/// What each lane of this warp has given.
template <class Value>
const std::array<Value, warps::warp_size>& from_every_lane(const Value& own) {
  static std::array<Value, warps::warp_size> all;
  __syncwarp();  // the last ones have been read
  all[threadIdx.x % warps::warp_size] = own;
  __syncwarp();
  return all;
}

struct Copy {
  void* to;
  uint4 bytes;
};

/// This thread's groups of copies, of which the last is open. A copy spoils its place at once and lands as late as it
/// may, so that a missing wait or barrier changes the result.
inline std::deque<std::vector<Copy>>& groups() {
  static std::array<std::deque<std::vector<Copy>>, 1024> by_thread;
  auto& own = by_thread.at(threadIdx.x);
  if (own.empty()) own.emplace_back();
  return own;
}

inline void start_copy(void* to, const void* from, bool real) {
  groups().back().push_back({to, real ? *static_cast<const uint4*>(from) : uint4{}});
  std::memset(to, 0x55, sizeof(uint4));
}

inline void end_group() { groups().emplace_back(); }

template <int Pending>
void wait_for_groups() {
  for (; groups().size() > Pending + 1; groups().pop_front()) {
    for (const Copy& copy : groups().front()) *static_cast<uint4*>(copy.to) = copy.bytes;
  }
}

template <bool Transposed>
void load_matrices(uint32_t (&r)[4], const void* row) {
  const auto& rows = from_every_lane(std::bit_cast<std::array<uint16_t, 8>>(*static_cast<const uint4*>(row)));
  const size_t group = threadIdx.x % warps::warp_size / 4;
  const size_t place = threadIdx.x % 4;
  for (size_t matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](size_t k) -> uint32_t {
      return Transposed ? rows[8 * matrix + k][group] : rows[8 * matrix + group][k];
    };
    r[matrix] = element(2 * place) | element(2 * place + 1) << 16;
  }
}

template <class T, class Sum>
void multiply(Sum (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  using Word = std::array<T, 4 / sizeof(T)>;
  const auto& lanes = from_every_lane(std::bit_cast<std::array<Word, 6>>(std::array{a[0], a[1], a[2], a[3], b0, b1}));
  const size_t group = threadIdx.x % warps::warp_size / 4;
  for (size_t k = 0; k < 4; ++k) {
    const size_t column = 2 * size_t{threadIdx.x % 4} + k % 2;
    for (size_t word = 0; word < 8; ++word) {
      const Word& left = lanes[4 * group + word % 4][2 * (word / 4) + k / 2];
      const Word& right = lanes[4 * column + word % 4][4 + word / 4];
      for (size_t i = 0; i < left.size(); ++i) c[k] += static_cast<Sum>(left[i]) * static_cast<Sum>(right[i]);
    }
  }
}

}  // namespace ptx
