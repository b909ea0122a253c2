#pragma once

#include "emulated_type.h"

namespace gemm::ptx {

template <Element kElement>
unsigned round_pair(float first, float second) {
  return emulator::round_to_16_bits(emulated(kElement), first) |
         unsigned{emulator::round_to_16_bits(emulated(kElement), second)} << 16;
}

template <Element kElement>
float widen(unsigned bits) {
  return emulator::decode(emulated(kElement), bits);
}

inline unsigned twice(unsigned pair, int half) { return (pair >> 16 * half & 0xFFFF) * 0x10001; }

template <Element kElement>
unsigned multiply_pairs(unsigned x, unsigned y) {
  return round_pair<kElement>(widen<kElement>(x) * widen<kElement>(y),
                              widen<kElement>(x >> 16) * widen<kElement>(y >> 16));
}

inline unsigned round_to_tf32(unsigned bits) {
  return isnan(__uint_as_float(bits)) ? bits : (bits + 0x1000) & ~0x1FFF;
}

}  // namespace gemm::ptx
