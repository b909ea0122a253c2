// How running threads hand data to each other: in a block, in a cluster or through global memory.
#pragma once

#include "gemm/kernels/ptx/cluster.cuh"

namespace solver::ptx {

// A barrier for the whole block. Unlike __syncthreads, it lets warps arrive at different places.
__device__ __forceinline__ void meet() { asm volatile("barrier.sync 1;" ::: "memory"); }

// Writes to the same place in CTA `rank`, and counts 16 bytes on that CTA's `barrier` (sm_90).
__device__ __forceinline__ void send_to_cta(float4* place, float4 value,
                                            unsigned long long* barrier, unsigned rank) {
  asm volatile(
      "{ .reg .b32 place, barrier;\n"
      "mapa.shared::cluster.u32 place, %0, %2;\n"
      "mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [place], "
      "{%3, %4, %5, %6}, [barrier]; }" ::"r"(gemm::ptx::shared_address(place)),
      "r"(gemm::ptx::shared_address(barrier)), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z),
      "f"(value.w)
      : "memory");
}

// A load that sees other blocks' stores, for use in a waiting loop.
__device__ __forceinline__ unsigned poll(const unsigned* place) {
  unsigned value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(place) : "memory");
  return value;
}

// The store that `poll` waits for.
__device__ __forceinline__ void publish(unsigned* place, unsigned value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(place), "r"(value) : "memory");
}

// Asks for the 128 bytes at `place` to be brought into the L2 cache.
__device__ __forceinline__ void prefetch(const void* place) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(place));
}

}  // namespace solver::ptx
