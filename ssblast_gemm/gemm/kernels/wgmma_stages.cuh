// The shared memory of the Hopper kernel: a ring of operand stages, and the barriers that guard it.
#pragma once

#include "gemm/kernels/elements.cuh"
#include "gemm/kernels/ptx/cluster.cuh"

namespace gemm {

// A K-major tile as TMA writes it and wgmma reads it: rows of kRowBytes, swizzled at that width.
template <int kRows, int kRowBytes>
struct alignas(1024) SwizzledTile {
  static_assert(kRowBytes == 64 || kRowBytes == 128);
  unsigned char rows[kRows][kRowBytes];
};

// An address in shared memory as a descriptor holds it, in units of 16 bytes.
__device__ __forceinline__ unsigned descriptor_start(const void* first_row) {
  return (ptx::shared_address(first_row) & 0x3FFFF) / 16;
}

// The wgmma descriptor of such a tile's rows.
template <int kRowBytes>
__device__ __forceinline__ unsigned long long wgmma_descriptor(unsigned start) {
  constexpr unsigned long long kSwizzleMode = kRowBytes == 128 ? 1 : 2;
  constexpr unsigned long long kEightRows = 8 * kRowBytes / 16;
  return kSwizzleMode << 62 | kEightRows << 32 | start;
}

// families/wgmma.py computes the size of this struct; Config::kSharedBytes is its result.
template <class Config>
struct WgmmaStages {
  static constexpr int kConsumerWarps = 4 * Config::kConsumers;
  // A box of C on its way out: one warp's 16 rows, 128 bytes of each.
  static constexpr int kBoxBytes = 16 * 128;

  struct Stage {
    SwizzledTile<Config::kTileM, Config::kRowBytes> a[Config::kPlanes];
    SwizzledTile<Config::kTileN, Config::kRowBytes> b[Config::kPlanes];
  };
  struct alignas(16) Scales {
    float a[Config::kTileM];
    // In each 16 columns, the four that one thread multiplies are adjacent: see b_slot.
    float b[Config::kTileN];
  };

  Stage stages[Config::kStages];
  unsigned char boxes[Config::kBoxes ? kConsumerWarps * Config::kBoxes * kBoxBytes : 16];
  Scales scales[Config::kScalesAlongK ? Config::kStages : 1];
  // A stage is full once its loads have landed, and empty once the whole cluster has read it.
  unsigned long long full[Config::kStages];
  unsigned long long empty[Config::kStages];

  __device__ static int b_slot(int column) {
    return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2;
  }
};

}  // namespace gemm
