// Substitution with a diagonal block on a tile in shared memory, and that block's Cholesky factor.
#pragma once

#include "solver/kernels/scalar.cuh"
#include "solver/kernels/tiles/view.cuh"

namespace solver {

// A thread takes one line, a chunk of its columns at a time.
template <int kLines>
class Corner {
  static constexpr int kChunk = 16;
  using Chunk = double[kChunk];

 public:
  alignas(16) double tile[kTileColumns][kLines + 2];
  // Entry (k, j) takes unknown k to unknown j > k.
  alignas(16) double weights[kTileColumns][kTileColumns + 2];
  double inverses[kTileColumns];  // of the pivots

  __device__ __forceinline__ void solve() {
    if (32 * warp() >= kLines) return;
#pragma unroll 1
    for (int first = 0; first < kTileColumns; first += kChunk) {
      Chunk x;
      bring_up_to_date(x, first, weights, 0);
      substitute(x, first, weights, 0);
    }
  }

  // Factors the block that starts at line `top`, and solves the lines below it. The tile is then
  // its own array of weights. What is left above the diagonal means nothing.
  __device__ __forceinline__ void factor(int top) {
    const int own = warp();
#pragma unroll 1
    for (int first = 0; first < kTileColumns; first += kChunk) {
      const int leader = (top + first) / 32;
      const bool is_below = own > leader && 32 * own < kLines;
      Chunk x;
      if (own == leader || is_below) bring_up_to_date(x, first, tile, top);
      if (own == leader) factor_chunk(x, first);
      __syncthreads();
      if (is_below) substitute(x, first, tile, top);
      __syncthreads();
    }
  }

 private:
  // The shuffle tells the compiler that branches on it do not divide a warp.
  __device__ static int warp() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

  // Good to one unit, with none of rsqrt's branches. NaN unless x is positive and normal.
  __device__ static double reciprocal_root(double x) {
    const double rough = ptx::rough_reciprocal_root(x), error = fma(-x * rough, rough, 1.0);
    return fma(fma(error, 0.375, 0.5), rough * error, rough);
  }

  // Subtracts a multiple of a row of weights from the entries that start at `from`.
  __device__ __forceinline__ static void eliminate(Chunk& x, double known, const double* row,
                                                   int from) {
#pragma unroll
    for (int j = from; j < kChunk; ++j) {
      const Vector<double> pair = reinterpret_cast<const Vector<double>*>(row)[j / 2];
      x[j] = fma(-known, pair.at[j % 2], x[j]);
    }
  }

  template <class Weights>
  __device__ __forceinline__ void bring_up_to_date(Chunk& x, int first, const Weights& rows,
                                                   int top) const {
#pragma unroll
    for (int j = 0; j < kChunk; ++j) x[j] = tile[first + j][threadIdx.x];
#pragma unroll 4
    for (int k = 0; k < first; ++k) eliminate(x, tile[k][threadIdx.x], &rows[k][top + first], 0);
  }

  template <class Weights>
  __device__ __forceinline__ void substitute(Chunk& x, int first, const Weights& rows, int top) {
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      x[k] *= inverses[first + k];
      eliminate(x, x[k], &rows[first + k][top + first], k + 1);
    }
#pragma unroll
    for (int k = 0; k < kChunk; ++k) tile[first + k][threadIdx.x] = x[k];
  }

  // A pivot that is not positive makes its diagonal entry NaN.
  __device__ __forceinline__ void factor_chunk(Chunk& x, int first) {
    const int base = first % 32, own = static_cast<int>(threadIdx.x % 32) - base;
    double pivot = of_lane(x[0], base), own_pivot = 1;
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      const double inverse = reciprocal_root(pivot);
      if (own == k) own_pivot = pivot, inverses[first + k] = inverse;
      x[k] *= inverse;
      // The next pivot's lane needs no shuffle for it, which shortens the chain.
      if (k + 1 < kChunk) pivot = of_lane(fma(-x[k], x[k], x[k + 1]), base + k + 1);
#pragma unroll
      for (int j = k + 1; j < kChunk; ++j) x[j] = fma(-x[k], of_lane(x[k], base + j), x[j]);
    }
    const double root = sqrt(own_pivot) + 0 * reciprocal_root(own_pivot);
#pragma unroll
    for (int k = 0; k < kChunk; ++k) tile[first + k][threadIdx.x] = own == k ? root : x[k];
  }
};

}  // namespace solver
