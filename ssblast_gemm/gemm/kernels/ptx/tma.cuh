// The tensor memory accelerator (sm_90 and later), on two-dimensional maps. `x` is the inner index.
#pragma once

#include "gemm/kernels/params.cuh"

namespace gemm::ptx {

__device__ __forceinline__ void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads a box, zero where it leaves the tensor, and counts all of its bytes on `barrier`.
__device__ __forceinline__ void tma_load(void* shared, const TensorMap& map, int x, int y,
                                         unsigned long long* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(static_cast<unsigned>(__cvta_generic_to_shared(shared))),
      "l"(&map), "r"(x), "r"(y), "r"(static_cast<unsigned>(__cvta_generic_to_shared(barrier)))
      : "memory");
}

// The same, to the same offsets in each CTA of the cluster whose bit is set in `ranks`.
__device__ __forceinline__ void tma_load_multicast(void* shared, const TensorMap& map, int x, int y,
                                                   unsigned long long* barrier,
                                                   unsigned short ranks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
          static_cast<unsigned>(__cvta_generic_to_shared(shared))),
      "l"(&map), "r"(x), "r"(y), "r"(static_cast<unsigned>(__cvta_generic_to_shared(barrier))),
      "h"(ranks)
      : "memory");
}

// Asks for a box to be brought into the L2 cache.
__device__ __forceinline__ void tma_prefetch(const TensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x),
               "r"(y)
               : "memory");
}

// Stores the part of a box that lies within the tensor.
__device__ __forceinline__ void tma_store(const TensorMap& map, int x, int y, const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(x), "r"(y), "r"(static_cast<unsigned>(__cvta_generic_to_shared(shared)))
      : "memory");
}

// Adds the part of a box that lies within the tensor to it.
__device__ __forceinline__ void tma_add(const TensorMap& map, int x, int y, const void* shared) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::
          "l"(&map),
      "r"(x), "r"(y), "r"(static_cast<unsigned>(__cvta_generic_to_shared(shared)))
      : "memory");
}

__device__ __forceinline__ void commit_tma_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups still read shared memory.
template <int kPending>
__device__ __forceinline__ void wait_for_tma_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Makes this thread's stores to shared memory visible to TMA and the tensor cores.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace gemm::ptx
