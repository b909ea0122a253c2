// Reductions over a block of kReducingThreads, in a fixed order.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

constexpr int kReducingWarps = 16, kReducingThreads = 32 * kReducingWarps;

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};
// NaN wins.
struct Larger {
  __device__ double operator()(double a, double b) const { return a > b || a != a ? a : b; }
};

// Every thread gets the results. It uses the start of the shared memory.
template <class T, int kCount, class Combine>
__device__ __forceinline__ void reduce_over_block(T (&values)[kCount], Combine combine) {
  auto& of_warp = shared_as<T[kCount][kReducingWarps]>();
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    for (int step = 16; step; step /= 2) values[k] = combine(values[k], from_lane(values[k], step));
    if (threadIdx.x % 32 == 0) of_warp[k][threadIdx.x / 32] = values[k];
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    values[k] = of_warp[k][threadIdx.x % kReducingWarps];
    for (int step = kReducingWarps / 2; step; step /= 2) {
      values[k] = combine(values[k], from_lane(values[k], step));
    }
  }
  __syncthreads();
}

template <int kCount>
__device__ __forceinline__ void keep_larger(double (&largest)[kCount],
                                            const double (&values)[kCount]) {
#pragma unroll
  for (int k = 0; k < kCount; ++k) largest[k] = Larger{}(largest[k], values[k]);
}

}  // namespace solver
