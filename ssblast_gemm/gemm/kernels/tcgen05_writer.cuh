// The warps of the Blackwell kernel that take the sums from tensor memory and write C.
#pragma once

#include "gemm/kernels/gather_splits.cuh"
#include "gemm/kernels/ptx/tcgen05.cuh"
#include "gemm/kernels/tcgen05_stages.cuh"

namespace gemm::tcgen05 {

// A thread owns half a row of the tile. It moves all of it to registers before it writes any, so
// the next tile starts at once, even where the scales leave room for only one accumulator.
template <class Config>
class Writer {
 public:
  // `warp` counts from the first writer, which starts a warpgroup.
  __device__ Writer(const Params& params, Stages<Config>& shared, int warp, int lane)
      : params_(params), shared_(shared), warp_(warp), lane_(lane) {}

  __device__ __forceinline__ void run() {
    typename G::Scheduler scheduler(params_.product, params_.schedule);
    Output epilogue(params_.product);
    for (Tile tile; scheduler.next(tile);) {
      epilogue.move_to(tile);
      if constexpr (Config::kDigits) {
        long long sums[1][kSums];
        add_diagonals(sums);
        write(epilogue, sums[0], tile);
      } else {
        Accumulator sums[kSums] = {};
        if constexpr (Config::kScalesAlongK) {
          add_scaled_blocks(sums, tile, scheduler.first_step, scheduler.end_step);
        } else if constexpr (G::kPromotes) {
#pragma unroll 1
          for (int step = scheduler.first_step; step < scheduler.end_step; ++step) {
            drain([&](int i, float sum) { sums[i] += sum; });
          }
        } else {
          drain([&](int i, Accumulator sum) { sums[i] = sum; });
        }
        if constexpr (kSplittable<Config>) {
          const int split = scheduler.split, splits = params_.schedule.splits;
          if (splits > 1 &&
              !gather_splits<Config>(sums, shared_.stages, warp_, lane_, split, splits))
            continue;
        }
        write(epilogue, sums, tile);
      }
    }
    if (Config::kBoxes > 0 && ptx::elect_one()) ptx::wait_for_tma_reads<0>();
  }

 private:
  using G = Geometry<Config>;
  using Accumulator = Sum<Config::kA>;
  using Output = Epilogue<Config>;
  static constexpr int kSums = Config::kTileN / 2;
  static constexpr int kPiece = 16;  // The columns that are moved at a time; more would spill.
  static constexpr int kFold = Output::kFold;
  static constexpr int kRowBytes = kSums / kFold * bytes_of(Config::kOut) < 128 ? 64 : 128;

  __device__ int first_row() const { return warp_ % 4 * 32; }
  __device__ int first_column() const { return warp_ / 4 * kSums; }

  // Passes each of this thread's sums in the next accumulator to take(index, sum), and frees it.
  template <class Take>
  __device__ __forceinline__ void drain(Take take) {
    const unsigned address = shared_.tensor_memory + (first_row() << 16) +
                             G::accumulator_column(accumulator_.stage) + first_column();
    ptx::wait_for_phase(&shared_.summed[accumulator_.stage], accumulator_.phase);
    __syncwarp();
    fence_after_wait();
#pragma unroll
    for (int offset = 0; offset < kSums; offset += kPiece) {
      unsigned cells[kPiece];
      load(cells, address + offset);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        if constexpr (is_integer(Config::kA)) {
          take(offset + i, static_cast<int>(cells[i]));
        } else {
          take(offset + i, __uint_as_float(cells[i]));
        }
      }
    }
    fence_before_signal();
    __syncwarp();
    if (lane_ == 0) {
      unsigned long long* drained = &shared_.drained[accumulator_.stage];
      Config::kCtas == 1 ? ptx::arrive(drained) : ptx::arrive_in_cta(drained, 0);
    }
    accumulator_.advance();
  }

  // Each diagonal has been summed from zero, in an accumulator of its own.
  __device__ __forceinline__ void add_diagonals(long long (&whole)[1][kSums]) {
    int sums[1][kSums];
    LowBytes<1, kSums> low;
    low.start(sums, params_.digits);
#pragma unroll 1
    for (int diagonal = params_.digits - 1; diagonal >= 0; --diagonal) {
      drain([&](int i, int sum) { sums[0][i] += sum; });
      if (diagonal > 0) low.shift(sums);
    }
    low.join(whole, sums);
  }

