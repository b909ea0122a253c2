// Moves the fields of fp8 and fp4 codes to where a 16-bit float has them, two values at a time.
//
// The exponent field is kept as it is, subnormals included, so each value shrinks by the
// difference of the two biases.
#pragma once

#include "gemm/kernels/elements.cuh"

namespace gemm {

// The code in bytes 1 and 3 of a word.
template <Element kFrom, Element kTo>
__device__ __forceinline__ unsigned widen_odd_bytes(unsigned bytes) {
  static_assert(kFrom == Element::e4m3 || kTo == Element::f16);
  if constexpr (kFrom == Element::e5m2) return bytes & 0xFF00FF00u;
  constexpr int kMoreBits = kTo == Element::f16 ? 1 : 4;  // In the exponent.
  const unsigned magnitudes = bytes >> kMoreBits & 0x7F007F00u >> kMoreBits;
  const unsigned carries = (magnitudes + (0x01000100u >> kMoreBits)) & 0x80008000u >> kMoreBits;
  const unsigned not_a_number = carries * ((1 << kMoreBits) - 1);
  return (bytes & 0x80008000u) | magnitudes | not_a_number;
}

// The two e2m1 codes of a byte. Each product is two copies of it, which do not overlap.
template <Element kTo>
__device__ __forceinline__ unsigned widen_nibbles(unsigned byte) {
  constexpr int kMantissaBit = kTo == Element::f16 ? 9 : 6;
  const unsigned magnitudes = byte * (0x1001u << kMantissaBit), signs = byte * 0x01001000u;
  return (magnitudes & 0x00070007u << kMantissaBit) | (signs & 0x80008000u);
}

}  // namespace gemm
