#pragma once

#include "emulated_type.h"

namespace gemm::ptx {

inline void load_matrices(unsigned (&fragments)[4], const void* row) {
  const unsigned address = emulator::shared_address(row);
  if (address % 16) emulator::fail("ldmatrix row 0x%x is misaligned", address);
  const emulator::Lanes rows(~0u, *reinterpret_cast<uint4*>(emulator::shared_pointer(address, 16)));
  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i) {
    const uint4 words = rows[8 * i + lane / 4];
    fragments[i] = (&words.x)[lane % 4];
  }
}

// One lane's registers, for kHalves groups of 8 rows and kDepth steps of 16 bytes along K.
template <int kHalves, int kDepth>
struct MmaOperands {
  unsigned a[kDepth][kHalves], b[kDepth];
};

// A row of either operand is spread over four lanes, a word to each.
template <Element kA, Element kB, int kHalves, int kDepth>
void warp_mma(Sum<kA>* d, const MmaOperands<kHalves, kDepth>& own) {
  const emulator::Exchange& all = emulator::warp_exchange(~0u, &own, sizeof own);
  if (all.present != ~0u) emulator::fail("mma.sync needs the whole warp");
  const auto of = [&](int lane) { return reinterpret_cast<decltype(&own)>(all.lanes[lane]); };
  const int lane = emulator::lane();
  for (int i = 0; i < 2 * kHalves; ++i) {
    unsigned a[4 * kDepth], b[4 * kDepth];
    for (int word = 0; word < 4 * kDepth; ++word) {
      a[word] = of(lane / 4 * 4 + word % 4)->a[word / 4][i / 2];
      b[word] = of((lane % 4 * 2 + i % 2) * 4 + word % 4)->b[word / 4];
    }
    emulator::accumulate(d[i], emulator::dot(emulated(kA), a, emulated(kB), b, sizeof a));
  }
}

template <Element kA, Element kB>
void mma_16x8(Sum<kA>* d, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  warp_mma<kA, kB>(d, MmaOperands<2, 2>{{{a[0], a[1]}, {a[2], a[3]}}, {b0, b1}});
}

inline void mma_16x8x8_f16(float* d, unsigned a0, unsigned a1, unsigned b) {
  warp_mma<Element::f16, Element::f16>(d, MmaOperands<2, 1>{{{a0, a1}}, {b}});
}

template <Element kElement>
void mma_8x8x16_integer(int* d, unsigned a, unsigned b) {
  warp_mma<kElement, kElement>(d, MmaOperands<1, 1>{{{a}}, {b}});
}

}  // namespace gemm::ptx
