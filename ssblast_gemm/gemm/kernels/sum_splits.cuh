// Finishes a split-K product whose partial sums were left in global memory. The order is fixed, so
// the result is the same on every run.
#pragma once

#include "gemm/kernels/epilogue.cuh"

namespace gemm {

// One thread for each element of C. Config's kA is the type of the sums.
template <class Config>
__device__ __forceinline__ void sum_splits(const Params& params) {
  constexpr int kFold = Epilogue<Config>::kFold;
  const Product& product = params.product;
  const long long elements = 1ll * product.m * product.n;
  const long long index = (1ll * blockIdx.x * blockDim.x + threadIdx.x) * kFold;
  if (index >= elements) return;
  const auto* partial = static_cast<const Sum<Config::kA>*>(params.partial_sums) + index;
  Sum<Config::kA> sums[kFold] = {};
#pragma unroll 4
  for (int split = 0; split < params.schedule.splits; ++split) {
#pragma unroll
    for (int i = 0; i < kFold; ++i) sums[i] = wrapping_add(sums[i], partial[split * elements + i]);
  }
  Epilogue<Config>(product).template store<RowLayout<kFold>, kFold>(sums, index / product.n,
                                                                    index % product.n);
}

}  // namespace gemm
