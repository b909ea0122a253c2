// The GEMM of Turing, Ampere, Ada and RTX 50: a software pipeline around mma.sync.
//
// Beside what params.cuh lists, Config gives:
//   kWarpsM, kWarpsN   how the warps divide the tile
//   kStages            the stages in shared memory; 2 on Turing, which has no cp.async
//   kGeneration        see MmaSync
#pragma once

#include "gemm/kernels/epilogue.cuh"
#include "gemm/kernels/mma_sync_instruction.cuh"
#include "gemm/kernels/mma_sync_loader.cuh"
#include "gemm/kernels/mma_sync_microscales.cuh"
#include "gemm/kernels/scheduler.cuh"
#include "runtime/kernels/ptx/sync.cuh"

namespace gemm {

template <class Config>
class MmaSyncGemm {
 public:
  __device__ explicit MmaSyncGemm(const Params& params)
      : params_(params),
        product_(params.product),
        stages_(reinterpret_cast<Stage*>(dynamic_shared_memory())),
        scheduler_(params.product, params.schedule),
        lane_(threadIdx.x % 32),
        warp_row_(threadIdx.x / 32 % Config::kWarpsM * kWarpM),
        warp_column_(threadIdx.x / 32 / Config::kWarpsM * kWarpN) {}

  // A CTA does one tile: the state of a loop over tiles would not fit in the registers.
  __device__ __forceinline__ void run() {
    if (threadIdx.x < 32) Epilogue<Config>::clear_rest(product_, lane_);
    if (Tile tile; scheduler_.next(tile)) {
      if constexpr (Config::kDigits && Config::kScalesAlongK) {
        BlockTotals<kSlabs, kWarpN / 2> totals;
        multiply_scaled_digits(totals, tile);
        write(totals.values, tile);
      } else if constexpr (Config::kDigits) {
        long long sums[kSlabs][kWarpN / 2];
        multiply_digits(sums, tile);
        write(sums, tile);
      } else {
        Sums sums = {};
        if constexpr (kAsync && !kPromotes && !kWeights) {
          multiply_ahead(sums, tile);
        } else {
          multiply(sums, tile, [](const Walk&) {});
        }
        write(sums, tile);
      }
    }
  }

 private:
  static constexpr int kThreads = 32 * Config::kWarpsM * Config::kWarpsN;
  static constexpr int kWarpM = Config::kTileM / Config::kWarpsM;
  static constexpr int kWarpN = Config::kTileN / Config::kWarpsN;
  static constexpr int kSlabs = kWarpM / 16, kStrips = kWarpN / 16;
  static constexpr bool kWeights = kHasWeights<Config>;
  // Whether the tensor cores apply block scales. A stage then holds 128 values of K.
  static constexpr bool kMicroscaled = Config::kValuesPerMicroscale != 0 && !kWeights;
  static constexpr int kChunksOfB = kMicroscaled ? bits_of(Config::kB) : 8;
  static constexpr int kChunksOfA = kWeights ? 16 : kChunksOfB;
  static constexpr int kTileK = 128 * kChunksOfA / Config::kPlanes / bits_of(Config::kA);
  static constexpr int kStages = Config::kStages;
  static constexpr bool kAsync = Config::kGeneration >= 80;
  // As on Hopper, these types sum each stage from zero and add the stages up in float32.
  static constexpr bool kPromotes = (is_fp8(Config::kA) && !kMicroscaled) || Config::kPlanes == 2;
  static_assert(!kMicroscaled || Config::kGeneration >= 120);
  static_assert(kAsync || kStages == 2);
  static_assert(!Config::kScalesAlongK || kTileK == kScaleBlock);

  using Instruction = MmaSync<Config::kGeneration, Config::kA, kWeights ? Config::kA : Config::kB>;
  using Walk = StepWalk<Config, kTileK>;
  using Sums = Sum<Config::kA>[kSlabs][kWarpN / 2];
  using Scales = ScaleFragments<kSlabs, kStrips>;
  template <int kRows, int kChunks>
  using Loader =
      typename Choose<kMicroscaled, MicroscaledLoader<Config, kRows, kThreads>,
                      TileLoader<kRows, kThreads, Config::kPlanes, kAsync, kChunks>>::Type;
  using LoaderA = Loader<Config::kTileM, kChunksOfA>;
  using LoaderB = typename Choose<kWeights, WeightLoader<Config, kThreads, kAsync>,
                                  Loader<Config::kTileN, kChunksOfB>>::Type;
  struct Stage {
    typename LoaderA::Stored a;
    typename LoaderB::Stored b;
  };
  static_assert(sizeof(Stage[kStages]) == Config::kSharedBytes);

