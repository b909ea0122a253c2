// A tile of lines in shared memory, with the triangle that solves them.
#pragma once

#include "solver/kernels/triangle_tf32.cuh"

namespace solver {

template <class T>
struct TriangleFor {
  using Type = Triangle<T>;
};
#if __CUDA_ARCH__ >= 800
template <>
struct TriangleFor<float> {
  using Type = Tf32Triangle;
};
#endif

template <class T, int kLines>
struct alignas(16) LineTile {
  static constexpr int kWidth = kPanel<T>, kVector = Vector<T>::kSize;

  typename TriangleFor<T>::Type triangle;
  T at[kLines][kWidth + 1];  // padded: lanes run across lines in the solve, along them elsewhere

  // Calls visit(line, i) for the thread's share, in the order that coalesces for this kind.
  template <Line kLine, class Visit>
  __device__ __forceinline__ static void for_each(Visit visit) {
    constexpr unsigned kRun = kLine == Line::row ? kWidth : kLines;
#pragma unroll
    for (int turn = 0; turn < kLines * kWidth / kLineThreads; ++turn) {
      const int along = threadIdx.x % kRun, run = threadIdx.x / kRun + turn * (kLineThreads / kRun);
      if constexpr (kLine == Line::row) {
        visit(run, along);
      } else {
        visit(along, run);
      }
    }
  }

  // Solves the lines in place with the diagonal block at `corner`, between two barriers.
  template <Line kLine>
  __device__ __forceinline__ void solve(const float* corner, long long pitch) {
    triangle.template load<kLine>(corner, pitch);
    triangle.template solve<kLine>(at);
  }
};

}  // namespace solver