  __device__ __forceinline__ void add_scaled_blocks(float (&sums)[kSums], const Tile& tile,
                                                    int first_block, int end_block) {
    constexpr int kShares = ceil_div(kSums, 32);
    const Product& product = params_.product;
    const int row = tile.row + first_row() + lane_, column = tile.column + first_column();
    const int own = lane_ % kSums;
    float* column_scales = shared_.column_scales[warp_];
    // Each block's scales are fetched while the one before is added.
    float next_a, next_b[kShares];
    const auto fetch = [&](int block) {
      next_a = product.a.scale.at(tile.member, row, product.m, block);
#pragma unroll
      for (int i = 0; i < kShares; ++i) {
        next_b[i] = product.b.scale.at(tile.member, column + 32 * i + own, product.n, block);
      }
    };
    fetch(first_block);
#pragma unroll 1
    for (int block = first_block; block < end_block; ++block) {
      const float row_scale = next_a;
#pragma unroll
      for (int i = 0; i < kShares; ++i) column_scales[32 * i + own] = next_b[i];
      if (block + 1 < end_block) fetch(block + 1);
      // The warp meets at both ends of drain, which orders the uses of column_scales.
      drain([&](int i, float sum) { sums[i] = fmaf(sum, row_scale * column_scales[i], sums[i]); });
    }
  }

  // Writes this warp's 32 rows of a tile.
  template <class Total>
  __device__ __forceinline__ void write(const Output& epilogue, const Total (&sums)[kSums],
                                        const Tile& tile) const {
    using Layout = RowLayout<16 / bytes_of(Config::kOut) * kFold>;
    constexpr int kBoxWidth = kRowBytes / bytes_of(Config::kOut) * kFold;
    const int row = tile.row + first_row(), column = tile.column + first_column();
    // The rows before its group's first, at which a block-scaled tile may start.
    const int skipped = Output::kGroups ? max(tile.first_row - row, 0) : 0;
    unsigned char* box = shared_.boxes + Config::kBoxes * warp_ * shared_.kBoxBytes;
#pragma unroll
    for (int offset = 0; offset < kSums; offset += kPiece) {
      if constexpr (Config::kBoxes == 0) {
        if (Output::kGroups && lane_ < skipped) return;
        epilogue.template store<Layout, kPiece>(sums + offset, row + lane_, column + offset);
      } else {
        const int in_box = offset % kBoxWidth;
        if (in_box == 0) {
          if (ptx::elect_one()) ptx::wait_for_tma_reads<0>();
          __syncwarp();
        }
        typename Output::Value values[kPiece / kFold];
        epilogue.template finish<Layout>(values, sums + offset, row + lane_, column + offset);
        Output::template stage<Layout, kPiece / kFold, kRowBytes>(values, box, lane_, in_box);
        if (in_box + kPiece == kBoxWidth) {
          send(epilogue, box, row, column + offset - in_box, skipped);
        }
      }
    }
  }

  // The host picks boxes only when beta is 0, or 1 with a 32-bit C. TMA knows the edges of C, but
  // not those of a group.
  __device__ void send(const Output& epilogue, const unsigned char* box, int row, int column,
                       int skipped) const {
    ptx::fence_async_proxy();
    __syncwarp();
    if (Output::kGroups && (skipped > 0 || row + 32 > epilogue.end_row())) {
      epilogue.template store_box<kRowBytes>(box, row, column, skipped, 32);
      __syncwarp();
      return;
    }
    if (!ptx::elect_one() || !epilogue.contains(row, column)) return;
    if (epilogue.beta() != 0) {
      ptx::tma_add(params_.c_map, epilogue.corner(row, column), box);
    } else {
      ptx::tma_store(params_.c_map, epilogue.corner(row, column), box);
    }
    ptx::commit_tma_stores();
  }

  const Params& params_;
  Stages<Config>& shared_;
  const int warp_, lane_;
  RingPosition<G::kAccumulators> accumulator_;
};

}  // namespace gemm::tcgen05
