// One tile of left @ right^T in float64, on the tensor cores.
#pragma once

#include "gemm/kernels/ptx/async_copy.cuh"
#include "solver/kernels/scalar.cuh"
#include "solver/kernels/tiles/view.cuh"

namespace solver {

constexpr int kTileThreads = 128, kStageDepth = 16, kStages = 3;

// A stage of one operand, which lies in shared memory as it does in global memory.
template <int kLines, bool kTransposed>
class Stage {
  static constexpr int kRun = kTransposed ? kLines : kStageDepth;
  static constexpr int kRuns = kLines * kStageDepth / kRun, kAtOnce = 2 * kTileThreads / kRun;

 public:
  // What lies past `lines` or past `depth` becomes zero.
  __device__ __forceinline__ void fetch(const View& from, int line, int lines, int k, int depth) {
    const int along = threadIdx.x % (kRun / 2) * 2, run = threadIdx.x / (kRun / 2);
    const int entries = (kTransposed ? lines - line : depth - k) - along;
    const int runs = (kTransposed ? depth - k : lines - line) - run;
    const long long pitch = kTransposed ? from.column_pitch : from.line_pitch;
    const double* place =
        from.first + ((kTransposed ? k : line) + run) * pitch + (kTransposed ? line : k) + along;
    const int bytes = 8 * min(max(entries, 0), 2);
#pragma unroll
    for (int i = 0; i < kRuns; i += kAtOnce) {
      gemm::ptx::copy_16_async(&at_[run + i][along], place + i * pitch, i < runs ? bytes : 0);
    }
  }

  __device__ double operator()(int line, int k) const {
    return kTransposed ? at_[k][line] : at_[line][k];
  }

 private:
  alignas(16) double at_[kRuns][kRun + 4];  // padded, so that a fragment is in different banks
};

// Each of the four warps keeps the sums of a quarter of the tile.
template <int kLines, bool kLeftTransposed, bool kRightTransposed>
class TileProduct {
  static constexpr int kDown = kLines / 32, kAcross = kTileColumns / 16;

 public:
  struct Operands {
    Stage<kLines, kLeftTransposed> left;
    Stage<kTileColumns, kRightTransposed> right;
  };

  // Calls visit(sum, line, column) for each of the thread's sums.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross * 4; ++i) {
      const int down = i / 4 / kAcross, across = i / 4 % kAcross;
      visit(sums_[down][across][i % 4], first_line() + 16 * down + i / 2 % 2 * 8 + lane() / 4,
            first_column() + 8 * across + lane() % 4 * 2 + i % 2);
    }
  }

  // Adds the stages from `begin` to `end`, which fetch(operands, stage) starts to copy.
  template <class Fetch>
  __device__ __forceinline__ void add(Operands (&ring)[kStages], int begin, int end, Fetch fetch) {
    const auto start = [&](int stage) {
      if (stage < end) fetch(ring[stage % kStages], stage);
      gemm::ptx::commit_copies();
    };
#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) start(begin + ahead);
#pragma unroll 1
    for (int stage = begin; stage < end; ++stage) {
      gemm::ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
      multiply(ring[stage % kStages], 0);
      start(stage + kStages - 1);
      multiply(ring[stage % kStages], 8);
    }
    __syncthreads();
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int first_line() { return threadIdx.x / 64 * (kLines / 2); }
  __device__ static int first_column() { return threadIdx.x / 32 % 2 * (kTileColumns / 2); }

  __device__ __forceinline__ void multiply(const Operands& operands, int first_k) {
    const int k = first_k + lane() % 4;
    double a[kDown][4], b[kAcross][2];
#pragma unroll
    for (int i = 0; i < 2 * kAcross; ++i) {
      b[i / 2][i % 2] = operands.right(first_column() + i / 2 * 8 + lane() / 4, k + i % 2 * 4);
    }
#pragma unroll
    for (int i = 0; i < 4 * kDown; ++i) {
      const int line = first_line() + i / 4 * 16 + i % 2 * 8 + lane() / 4;
      a[i / 4][i % 4] = operands.left(line, k + i / 2 % 2 * 4);
    }
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      ptx::mma_16x8x8(sums_[i / kAcross][i % kAcross], a[i / kAcross], b[i % kAcross]);
    }
  }

  double sums_[kDown][kAcross][4] = {};
};

}  // namespace solver