  // The float32 scales of this thread's sums, in one block of K.
  struct BlockScales {
    float rows[2 * kSlabs], columns[kWarpN / 4];

    __device__ float of_row(int slab, int i) const { return rows[2 * slab + i / 2 % 2]; }
    __device__ float of_column(int i) const { return columns[i / 4 * 2 + i % 2]; }
  };

  struct Loaders {
    LoaderA a;
    LoaderB b;
  };

  // Where this thread's first sum belongs in C.
  __device__ Tile first_element(Tile tile) const {
    return {tile.row + warp_row_ + MmaLayout::first_row(lane_),
            tile.column + warp_column_ + MmaLayout::first_column(lane_), tile.member};
  }

  // The next stage is then complete, and every warp has left the one that is refilled next.
  __device__ __forceinline__ static void wait_for_stage() {
    if constexpr (kAsync) ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
  }

  template <class Accumulator>
  __device__ __forceinline__ void write(const Accumulator (&sums)[kSlabs][kWarpN / 2],
                                        Tile tile) const {
    Epilogue<Config> epilogue(product_, 1ll * scheduler_.split * product_.m);
    epilogue.move_to(tile);
    if constexpr (kWeights) {
      decoder().store(epilogue, sums[0], tile);
    } else {
      const Tile first = first_element(tile);
      constexpr int kWidth = kWarpN < 32 ? kWarpN : 32;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
        for (int offset = 0; offset < kWarpN; offset += kWidth) {
          epilogue.template store<MmaLayout, kWidth / 2>(
              sums[slab] + offset / 2, first.row + 16 * slab, first.column + offset);
        }
      }
    }
  }

  template <Element kElement>
  __device__ long long row_bytes() const {
    if constexpr (bits_of(kElement) < 8) return (1ll * product_.k * bits_of(kElement) + 7) / 8;
    return 1ll * product_.k * bytes_of(kElement);
  }

  __device__ __forceinline__ Loaders loaders_at(Tile tile, int a_step, int b_step) const {
    const long long a_bytes = Config::kDigits ? kEndlessK : row_bytes<Config::kA>();
    const long long b_bytes = kWeights ? row_bytes<Config::kB>() : a_bytes;
    return {{product_.a, tile.member, tile.row, product_.m, a_bytes, a_step},
            {product_.b, tile.member, tile.column, product_.n, b_bytes, b_step}};
  }

