#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

/// The instructions of compute capability 8.0 that the products use, as the PTX manual defines them. For older cards
/// they compile to nothing. The emulated warps have their own.
///
/// In a fragment, lane l has `group` l / 4 and `place` l % 4:
///
///     a[4]  rows group and group + 8, then the same for the second half of the depth; 4 bytes of depth from 4 * place
///     b[2]  column group, for each half of the depth; 4 bytes of depth from 4 * place
///     c[4]  row group, then row group + 8; columns 2 * place and the next
#ifndef GESSO_EMULATED_WARPS

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define FUSED_PTX(...) asm volatile(__VA_ARGS__)
#else
#define FUSED_PTX(...)
#endif

// NOLINTBEGIN(bugprone-branch-clone): it does not read the instructions
namespace ptx {

__device__ __forceinline__ uint32_t shared_address(const void* address) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(address));
}

/// Starts a copy of 16 bytes to shared memory. Unless `real`, they are zeros.
__device__ __forceinline__ void start_copy(void* to, const void* from, bool real) {
  FUSED_PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
            "r"(real ? 16 : 0) : "memory");
}

__device__ __forceinline__ void end_group() { FUSED_PTX("cp.async.commit_group;" :: : "memory"); }

/// Until all but the last `Pending` groups of this thread's copies have landed.
template <int Pending>
__device__ __forceinline__ void wait_for_groups() {
  FUSED_PTX("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Four matrices of 8 x 8 pairs of bytes, whose rows the lanes name in turn. Of each, a lane gets pairs 2 * place and
/// the next of row `group`; or, transposed, pair `group` of rows 2 * place and the next.
template <bool Transposed>
__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], const void* row) {
  if constexpr (Transposed) {
    FUSED_PTX("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]), "=r"(r[1]),
              "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
  } else {
    FUSED_PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]),
              "=r"(r[3]) : "r"(shared_address(row)) : "memory");
  }
}

/// c += a x b, for 16 rows, 8 columns and 32 bytes of depth.
template <class T, class Sum>
__device__ __forceinline__ void multiply(Sum (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FUSED_MMA(shape_and_types, kind)                                                     \
  FUSED_PTX("mma.sync.aligned." shape_and_types                                              \
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : kind(c[0]), \
            kind(c[1]), kind(c[2]), kind(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, int8_t>) {
    FUSED_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (std::is_same_v<T, __half>) {
    FUSED_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    FUSED_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
#undef FUSED_MMA
}

}  // namespace ptx
// NOLINTEND(bugprone-branch-clone)

#undef FUSED_PTX
#endif
