// The GEMM of Turing, Ampere, Ada and RTX 50: a software pipeline around mma.sync.
//
// Config gives, as constants:
//   kA, kB, kOut       the element types
//   kPlanes            2 for f16x2, else 1
//   kBlockScaled       whether scales change every 128 of K
//   kTileM, kTileN     the tile of C
//   kWarpsM, kWarpsN   how the warps divide it
//   kStages            the stages in shared memory; 2 on Turing, which has no cp.async
//   kGeneration        see MmaSync
#pragma once

#include "gemm/kernels/epilogue.cuh"
#include "gemm/kernels/mma_sync_instruction.cuh"
#include "gemm/kernels/mma_sync_loader.cuh"
#include "gemm/kernels/scheduler.cuh"
#include "runtime/kernels/ptx/sync.cuh"

namespace gemm {

template <class Config>
class MmaSyncGemm {
 public:
  __device__ explicit MmaSyncGemm(const Params& params)
      : problem_(params.problem),
        stages_(reinterpret_cast<Stage*>(dynamic_shared_memory())),
        scheduler_(params.problem, params.schedule),
        lane_(threadIdx.x % 32),
        warp_row_(threadIdx.x / 32 % Config::kWarpsM * kWarpM),
        warp_column_(threadIdx.x / 32 / Config::kWarpsM * kWarpN) {}

  __device__ __forceinline__ void run() {
    for (Tile tile; scheduler_.next(tile);) {
      Sums sums = {};
      multiply(sums, tile);
      const Epilogue<Config::kOut, !Config::kBlockScaled> epilogue(
          problem_, 1ll * scheduler_.split * problem_.m);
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
      __syncthreads();
    }
  }

 private:
  static constexpr int kThreads = 32 * Config::kWarpsM * Config::kWarpsN;
  static constexpr int kWarpM = Config::kTileM / Config::kWarpsM;
  static constexpr int kWarpN = Config::kTileN / Config::kWarpsN;
  static constexpr int kSlabs = kWarpM / 16;
  static constexpr int kTileK = 128 / Config::kPlanes / bytes_of(Config::kA);
  static constexpr int kStages = Config::kStages;
  static constexpr bool kAsync = Config::kGeneration >= 80;
  // As on Hopper, these types sum each stage from zero and add the stages up in float32.
  static constexpr bool kPromotes = is_fp8(Config::kA) || Config::kPlanes == 2;
  static_assert(kAsync || kStages == 2);
  static_assert(!Config::kBlockScaled || kTileK == kScaleBlock);

  using Instruction = MmaSync<Config::kGeneration, Config::kA, Config::kB>;
  using Sums = Sum<Config::kA>[kSlabs][kWarpN / 2];
  template <int kRows>
  using Loader = TileLoader<kRows, kThreads, Config::kPlanes, kAsync>;
  struct Stage {
    ChunkedTile<Config::kTileM> a;
    ChunkedTile<Config::kTileN> b;
  };

  // Where this thread's first sum belongs in C.
  __device__ Tile first_element(Tile tile) const {
    return {tile.row + warp_row_ + MmaLayout::first_row(lane_),
            tile.column + warp_column_ + MmaLayout::first_column(lane_)};
  }

  __device__ __forceinline__ void multiply(Sums& sums, Tile tile) const {
    const int first = scheduler_.first_step, end = scheduler_.end_step;
    const long long row_bytes = 1ll * problem_.k * bytes_of(Config::kA);
    Loader<Config::kTileM> a(problem_.a, tile.row, problem_.m, row_bytes, first);
    Loader<Config::kTileN> b(problem_.b, tile.column, problem_.n, row_bytes, first);
    RingPosition<kStages> filling, reading;
    const auto start_loads = [&](int step) {
      if (step < end) {
        a.start(stages_[filling.stage].a);
        b.start(stages_[filling.stage].b);
      }
      if constexpr (kAsync) ptx::commit_copies();
    };
    const auto finish_loads = [&](int step) {
      if (step < end) {
        a.finish(stages_[filling.stage].a);
        b.finish(stages_[filling.stage].b);
      }
      filling.advance();
    };

#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) {
      start_loads(first + ahead);
      finish_loads(first + ahead);
    }
#pragma unroll 1
    for (int step = first; step < end; ++step, reading.advance()) {
      if constexpr (kAsync) ptx::wait_for_copies<kStages - 2>();
      // This step's stage is now complete, and every warp has left the one that is refilled next.
      __syncthreads();
      Stage& stage = stages_[reading.stage];
      if constexpr (kPromotes) {
        start_loads(step + kStages - 1);
        multiply_and_promote(sums, stage, first_element(tile), step);
      } else {
        // The tensor cores are idle after the barrier, so they get work before copies are issued.
        constexpr int kFirst = kAsync ? 2 : 0;
        multiply_chunks<kFirst>(sums, stage, 0, 0);
        start_loads(step + kStages - 1);
        multiply_chunks<8 - kFirst>(sums, stage, kFirst, kFirst);
      }
      finish_loads(step + kStages - 1);
    }
  }

  // Adds the product of kChunks chunks of the stage's rows, from the given first ones.
  template <int kChunks>
  __device__ __forceinline__ void multiply_chunks(Sums& sums, Stage& stage, int a_chunk,
                                                  int b_chunk) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      unsigned a[kSlabs][4], b[4];
      const uint4* a_rows = stage.a.at(warp_row_ + lane_ % 16, a_chunk + chunk + lane_ / 16);
      const uint4* b_rows =
          stage.b.at(warp_column_ + lane_ / 16 * 8 + lane_ % 8, b_chunk + chunk + lane_ / 8 % 2);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) ptx::load_matrices(a[slab], a_rows + slab * 16 * 8);
#pragma unroll
      for (int column = 0; column < kWarpN; column += 16) {
        ptx::load_matrices(b, b_rows + column * 8);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          Instruction::multiply(sums[slab] + column / 2, a[slab], b[0], b[1]);
          Instruction::multiply(sums[slab] + column / 2 + 4, a[slab], b[2], b[3]);
        }
      }
    }
  }

  __device__ static float block_scale(const Scale& scale, int row, int rows, int block) {
    if (!Config::kBlockScaled || !scale.data) return 1.0f;
    return scale.data[min(row, rows - 1) * scale.row_stride + block * scale.block_stride];
  }

  __device__ __forceinline__ void multiply_and_promote(Sums& sums, Stage& stage, Tile first,
                                                       int step) const {
    float row_scales[2 * kSlabs], column_scales[kWarpN / 4];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      row_scales[i] = block_scale(problem_.a.scale, first.row + 8 * i, problem_.m, step);
    }
#pragma unroll
    for (int i = 0; i < kWarpN / 4; ++i) {
      column_scales[i] =
          block_scale(problem_.b.scale, first.column + i / 2 * 8 + i % 2, problem_.n, step);
    }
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
        const float scale = Instruction::kCorrection * row_scales[2 * slab + i / 2 % 2] *
                            column_scales[i / 4 * 2 + i % 2];
        sums[slab][i] = fmaf(partial[slab][i], scale, sums[slab][i]);
      }
    }
  }

  const Problem& problem_;
  Stage* const stages_;
  TileScheduler<Config::kTileM, Config::kTileN, kTileK> scheduler_;
  const int lane_, warp_row_, warp_column_;
};

template <class Config>
__device__ __forceinline__ void mma_sync_gemm(const Params& params) {
  MmaSyncGemm<Config>(params).run();
}

}  // namespace gemm
