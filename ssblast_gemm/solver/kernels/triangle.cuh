// A triangle of a diagonal block in shared memory, and substitution with it on a tile of lines.
//
// A line is one panel's worth of a row left of U, or of a column right of L. Either is solved by
// the same recurrence: rows with U, and columns with L.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

constexpr int kLineWarps = 8, kLineThreads = 32 * kLineWarps;

enum class Line { row, column };

template <class T>
class Triangle {
  static constexpr int kWidth = kPanel<T>, kChunk = kWidth / kLineWarps, kVector = Vector<T>::kSize;

 public:
  template <Line kLine>
  __device__ __forceinline__ void load(const float* corner, long long pitch) {
    constexpr int kPerRow = kWidth / kVector, kPerChunk = kChunk / kVector;
#pragma unroll
    for (int turn = 0; turn < kWidth / kLineWarps; ++turn) {
      const int row = turn * kLineWarps + threadIdx.x / kPerRow, vector = threadIdx.x % kPerRow;
      const int down = row / kChunk, across = vector / kPerChunk;
      const int w = kLine == Line::row ? across : down, c = kLine == Line::row ? down : across;
      if (w >= c) {
        squares_[square(w, c)][row % kChunk][vector % kPerChunk] =
            reinterpret_cast<const Vector<T>*>(corner + row * pitch)[vector];
      }
    }
  }

  // One of U's pivots, after a load for rows.
  __device__ T diagonal(int i) const {
    const auto& own = squares_[square(i / kChunk, i / kChunk)];
    return own[i % kChunk][i % kChunk / kVector].at[i % kVector];
  }

  // Warp w keeps chunk w of every line in registers. Begins and ends with a barrier.
  template <Line kLine, int kLines>
  __device__ __forceinline__ void solve(T (&lines)[kLines][kWidth + 1]) const {
    constexpr int kEach = kLines / 32;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const auto weight = [&](int chunk, int from, int to) {
      const int row = kLine == Line::row ? from : to, column = kLine == Line::row ? to : from;
      return squares_[square(warp, chunk)][row][column / kVector].at[column % kVector];
    };
    const auto entry = [&](int chunk, int i) -> T& {
      return lines[i / kChunk * 32 + lane][chunk * kChunk + i % kChunk];
    };
    __syncthreads();
    T own[kEach][kChunk], solved[kEach][kChunk];
#pragma unroll
    for (int i = 0; i < kEach * kChunk; ++i) own[i / kChunk][i % kChunk] = entry(warp, i);
#pragma unroll 1
    for (int chunk = 0; chunk < kLineWarps; ++chunk) {
      if (warp == chunk) {
#pragma unroll
        for (int k = 0; k < kChunk; ++k) {
#pragma unroll
          for (int e = 0; e < kEach; ++e) {
            if (kLine == Line::row) own[e][k] = own[e][k] * reciprocal(weight(chunk, k, k));
#pragma unroll
            for (int i = k + 1; i < kChunk; ++i) {
              own[e][i] = multiply_add(-own[e][k], weight(chunk, k, i), own[e][i]);
            }
          }
        }
#pragma unroll
        for (int i = 0; i < kEach * kChunk; ++i) entry(chunk, i) = own[i / kChunk][i % kChunk];
      }
      __syncthreads();
      if (warp <= chunk) continue;
#pragma unroll
      for (int i = 0; i < kEach * kChunk; ++i) solved[i / kChunk][i % kChunk] = entry(chunk, i);
#pragma unroll
      for (int step = 0; step < kChunk * kChunk; ++step) {
        // In the order in which the square is stored.
        const int k = kLine == Line::row ? step / kChunk : step % kChunk;
        const int i = kLine == Line::row ? step % kChunk : step / kChunk;
#pragma unroll
        for (int e = 0; e < kEach; ++e) {
          own[e][i] = multiply_add(-solved[e][k], weight(chunk, k, i), own[e][i]);
        }
      }
    }
  }

 private:
  __device__ static int square(int w, int c) { return w * (w + 1) / 2 + c; }

  // Square (w, c) takes chunk c of a line to chunk w >= c.
  Vector<T> squares_[kLineWarps * (kLineWarps + 1) / 2][kChunk][kChunk / kVector];
};

}  // namespace solver
