// Completes a symmetric float64 matrix from one of its triangles, which may be done in place.
#pragma once

#include "solver/kernels/scalar.cuh"
#include "solver/kernels/tiles/view.cuh"

namespace solver {

struct MirrorParams {
  View source, result;
  int n, is_upper;
  int keeps_faults;  // whether NaN and Inf stay in the other triangle, for the survey to find
};

// A block of 8 warps takes a square on or below the diagonal, and its mirror image.
__device__ __forceinline__ void mirror_triangle(const MirrorParams& p) {
  if (blockIdx.x > blockIdx.y) return;
  auto& squares = shared_as<double[2][32][33]>();
  const auto for_each = [&](auto visit) {
#pragma unroll
    for (int turn = 0; turn < 8; ++turn) {
      const int side = turn / 4, i = turn % 4 * 8 + threadIdx.x / 32, j = threadIdx.x % 32;
      const int line = (side ? blockIdx.x : blockIdx.y) * 32 + i;
      const int column = (side ? blockIdx.y : blockIdx.x) * 32 + j;
      if (max(line, column) < p.n) visit(line, column, squares[side][i][j], squares[!side][j][i]);
    }
  };
  for_each([&](int line, int column, double& own, double&) { own = p.source(line, column); });
  __syncthreads();
  for_each([&](int line, int column, double own, double image) {
    const bool is_read = p.is_upper ? line <= column : line >= column;
    p.result(line, column) = is_read || (p.keeps_faults && !isfinite(own)) ? own : image;
  });
}

}  // namespace solver
