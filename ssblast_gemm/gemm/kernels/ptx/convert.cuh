// Conversions between float32 and shorter floats, for every architecture from sm_75.
#pragma once

#include "gemm/kernels/elements.cuh"

namespace gemm::ptx {

// Rounds to nearest even, and puts `first` in the low half.
template <Element kElement>
__device__ __forceinline__ unsigned round_pair(float first, float second) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (kElement == Element::f16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
#else
  if constexpr (kElement == Element::f16) {
    asm("{ .reg .b16 x, y; cvt.rn.f16.f32 x, %1; cvt.rn.f16.f32 y, %2; mov.b32 %0, {x, y}; }"
        : "=r"(pair)
        : "f"(first), "f"(second));
  } else {
    const auto round = [](float value) {
      const unsigned bits = __float_as_uint(value);
      return value != value ? 0x7FFFu : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
    };
    pair = round(first) | round(second) << 16;
  }
#endif
  return pair;
}

// The value in the low half of `bits`.
template <Element kElement>
__device__ __forceinline__ float widen(unsigned bits) {
  if constexpr (kElement == Element::f16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
    return value;
  } else {
    return __uint_as_float(bits << 16);
  }
}

// One half of a pair of 16-bit values, in both halves. A multiplication does this for free.
__device__ __forceinline__ unsigned twice(unsigned pair, int half) {
  unsigned both;
  if (half) {
    asm("{ .reg .b16 x, y; mov.b32 {x, y}, %1; mov.b32 %0, {y, y}; }" : "=r"(both) : "r"(pair));
  } else {
    asm("{ .reg .b16 x, y; mov.b32 {x, y}, %1; mov.b32 %0, {x, x}; }" : "=r"(both) : "r"(pair));
  }
  return both;
}

// Multiplies the halves of two pairs of 16-bit floats, subnormals included. bfloat16 needs sm_80.
template <Element kElement>
__device__ __forceinline__ unsigned multiply_pairs(unsigned x, unsigned y) {
  unsigned product;
  if constexpr (kElement == Element::f16) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(x), "r"(y));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(x), "r"(y));
#else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(x), "r"(y), "r"(0x80008000u));
#endif
  }
  return product;
}

// Rounds to nearest, ties away from zero.
__device__ __forceinline__ unsigned round_to_tf32(unsigned bits) {
#if __CUDA_ARCH__ >= 800
  unsigned rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
  return rounded;
#else
  return (bits & 0x7F800000u) == 0x7F800000u ? bits : (bits + 0x1000u) & ~0x1FFFu;
#endif
}

}  // namespace gemm::ptx
