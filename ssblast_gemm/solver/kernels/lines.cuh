// A tile of lines in shared memory, and forward substitution on all of them.
//
// A line is one panel's worth of a row left of U, or of a column right of L. Either is solved by
// the same recurrence over a triangle of the diagonal block.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

constexpr int kLineWarps = 8, kLineThreads = 32 * kLineWarps;

enum class Line { row, column };

template <class T, int kLines>
struct alignas(16) LineTile {
  static constexpr int kWidth = kPanel<T>, kChunk = kWidth / kLineWarps, kEach = kLines / 32;
  static constexpr int kVector = Vector<T>::kSize, kTurns = kLines * kWidth / kLineThreads;

  // The triangle in squares of kChunk; square(w, c) takes chunk c of a line to chunk w >= c.
  Vector<T> squares[kLineWarps * (kLineWarps + 1) / 2][kChunk][kChunk / kVector];
  T at[kLines][kWidth + 1];  // padded: lanes run across lines in the solve, along them elsewhere

  __device__ static int square(int w, int c) { return w * (w + 1) / 2 + c; }

  // Calls visit(line, i) for the thread's share, in the order that coalesces for this kind.
  template <Line kLine, class Visit>
  __device__ __forceinline__ static void for_each(Visit visit) {
#pragma unroll 16
    for (int turn = 0; turn < kTurns; ++turn) {
      const int index = turn * kLineThreads + threadIdx.x;
      if constexpr (kLine == Line::row) {
        visit(index / kWidth, index % kWidth);
      } else {
        visit(index % kLines, index / kLines);
      }
    }
  }

  // Rows are solved with U, and columns with L.
  template <Line kLine>
  __device__ __forceinline__ void load_triangle(const float* corner, long long pitch) {
    constexpr int kPerRow = kWidth / kVector, kPerChunk = kChunk / kVector;
#pragma unroll
    for (int turn = 0; turn < kWidth / kLineWarps; ++turn) {
      const int row = turn * kLineWarps + threadIdx.x / kPerRow, vector = threadIdx.x % kPerRow;
      const int down = row / kChunk, across = vector / kPerChunk;
      const int w = kLine == Line::row ? across : down, c = kLine == Line::row ? down : across;
      if (w >= c) {
        squares[square(w, c)][row % kChunk][vector % kPerChunk] =
            reinterpret_cast<const Vector<T>*>(corner + row * pitch)[vector];
      }
    }
  }

  // Warp w keeps chunk w of every line in registers. Begins and ends with a barrier.
  template <Line kLine>
  __device__ __forceinline__ void solve() {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const auto weight = [&](int chunk, int from, int to) {
      const int row = kLine == Line::row ? from : to, column = kLine == Line::row ? to : from;
      return squares[square(warp, chunk)][row][column / kVector].at[column % kVector];
    };
    __syncthreads();
    T own[kEach][kChunk], solved[kEach][kChunk];
    read_chunk(own, warp);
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
        for (int i = 0; i < kEach * kChunk; ++i) {
          at[i / kChunk * 32 + lane][chunk * kChunk + i % kChunk] = own[i / kChunk][i % kChunk];
        }
      }
      __syncthreads();
      if (warp <= chunk) continue;
      read_chunk(solved, chunk);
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
  __device__ __forceinline__ void read_chunk(T (&values)[kEach][kChunk], int chunk) const {
#pragma unroll
    for (int i = 0; i < kEach * kChunk; ++i) {
      values[i / kChunk][i % kChunk] =
          at[i / kChunk * 32 + threadIdx.x % 32][chunk * kChunk + i % kChunk];
    }
  }
};

}  // namespace solver
