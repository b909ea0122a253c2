// The activations of the epilogue. Each is within 2^-20 of its argument's size, and keeps a NaN.
#pragma once

#include "gemm/kernels/params.cuh"

namespace gemm {

// For silu_gate, this is the factor that the first column of a pair gives.
template <Activation kActivation>
__device__ __forceinline__ float activate(float x) {
  if constexpr (kActivation == Activation::relu) {
    return x < 0 ? 0.0f : x;
  } else if constexpr (kActivation == Activation::gelu) {
    return 0.5f * x * (1 + erff(x * 0.70710678f));
  } else {
    return __fdividef(x, 1 + __expf(-x));
  }
}

}  // namespace gemm
