// How the Blackwell kernel divides its shared memory and tensor memory.
#pragma once

#include "gemm/kernels/scheduler.cuh"
#include "gemm/kernels/tcgen05_descriptors.cuh"
#include "gemm/kernels/wgmma_stages.cuh"

namespace gemm::tcgen05 {

constexpr int kTileM = 128;     // For each CTA: a row of C to each lane of tensor memory.
constexpr int kRowBytes = 128;  // Of K in one stage.
constexpr int kMmaBytes = 32;   // Of K in one instruction.
constexpr int kTensorColumns = 512;
constexpr int kWriterWarps = 8;

// All that follows from a Config.
template <class Config>
struct Geometry {
  static constexpr bool kMicroscaled = Config::kValuesPerMicroscale != 0;
  static constexpr int kValuesPerScale = kMicroscaled ? Config::kValuesPerMicroscale : 1;
  static constexpr Microscale kMicroscale = !kMicroscaled           ? Microscale::none
                                            : kValuesPerScale == 16 ? Microscale::ue4m3
                                                                    : Microscale::ue8m0;
  static constexpr Kind kKind = kind_of(Config::kA, kMicroscale);
  static constexpr int kBits = bits_of(Config::kA);
  // Block-scaled fp4 stays two to a byte; other fp4 and fp6 take a byte each in shared memory.
  static constexpr bool kPadded = kBits < 8 && !kMicroscaled;
  static constexpr int kTileK = kPadded ? kRowBytes : kRowBytes * 8 / kBits;
  // A stage's step in the tensor maps, where block-scaled fp4 is described as bytes.
  static constexpr int kMapStep = kBits < 8 ? kRowBytes : kTileK;
  // A pair shares B: each CTA holds half of its rows, but all of its scales.
  static constexpr int kRowsOfB = Config::kTileN / Config::kCtas;

  static constexpr int kChunks = kMicroscaled ? kTileK / kValuesPerScale / 4 : 0;  // Along K.
  static constexpr int kChunkRowsOfB = ceil_div(Config::kTileN, 128);
  // A narrower tile uses half of B's chunks, and no instruction can start on a quarter of one.
  static_assert(!kMicroscaled || Config::kTileN % 64 == 0);

  static constexpr int kLoadedBytes = Config::kPlanes * (kTileM + kRowsOfB) * kTileK * kBits / 8 +
                                      (1 + kChunkRowsOfB) * kChunks * kChunkBytes;

  // Each stage has its own columns for scales, as PTX does not order a copy after an earlier mma.
  static constexpr int kScaleColumns = (1 + kChunkRowsOfB) * kChunks * kChunkColumns;
  static constexpr int kAccumulators =
      (kTensorColumns - Config::kStages * kScaleColumns) / Config::kTileN;
  static_assert(kAccumulators >= 1, "the sums and scales must fit in tensor memory");

  // Where scales change along K, or the tensor cores' truncation would cost f16x2 its accuracy,
  // every stage starts a new sum, and these are added up in registers.
  static constexpr bool kPromotes = Config::kScalesAlongK || Config::kPlanes == 2;

  // A's rows must start where its chunks of scales do, even if their group starts later.
  using Scheduler = TileScheduler<Config, kTileK, kMicroscaled ? kTileM : 1>;

  __device__ static unsigned accumulator_column(int index) { return index * Config::kTileN; }
  __device__ static unsigned scale_column(int stage) {
    return accumulator_column(kAccumulators) + stage * kScaleColumns;
  }
};

// families/tcgen05.py computes the size of this struct; Config::kSharedBytes is its result.
template <class Config>
struct Stages {
  using G = Geometry<Config>;
  static constexpr int kBoxBytes = 32 * 128;  // One warp's rows of C on their way out.
  static constexpr int kScaleBytes = G::kChunks * kChunkBytes;

  struct Stage {
    SwizzledTile<kTileM> a[Config::kPlanes];
    SwizzledTile<G::kRowsOfB> b[Config::kPlanes];
  };

  Stage stages[Config::kStages];
  unsigned char boxes[Config::kBoxes ? kWriterWarps * kBoxBytes : 128];
  // For each stage, the chunks of A's 128 rows and then those of each 128 of B's.
  unsigned char microscales[Config::kStages][1 + G::kChunkRowsOfB][kScaleBytes ? kScaleBytes : 16];
  // Each writer warp's share of B's float32 scales for the current block of K.
  alignas(16) float column_scales[kWriterWarps][Config::kScalesAlongK ? Config::kTileN / 2 : 4];

  // In a pair, the first CTA's `full` and `drained` speak for both.
  unsigned long long full[Config::kStages], empty[Config::kStages];
  unsigned long long summed[G::kAccumulators], drained[G::kAccumulators];
  unsigned tensor_memory;
};

}  // namespace gemm::tcgen05
