// The sweeps that bring the 1-norms of rows and columns near one, from kStarts starts at once.
#pragma once

#include "solver/kernels/reduce.cuh"

namespace solver {

struct BalanceParams {
  const void* matrix;
  const double* row_scale;
  double* rows;          // [kStarts][n], on top of row_scale
  double* columns;       // likewise
  long long* exponents;  // [2][n], to which the best start's are added
  double* scales;        // [2][n], the new scales of the rows and the columns
  long long pitch;
  int n;
};

constexpr int kStarts = 3, kBalancedRows = 4;

__device__ inline double moderated(double scale) {
  return fmin(fmax(scale, ldexp(1.0, -kModerate)), ldexp(1.0, kModerate));
}

template <class Field>
__device__ __forceinline__ double size_at(const BalanceParams& p, int i, int j) {
  return magnitude(static_cast<const typename Field::Wide*>(p.matrix)[i * p.pitch + j]);
}

// A warp takes kBalancedRows rows.
template <class Field>
__device__ __forceinline__ void balance_rows(const BalanceParams& p) {
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * kBalancedRows;
  if (first >= p.n) return;
  double sums[kBalancedRows][kStarts] = {};
#pragma unroll 4
  for (int j = threadIdx.x % 32; j < p.n; j += 32) {
#pragma unroll
    for (int r = 0; r < kBalancedRows; ++r) {
      const double size = size_at<Field>(p, min(first + r, p.n - 1), j);
#pragma unroll
      for (int s = 0; s < kStarts; ++s) sums[r][s] += size * p.columns[s * p.n + j];
    }
  }
#pragma unroll
  for (int t = 0; t < kBalancedRows * kStarts; ++t) {
    const int i = first + t / kStarts, s = t % kStarts;
    const double sum = warp_sum(sums[t / kStarts][s]);
    if (threadIdx.x % 32 == 0 && i < p.n)
      p.rows[s * p.n + i] = moderated(1 / (sum * p.row_scale[i]));
  }
}

// A block takes 32 columns, and its warps take turns at the rows. With kFirst it makes the starts:
// 1, the inverse column sums of the unscaled matrix, and |diagonal|^-1/2.
template <class Field, bool kFirst>
__device__ __forceinline__ void balance_columns(const BalanceParams& p) {
  auto& of_warp = shared_as<double[kReducingWarps][kStarts][32]>();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int column = blockIdx.x * 32 + lane, j = min(column, p.n - 1);
  double sums[kStarts] = {};
#pragma unroll 8
  for (int i = warp; i < p.n; i += kReducingWarps) {
    const double size = size_at<Field>(p, i, j);
#pragma unroll
    for (int s = 0; s < kStarts; ++s) {
      sums[s] += kFirst ? size : size * p.row_scale[i] * p.rows[s * p.n + i];
    }
  }
#pragma unroll
  for (int s = 0; s < kStarts; ++s) of_warp[warp][s][lane] = sums[s];
  __syncthreads();
  const int start = warp;
  if (start >= kStarts || column >= p.n) return;
  double sum = 0;
  for (int w = 0; w < kReducingWarps; ++w) sum += of_warp[w][start][lane];
  if (kFirst && start != 1) {
    const double diagonal = size_at<Field>(p, j, j);
    sum = start == 2 && diagonal > 0 ? sqrt(diagonal) : 1;
  }
  p.columns[start * p.n + j] = moderated(1 / sum);
}

// One block rounds the start with the largest product of scales to powers of two.
__device__ inline void choose_balance(const BalanceParams& p) {
  double totals[kStarts] = {}, largest_inverse[kStarts] = {};
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
#pragma unroll
    for (int s = 0; s < kStarts; ++s) {
      const double column = p.columns[s * p.n + i];
      totals[s] += log2(p.rows[s * p.n + i] * column);
      largest_inverse[s] = fmax(largest_inverse[s], 1 / column);
    }
  }
  reduce_over_block(totals, Sum{});
  reduce_over_block(largest_inverse, Larger{});
  int best = 0;
  double total = totals[0], shift = largest_inverse[0];
#pragma unroll
  for (int s = 1; s < kStarts; ++s) {
    if (totals[s] > total) best = s, total = totals[s], shift = largest_inverse[s];
  }
  // Only products matter, so the smallest column scale is made 1.
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
    const int down = static_cast<int>(rint(log2(p.rows[best * p.n + i] / shift)));
    const int across = static_cast<int>(rint(log2(p.columns[best * p.n + i] * shift)));
    p.exponents[i] += down;
    p.exponents[p.n + i] += across;
    p.scales[i] = ldexp(p.row_scale[i], down);
    p.scales[p.n + i] = ldexp(1.0, across);
  }
}

}  // namespace solver
