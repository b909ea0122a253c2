// One warp-level product, d[16, 8] += A[16, 32 bytes] * B[8, 32 bytes]^T, on each generation.
#pragma once

#include "gemm/kernels/ptx/mma_sync.cuh"
#include "gemm/kernels/ptx/convert.cuh"

namespace gemm {

// kGeneration is 75, 80 or 89: the newest instructions that may be used, whatever the GPU.
template <int kGeneration, Element kA, Element kB>
struct MmaSync {
  static_assert(kGeneration >= 80 || (kA != Element::bf16 && kA != Element::tf32));
  static constexpr bool kWidens = is_fp8(kA) && kGeneration < 89;
  // What the sums must be multiplied by: see widen_odd_bytes.
  static constexpr float kCorrection =
      (kWidens && kA == Element::e4m3 ? 256 : 1) * (kWidens && kB == Element::e4m3 ? 256 : 1);

  __device__ __forceinline__ static void multiply(Sum<kA>* d, const unsigned (&a)[4], unsigned b0,
                                                  unsigned b1) {
    if constexpr (kWidens) {
      multiply_widened(d, a[0], a[1], b0);
      multiply_widened(d, a[2], a[3], b1);
    } else if constexpr (kA == Element::tf32) {
      using ptx::round_to_tf32;
      const unsigned rounded[4] = {round_to_tf32(a[0]), round_to_tf32(a[1]), round_to_tf32(a[2]),
                                   round_to_tf32(a[3])};
      ptx::mma_16x8<kA, kB>(d, rounded, round_to_tf32(b0), round_to_tf32(b1));
    } else if constexpr (kGeneration >= 80) {
      ptx::mma_16x8<kA, kB>(d, a, b0, b1);
    } else if constexpr (is_integer(kA)) {
      ptx::mma_8x8x16_integer<kA>(d, a[0], b0);
      ptx::mma_8x8x16_integer<kA>(d + 2, a[1], b0);
      ptx::mma_8x8x16_integer<kA>(d, a[2], b1);
      ptx::mma_8x8x16_integer<kA>(d + 2, a[3], b1);
    } else {
      ptx::mma_16x8x8_f16(d, a[0], a[1], b0);
      ptx::mma_16x8x8_f16(d, a[2], a[3], b1);
    }
  }

 private:
  // Bytes 1 and 3 as two float16, exactly. An e4m3 keeps its exponent field, so it shrinks by 2^8.
  template <Element kElement>
  __device__ __forceinline__ static unsigned widen_odd_bytes(unsigned bytes) {
    if constexpr (kElement == Element::e5m2) return bytes & 0xFF00FF00u;
    const unsigned magnitudes = bytes >> 1 & 0x3F803F80u;
    const unsigned not_a_number = (magnitudes + 0x00800080u) & 0x40004000u;
    return (bytes & 0x80008000u) | magnitudes | not_a_number;
  }

  // 16 bytes of K. They are taken out of order, but in the same order from A and from B.
  __device__ __forceinline__ static void multiply_widened(float* d, unsigned upper, unsigned lower,
                                                          unsigned b) {
    const unsigned a[4] = {widen_odd_bytes<kA>(upper << 8), widen_odd_bytes<kA>(lower << 8),
                           widen_odd_bytes<kA>(upper), widen_odd_bytes<kA>(lower)};
    MmaSync<kGeneration, Element::f16, Element::f16>::multiply(d, a, widen_odd_bytes<kB>(b << 8),
                                                               widen_odd_bytes<kB>(b));
  }
};

}  // namespace gemm
