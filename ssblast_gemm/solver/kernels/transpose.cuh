// Fills a work array with the transpose of scaled rows of A, for a factorization across ranks.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

struct TransposeParams {
  const void* matrix;
  const double* row_scale;
  const double* column_scale;   // or null
  const long long* places;      // column j of the matrix becomes row places[j] of the work array
  void* work;                   // at the column for the matrix's first row
  long long pitch, work_pitch;  // in elements
  int rows, n;
};

// A block of 8 warps takes one square tile. The grid is (across, down).
template <class Field>
__device__ __forceinline__ void fill_transposed(const TransposeParams& p) {
  using Wide = typename Field::Wide;
  using Work = typename Field::Work;
  constexpr int kTile = sizeof(Work) > 4 ? 32 : 64, kStep = 256 / kTile;
  auto& tile = shared_as<Work[kTile][kTile + 1]>();
  const int x = threadIdx.x % kTile, y = threadIdx.x / kTile;
  const int first_row = blockIdx.y * kTile, first_column = blockIdx.x * kTile;

  const int column = min(first_column + x, p.n - 1);
  const double column_scale = p.column_scale ? p.column_scale[column] : 1.0;
#pragma unroll
  for (int turn = 0; turn < kTile / kStep; ++turn) {
    const int i = turn * kStep + y, row = min(first_row + i, p.rows - 1);
    const Wide entry = static_cast<const Wide*>(p.matrix)[row * p.pitch + column];
    tile[i][x] = converted<Work>(entry * (p.row_scale[row] * column_scale));
  }
  __syncthreads();
  if (first_row + x >= p.rows) return;
  Work* target = static_cast<Work*>(p.work) + first_row + x;
#pragma unroll
  for (int turn = 0; turn < kTile / kStep; ++turn) {
    const int j = turn * kStep + y;
    if (first_column + j < p.n) target[p.places[first_column + j] * p.work_pitch] = tile[x][j];
  }
}

}  // namespace solver
