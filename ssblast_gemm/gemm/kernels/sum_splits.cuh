// Finishes a split-K product whose partial sums were left in global memory. The order is fixed, so
// the result is the same on every run.
#pragma once

#include "gemm/kernels/epilogue.cuh"

namespace gemm {

// One thread for each element of C. Config gives kA, kOut and kScalesAlongK.
template <class Config>
__device__ __forceinline__ void sum_splits(const Params& params) {
  const Product& product = params.product;
  const long long elements = 1ll * product.m * product.n;
  const long long index = 1ll * blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= elements) return;
  const auto* partial = static_cast<const Sum<Config::kA>*>(params.partial_sums) + index;
  Sum<Config::kA> sum = 0;
#pragma unroll 4
  for (int split = 0; split < params.schedule.splits; ++split) {
    sum = wrapping_add(sum, partial[split * elements]);
  }
  Epilogue<Config::kOut, !Config::kScalesAlongK>(product).template store<RowLayout<1>, 1>(
      &sum, index / product.n, index % product.n);
}

}  // namespace gemm