  // Calls after_step(walk) when each step has been added.
  template <class Work>
  __device__ __forceinline__ void multiply(Sums& sums, Tile tile, Work after_step) const {
    Walk walk = scheduler_.walk(params_), loading = walk;
    const int first = scheduler_.first_step, end = walk.end();
    Loaders loaders = loaders_at(tile, walk.a_step(), walk.b_step());
    RingPosition<kStages> filling, reading;
    const auto start_loads = [&](int step) {
      if (step < end) {
        loaders.a.start(stages_[filling.stage].a);
        loaders.b.start(stages_[filling.stage].b);
        if constexpr (Config::kDigits) follow(loading, loaders);
      }
      if constexpr (kAsync) ptx::commit_copies();
    };
    const auto finish_loads = [&](int step) {
      if (step < end) {
        loaders.a.finish(stages_[filling.stage].a);
        loaders.b.finish(stages_[filling.stage].b);
      }
      filling.advance();
    };

#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) {
      start_loads(first + ahead);
      finish_loads(first + ahead);
    }
#pragma unroll 1
    for (int step = first; step < end; ++step, walk.advance(), reading.advance()) {
      wait_for_stage();
      Stage& stage = stages_[reading.stage];
      start_loads(step + kStages - 1);
      if constexpr (kWeights) {
        multiply_weights(sums, stage, tile, step);
      } else if constexpr (kPromotes) {
        multiply_and_promote(sums, stage, first_element(tile), step);
      } else {
        multiply_chunks<8>(sums, stage, 0, 0);
      }
      finish_loads(step + kStages - 1);
      after_step(walk);
    }
  }

  // Advances the walk, and moves the loaders, which have gone one step on, to where it leads.
  __device__ __forceinline__ static void follow(Walk& walk, Loaders& loaders) {
    const int a_step = walk.a_step() + 1, b_step = walk.b_step() + 1;
    walk.advance();
    loaders.a.skip(walk.a_step() - a_step);
    loaders.b.skip(walk.b_step() - b_step);
  }

  __device__ __forceinline__ void multiply_digits(long long (&whole)[kSlabs][kWarpN / 2],
                                                  Tile tile) const {
    Sums sums;
    LowBytes<kSlabs, kWarpN / 2> low;
    low.start(sums, params_.digits);
    multiply(sums, tile, [&](const Walk& walk) {
      if (!walk.ends_sum() || walk.diagonal() == 0) return;
      low.shift(sums);
      if (walk.diagonal() == 2) prefetch_c(tile);
    });
    low.join(whole, sums);
  }

  __device__ __forceinline__ void multiply_scaled_digits(BlockTotals<kSlabs, kWarpN / 2>& totals,
                                                         Tile tile) const {
    Sums sums;
    BlockScales scales = {};
    totals.start(sums);
    multiply(sums, tile, [&](const Walk& walk) {
      if (!walk.ends_sum()) return;
      // They have two steps to arrive in.
      if (walk.diagonal() == 2) scales = block_scales(first_element(tile), walk.block());
      if (walk.to_come() == 3) prefetch_c(tile);
      totals.add(
          sums, walk.diagonal(), [&](int slab, int i) { return scales.of_row(slab, i); },
          [&](int i) { return scales.of_column(i); });
    });
  }

  // C can take as long to read as the digits to multiply, so the two should overlap.
  __device__ __forceinline__ void prefetch_c(Tile tile) const {
    using Value = Sum<Config::kOut>;
    constexpr int kInSector = 32 / sizeof(Value), kAcross = Config::kTileN / kInSector;
#pragma unroll 1
    for (int i = threadIdx.x; i < Config::kTileM * kAcross; i += kThreads) {
      const int row = tile.row + i / kAcross, column = tile.column + i % kAcross * kInSector;
      if (row >= product_.m || column >= product_.n) continue;
      ptx::prefetch_to_l2(static_cast<Value*>(product_.c.data) + row * product_.c.row_stride +
                          column);
    }
  }

  // Fragments are loaded a slice ahead, across the barrier too, so the tensor cores need not wait.
  // The last step, which alone may be ragged, is taken first: the loop has only whole ones to copy.
  __device__ __forceinline__ void multiply_ahead(Sums& sums, Tile tile) const {
    const int steps = scheduler_.end_step - scheduler_.first_step;
    if (steps == 0) return;
    Loaders last = loaders_at(tile, scheduler_.end_step - 1, scheduler_.end_step - 1);
    last.a.start(stages_[0].a);
    last.b.start(stages_[0].b);
    ptx::commit_copies();
    Loaders loaders = loaders_at(tile, scheduler_.first_step, scheduler_.first_step);
#pragma unroll
    for (int ahead = 1; ahead < kStages - 1; ++ahead) {
      loaders.a.copy_whole(stages_[ahead].a, ahead < steps);
      loaders.b.copy_whole(stages_[ahead].b, ahead < steps);
      ptx::commit_copies();
    }
    last.a.finish(stages_[0].a);
    last.b.finish(stages_[0].b);

    constexpr int kSlices = kChunksOfA / 2;
    RingPosition<kStages> filling = {kStages - 1}, reading;
    unsigned a[2][kSlabs][4], b[2][kStrips][4];
    Scales scales[2];
    const auto load_slice = [&](int slice) {
      Stage& stage = stages_[reading.stage];
      load_a(a[slice % 2], stage, 2 * slice);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) load_b(b[slice % 2][i], stage, 2 * slice, i);
      if constexpr (kMicroscaled) {
        scales[slice % 2].load(stage, slice, warp_row_, warp_column_, lane_);
      }
    };
    wait_for_stage();
    load_slice(0);
#pragma unroll 1
    for (int left = steps; left > 0; --left, filling.advance()) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) {
          ptx::commit_copies();
          wait_for_stage();
          reading.advance();
        }
        load_slice((slice + 1) % kSlices);
        if (slice == 0) loaders.a.copy_whole(stages_[filling.stage].a, left >= kStages);
        if (slice == kSlices / 2 - 1)
          loaders.b.copy_whole(stages_[filling.stage].b, left >= kStages);
