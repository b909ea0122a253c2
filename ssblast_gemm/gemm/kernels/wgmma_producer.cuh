// The warps of the Hopper kernel that fill the stages.
#pragma once

#include "gemm/kernels/ptx/async_copy.cuh"
#include "gemm/kernels/ptx/tma.cuh"
#include "gemm/kernels/scheduler.cuh"
#include "gemm/kernels/wgmma_stages.cuh"

namespace gemm {

template <class Config>
using WgmmaScheduler =
    TileScheduler<Config::kTileM, Config::kTileN, Config::kRowBytes / bytes_of(Config::kA)>;

// This CTA's slice of an operand's tile, which it loads for all the CTAs that share the tile.
struct SharedSlice {
  int first_row;
  unsigned short ranks;  // Zero if no other CTA shares it.

  __device__ SharedSlice(int tile_rows, int sharers, int index, int first_rank, int rank_stride)
      : first_row(tile_rows / sharers * index), ranks(0) {
    for (int i = 0; sharers > 1 && i < sharers; ++i) ranks |= 1 << (first_rank + i * rank_stride);
  }

  template <class TileStorage>
  __device__ void load(TileStorage& tile, const TensorMap& map, int k, int tile_row,
                       unsigned long long* barrier) const {
    if (ranks) {
      ptx::tma_load_multicast(tile.rows[first_row], map, k, tile_row + first_row, barrier, ranks);
    } else {
      ptx::tma_load(tile.rows, map, k, tile_row, barrier);
    }
  }
};

// Brings the tile of C that will be added to into L2 during the last steps, 16 rows at a time.
template <class Config>
class OutputPrefetcher {
 public:
  // Digits have many steps and a large C, so they leave up to four steps between two requests.
  __device__ explicit OutputPrefetcher(int steps)
      : pause_bits_(Config::kDigits ? (steps >= 2 * kBands) + (steps >= 4 * kBands) : 0) {}

  __device__ __forceinline__ void continue_at(const Params& params, Tile tile, int to_come) const {
    if (to_come & (1 << pause_bits_) - 1) return;
    const int row = 16 * (to_come >> pause_bits_);
    if (kHasMap && params.product.beta != 0 && row < Config::kTileM) {
#pragma unroll 1
      for (int column = 0; column < kColumns; column += 128 / bytes_of(Config::kOut)) {
        ptx::tma_prefetch(params.c_map, tile.column + column, tile.row + row);
      }
    }
  }

 private:
  static constexpr bool kHasMap = Config::kBoxes > 0 || Config::kDigits;
  static constexpr int kBands = Config::kTileM / 16;
  // More than this of each row, from every SM, would crowd the operands out of the cache.
  static constexpr int kMostColumns = 1024 / bytes_of(Config::kOut);
  static constexpr int kColumns = Config::kTileN < kMostColumns ? Config::kTileN : kMostColumns;

  const int pause_bits_;
};

// Run by one thread.
template <class Config>
__device__ __forceinline__ void load_operands(const Params& params, WgmmaStages<Config>& shared) {
  constexpr int kTileK = Config::kRowBytes / bytes_of(Config::kA);
  const int cluster_m = params.schedule.cluster_m, cluster_n = params.schedule.cluster_n;
  WgmmaScheduler<Config> scheduler(params.product, params.schedule);
  const SharedSlice a(Config::kTileM, cluster_n, scheduler.rank_n, scheduler.rank_m, cluster_m);
  const SharedSlice b(Config::kTileN, cluster_m, scheduler.rank_m, scheduler.rank_n * cluster_m, 1);

  Tile tile;
  scheduler.next(tile);  // No launch has more CTAs than tiles.
  if (!params.overlap) ptx::wait_for_previous_kernel();

  RingPosition<Config::kStages> ring;
  do {
    auto walk = scheduler.template walk<Config::kDigits>(params);
    const OutputPrefetcher<Config> c(walk.to_come() + 1);
#pragma unroll 1
    for (; !walk.is_done(); walk.advance(), ring.advance()) {
      auto& stage = shared.stages[ring.stage];
      unsigned long long* full = &shared.full[ring.stage];
      ptx::wait_for_phase(&shared.empty[ring.stage], ring.phase ^ 1);
      ptx::arrive_expecting_bytes(full, sizeof stage);
#pragma unroll
      for (int plane = 0; plane < Config::kPlanes; ++plane) {
        a.load(stage.a[plane], params.a_maps[plane], walk.a_step() * kTileK, tile.row, full);
        b.load(stage.b[plane], params.b_maps[plane], walk.b_step() * kTileK, tile.column, full);
      }
      c.continue_at(params, tile, walk.to_come());
    }
  } while (scheduler.next(tile));
}

__device__ const float kUnitScale = 1.0f;

// Run by one warp for each operand. Plain copies, unlike TMA, take scales with any strides.
template <class Config, bool kOfA>
__device__ __forceinline__ void load_scales(const Params& params, WgmmaStages<Config>& shared,
                                            int lane) {
  const Product& product = params.product;
  const Scale& scale = kOfA ? product.a.scale : product.b.scale;
  const int slot = kOfA ? lane : shared.b_slot(lane);
  WgmmaScheduler<Config> scheduler(product, params.schedule);

  RingPosition<Config::kStages> ring;
  for (Tile tile; scheduler.next(tile);) {
    const int row = (kOfA ? tile.row : tile.column) + lane;
    const int rows =
        min((kOfA ? product.m : product.n) - row, (kOfA ? Config::kTileM : Config::kTileN) - lane);
    const float* source = (scale.data ? scale.data : &kUnitScale) + row * scale.row_stride +
                          scheduler.first_step * scale.block_stride;
#pragma unroll 1
    for (int step = scheduler.first_step; step < scheduler.end_step; ++step, ring.advance()) {
      float* target = (kOfA ? shared.scales[ring.stage].a : shared.scales[ring.stage].b) + slot;
      ptx::wait_for_phase(&shared.empty[ring.stage], ring.phase ^ 1);
      // Slots of rows outside C keep stale values, which reach only sums that are never stored.
#pragma unroll 1
      for (int i = 0; i < rows; i += 32) {
        ptx::copy_4_async(target + i, source + i * scale.row_stride);
      }
      ptx::arrive_after_copies(&shared.full[ring.stage]);
      source += scale.block_stride;
    }
  }
  // The warp must outlive its copies.
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace gemm
