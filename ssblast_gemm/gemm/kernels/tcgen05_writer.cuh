// The warps of the Blackwell kernel that take the sums from tensor memory and write C.
#pragma once

#include "gemm/kernels/epilogue.cuh"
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
    const Output epilogue(params_.product);
    for (Tile tile; scheduler.next(tile);) {
      const int row = tile.row + first_row(), column = tile.column + first_column();
      if constexpr (Config::kDigits) {
        long long sums[1][kSums];
        add_diagonals(sums);
        write(epilogue, sums[0], row, column);
      } else {
        Accumulator sums[kSums] = {};
        if constexpr (Config::kScalesAlongK) {
          add_scaled_blocks(sums, row + lane_, column, scheduler.first_step, scheduler.end_step);
        } else if constexpr (G::kPromotes) {
#pragma unroll 1
          for (int step = scheduler.first_step; step < scheduler.end_step; ++step) {
            drain([&](int i, float sum) { sums[i] += sum; });
          }
        } else {
          drain([&](int i, Accumulator sum) { sums[i] = sum; });
        }
        write(epilogue, sums, row, column);
      }
    }
    if (Config::kBoxes > 0 && ptx::elect_one()) ptx::wait_for_tma_reads<0>();
  }

 private:
  using G = Geometry<Config>;
  using Accumulator = Sum<Config::kA>;
  using Output = Epilogue<Config::kOut, !Config::kScalesAlongK>;
  static constexpr int kSums = Config::kTileN / 2;
  static constexpr int kPiece = 16;  // The columns that are moved at a time; more would spill.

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

  // Rows past the edge take the last row's scale; their sums are never stored.
  __device__ static float scale_of(const Scale& scale, int row, int rows, int block) {
    if (!scale.data) return 1.0f;
    return scale.data[min(row, rows - 1) * scale.row_stride + block * scale.block_stride];
  }

  __device__ __forceinline__ void add_scaled_blocks(float (&sums)[kSums], int row, int column,
                                                    int first_block, int end_block) {
    const Product& product = params_.product;
    float* column_scales = shared_.column_scales[warp_];
    // Each block's scales are fetched while the one before is added.
    float next_a, next_b[kSums / 32];
    const auto fetch = [&](int block) {
      next_a = scale_of(product.a.scale, row, product.m, block);
#pragma unroll
      for (int i = 0; i < kSums / 32; ++i) {
        next_b[i] = scale_of(product.b.scale, column + 32 * i + lane_, product.n, block);
      }
    };
    fetch(first_block);
#pragma unroll 1
    for (int block = first_block; block < end_block; ++block) {
      const float row_scale = next_a;
#pragma unroll
      for (int i = 0; i < kSums / 32; ++i) column_scales[32 * i + lane_] = next_b[i];
      if (block + 1 < end_block) fetch(block + 1);
      // The warp meets at both ends of drain, which orders the uses of column_scales.
      drain([&](int i, float sum) { sums[i] = fmaf(sum, row_scale * column_scales[i], sums[i]); });
    }
  }

  // Writes this warp's 32 rows, which start at (row, column) of C.
  template <class Total>
  __device__ __forceinline__ void write(const Output& epilogue, const Total (&sums)[kSums], int row,
                                        int column) const {
    using Layout = RowLayout<16 / bytes_of(Config::kOut)>;
    constexpr int kBoxWidth = 128 / bytes_of(Config::kOut);
    unsigned char* box = shared_.boxes + Config::kBoxes * warp_ * shared_.kBoxBytes;
#pragma unroll
    for (int offset = 0; offset < kSums; offset += kPiece) {
      if constexpr (Config::kBoxes == 0) {
        epilogue.template store<Layout, kPiece>(sums + offset, row + lane_, column + offset);
      } else {
        const int in_box = offset % kBoxWidth;
        if (in_box == 0) {
          if (ptx::elect_one()) ptx::wait_for_tma_reads<0>();
          __syncwarp();
        }
        typename Output::Value values[kPiece];
        epilogue.template scale<Layout>(values, sums + offset, row + lane_, column + offset);
        Output::template stage<Layout, kPiece>(values, box, lane_, in_box);
        if (in_box + kPiece == kBoxWidth) send(epilogue, box, row, column + offset - in_box);
      }
    }
  }

  // The host picks boxes only when beta is 0, or 1 with a 32-bit C.
  __device__ void send(const Output& epilogue, const unsigned char* box, int row,
                       int column) const {
    ptx::fence_async_proxy();
    __syncwarp();
    if (!ptx::elect_one() || !epilogue.contains(row, column)) return;
    if (epilogue.beta() != 0) {
      ptx::tma_add(params_.c_map, column, row, box);
    } else {
      ptx::tma_store(params_.c_map, column, row, box);
    }
    ptx::commit_tma_stores();
  }

  const Params& params_;
  Stages<Config>& shared_;
  const int warp_, lane_;
  RingPosition<G::kAccumulators> accumulator_;
};

}  // namespace gemm::tcgen05