#pragma unroll
        for (int i = 0; i < kStrips; ++i) {
          multiply_strip(sums, a[slice % 2], b[slice % 2][i], i, scales[slice % 2]);
        }
      }
    }
  }

  // Fragments hold two chunks of K: all of the warp's rows of A, or one strip of B.
  __device__ __forceinline__ void load_a(unsigned (&a)[kSlabs][4], Stage& stage, int chunk) const {
    const uint4* rows = stage.a.at(warp_row_ + lane_ % 16, chunk + lane_ / 16);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      ptx::load_matrices(a[slab], rows + slab * 16 * kChunksOfA);
  }
  __device__ __forceinline__ void load_b(unsigned (&b)[4], Stage& stage, int chunk,
                                         int strip) const {
    const uint4* rows =
        stage.b.at(warp_column_ + lane_ / 16 * 8 + lane_ % 8, chunk + lane_ / 8 % 2);
    ptx::load_matrices(b, rows + strip * 16 * kChunksOfB);
  }

  __device__ __forceinline__ static void multiply_strip(Sums& sums, const unsigned (&a)[kSlabs][4],
                                                        const unsigned (&b)[4], int strip,
                                                        const Scales& scales = {}) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto* d = sums[slab] + 8 * strip + 4 * half;
        if constexpr (kMicroscaled) {
          ptx::mma_16x8_scaled<Config::kA, Config::kB, Config::kValuesPerMicroscale>(
              d, a[slab], b[2 * half], b[2 * half + 1], scales.a[slab], scales.b[2 * strip + half]);
        } else {
          Instruction::multiply(d, a[slab], b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }

  // Adds the product of kChunks chunks of the stage's rows, from the given first ones.
  template <int kChunks>
  __device__ __forceinline__ void multiply_chunks(Sums& sums, Stage& stage, int a_chunk,
                                                  int b_chunk) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      unsigned a[kSlabs][4], b[4];
      load_a(a, stage, a_chunk + chunk);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        load_b(b, stage, b_chunk + chunk, strip);
        multiply_strip(sums, a, b, strip);
      }
    }
  }

  __device__ auto decoder() const {
    return WeightDecoder<Config>(product_, warp_column_ / 16, lane_);
  }

  // The weights are the instruction's first operand, and each 8 rows of A its second.
  __device__ __forceinline__ void multiply_weights(Sums& sums, Stage& stage, const Tile& tile,
                                                   int step) const {
    using Decoder = WeightDecoder<Config>;
    static_assert(Config::kWarpsM == 1 && kWarpN == 16);
    const auto scales = decoder().scales_of(stage.b, tile, step);
#pragma unroll
    for (int span = 0; span < Decoder::kSpans; ++span) {
      typename Decoder::Fragments weights;
      decoder().decode(weights, stage.b, scales, span);
      Sums partial = {};
      Sums& target = Decoder::kPromotes ? partial : sums;
#pragma unroll
      for (int i = 0; i < Decoder::kSlices; ++i) {
        unsigned a[kSlabs][4];
        load_a(a, stage, 2 * (span * Decoder::kSlices + i));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          Instruction::multiply(target[slab], weights[i], a[slab][0], a[slab][2]);
          Instruction::multiply(target[slab] + 4, weights[i], a[slab][1], a[slab][3]);
        }
      }
      if constexpr (Decoder::kPromotes) {
        Decoder::promote(sums[0], partial[0], scales, span);
      }
    }
  }

  __device__ __forceinline__ BlockScales block_scales(Tile first, int block) const {
    const auto at = [&](const Operand& operand, int row, int rows) {
      return Config::kScalesAlongK ? operand.scale.at(first.member, row, rows, block) : 1.0f;
    };
    BlockScales scales;
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i)
      scales.rows[i] = at(product_.a, first.row + 8 * i, product_.m);
#pragma unroll
    for (int i = 0; i < kWarpN / 4; ++i) {
      scales.columns[i] = at(product_.b, first.column + i / 2 * 8 + i % 2, product_.n);
    }
    return scales;
  }

  __device__ __forceinline__ void multiply_and_promote(Sums& sums, Stage& stage, Tile first,
                                                       int step) const {
    const BlockScales scales = block_scales(first, step);
    Sums partial = {};
    if constexpr (Config::kPlanes == 2) {
      // The small products come first, while the sum is still small enough to hold them.
      multiply_chunks<4>(partial, stage, 4, 0);
      multiply_chunks<4>(partial, stage, 0, 4);
    }
    multiply_chunks<8 / Config::kPlanes>(partial, stage, 0, 0);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kWarpN / 2; ++i) {
        const float scale = Instruction::kCorrection * scales.of_row(slab, i) * scales.of_column(i);
        sums[slab][i] = fmaf(partial[slab][i], scale, sums[slab][i]);
      }
    }
  }

  const Params& params_;
  const Product& product_;
  Stage* const stages_;
  TileScheduler<Config, kTileK> scheduler_;
  const int lane_, warp_row_, warp_column_;
};

template <class Config>
__device__ __forceinline__ void mma_sync_gemm(const Params& params) {
  MmaSyncGemm<Config>(params).run();
}

}  // namespace gemm
