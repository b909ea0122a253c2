// Blackwell's tensor memory and matrix instruction (sm_100a and sm_103a).
//
// kCtas is the `.cta_group`: 1, or 2 for a pair of CTAs that work as one. A tensor-memory address
// is lane * 65536 + column.
#pragma once

#include "gemm/kernels/ptx/tma.cuh"
#include "gemm/kernels/ptx/wgmma.cuh"
#include "gemm/kernels/tcgen05_descriptors.cuh"

namespace gemm::tcgen05 {

using ptx::grow_registers;
using ptx::shrink_registers;

// A whole warp of each CTA makes its only allocation, whose address arrives in shared memory.
template <int kCtas>
__device__ __forceinline__ void allocate(unsigned* address, unsigned columns) {
  asm volatile(
      "tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;\n"
      "tcgen05.relinquish_alloc_permit.cta_group::%2.sync.aligned;" ::"r"(
          static_cast<unsigned>(__cvta_generic_to_shared(address))),
      "r"(columns), "n"(kCtas)
      : "memory");
}

template <int kCtas>
__device__ __forceinline__ void deallocate(unsigned address, unsigned columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address),
               "r"(columns), "n"(kCtas)
               : "memory");
}

// These order tcgen05 instructions with a barrier that hands tensor memory to another thread.
__device__ __forceinline__ void fence_before_signal() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ __forceinline__ void fence_after_wait() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// Loads fp6 or fp4 with one of Blackwell's map types, which spread each 16 values over 16 bytes.
// The barrier counts the packed bytes.
template <Stacking kStacking>
__device__ __forceinline__ void tma_load_padded(void* shared, const TensorMap& map,
                                                Corner<kStacking> at, unsigned long long* barrier) {
  ptx::tma_load(shared, map, at, barrier);
}

// Starts to copy a chunk of scales, in each CTA from its own shared memory, to all four quarters.
template <int kCtas>
__device__ __forceinline__ void copy_scales(unsigned address, unsigned long long chunk) {
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(address), "l"(chunk),
               "n"(kCtas)
               : "memory");
}

// clang-format off
#define GEMM_TCGEN05_MMA(KIND, MODIFIERS, SCALES)                                            \
  if constexpr (kKind == Kind::KIND)                                                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0;\n"                                   \
                 "tcgen05.mma.cta_group::%7.kind::" #KIND MODIFIERS                          \
                 " [%0], %1, %2, %3, " SCALES "p; }"                                         \
                 :: "r"(sums), "l"(a), "l"(b), "r"(instruction),                             \
                    "r"(static_cast<int>(accumulate)), "r"(a_scales), "r"(b_scales), "n"(kCtas) \
                 : "memory")
// clang-format on

// Starts sums (+)= A * B^T over 32 bytes of each row. Only block-scaled kinds read the scales.
template <int kCtas, Kind kKind>
__device__ __forceinline__ void mma(unsigned sums, unsigned long long a, unsigned long long b,
                                    unsigned instruction, bool accumulate, unsigned a_scales = 0,
                                    unsigned b_scales = 0) {
  GEMM_TCGEN05_MMA(f16, "", "");
  GEMM_TCGEN05_MMA(tf32, "", "");
  GEMM_TCGEN05_MMA(i8, "", "");
  GEMM_TCGEN05_MMA(f8f6f4, "", "");
  GEMM_TCGEN05_MMA(mxf8f6f4, ".block_scale.scale_vec::1X", "[%5], [%6], ");
  GEMM_TCGEN05_MMA(mxf4, ".block_scale.scale_vec::2X", "[%5], [%6], ");
  GEMM_TCGEN05_MMA(mxf4nvf4, ".block_scale.scale_vec::4X", "[%5], [%6], ");
}

// Arrives on `barrier`, in each CTA, once all that this thread has started is done.
template <int kCtas>
__device__ __forceinline__ void commit(unsigned long long* barrier) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(barrier));
  if constexpr (kCtas == 1) {
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(address)
        : "memory");
  } else {
    constexpr unsigned short kBothRanks = 0b11;
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
        " [%0], %1;" ::"r"(address),
        "h"(kBothRanks)
        : "memory");
  }
}

// Warp w reads from lanes 32 * (w % 4) on: each thread gets 16 columns of one lane. The wait is in
// the same statement so that the compiler cannot use the registers before it.
__device__ __forceinline__ void load(unsigned (&d)[16], unsigned address) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x16.b32 {" GEMM_SLOTS_16
               "}, [%16];\n"
               "tcgen05.wait::ld.sync.aligned;"
               : GEMM_BIND_16("=r", 0)
               : "r"(address)
               : "memory");
}

}  // namespace gemm::tcgen05
