// The passes that look at A before it is factored.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

struct ScanParams {
  const unsigned long long* matrix;
  unsigned long long* found;  // [2][n]: each row's largest part as a float64, then its checksum
  long long pitch;            // in words, as is the width
  int n, width;
};

// A warp to a row. A NaN compares above Inf, so either shows in the maximum.
__device__ inline void scan_rows(const ScanParams& p) {
  using Word = unsigned long long;
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (row >= p.n) return;
  Word largest = 0, checksum = 0;
#pragma unroll 8
  for (int j = lane; j < p.width; j += 32) {
    const Word bits = __ldg(p.matrix + row * p.pitch + j), size = bits & ~0ull >> 1;
    largest = size > largest ? size : largest;
    checksum += (bits ^ bits >> 32) * (2u * j + 1);
  }
  for (int step = 16; step; step /= 2) {
    const Word other = __shfl_xor_sync(kAllLanes, largest, step);
    largest = other > largest ? other : largest;
    checksum += __shfl_xor_sync(kAllLanes, checksum, step);
  }
  if (lane == 0) p.found[row] = largest, p.found[p.n + row] = checksum;
}

struct SurveyParams {
  const void* matrix;
  const double* row_scale;
  const double* column_scale;  // or null
  void* narrow;                // the float32 copy to write, or null
  // [5][n], zeroed: rows' 1-norms; their off-diagonal 2-norms and maxima; columns' maxima, to 20
  // bits; the diagonal's magnitudes.
  double* found;
  long long pitch, narrow_pitch;  // in elements
  int n;
};

constexpr int kSurveyRows = 4;

// Measures the scaled matrix, and narrows it on the way. A warp takes kSurveyRows rows.
template <class Field>
__device__ __forceinline__ void survey(const SurveyParams& p) {
  using Wide = typename Field::Wide;
  constexpr int kAhead = 32 / sizeof(Wide);
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * kSurveyRows;
  if (first >= p.n) return;
  const auto row = [&](int r) { return min(first + r, p.n - 1); };
  unsigned* column_tops = reinterpret_cast<unsigned*>(p.found + 3 * p.n) + 1;

  double scales[kSurveyRows], sums[kSurveyRows] = {};
  float squares[kSurveyRows] = {}, largest[kSurveyRows] = {};
#pragma unroll
  for (int r = 0; r < kSurveyRows; ++r) scales[r] = p.row_scale[row(r)];
  for (int start = threadIdx.x % 32; start < p.n; start += 32 * kAhead) {
    Wide a[kAhead][kSurveyRows];
    unsigned known_top[kAhead];
#pragma unroll
    for (int t = 0; t < kAhead; ++t) {
      const int j = min(start + 32 * t, p.n - 1);
      known_top[t] = __ldcg(column_tops + 2 * j);
#pragma unroll
      for (int r = 0; r < kSurveyRows; ++r) {
        a[t][r] = static_cast<const Wide*>(p.matrix)[row(r) * p.pitch + j];
      }
    }
#pragma unroll
    for (int t = 0; t < kAhead; ++t) {
      const int j = start + 32 * t;
      if (j >= p.n) break;
      const double column_scale = p.column_scale ? __ldg(p.column_scale + j) : 1.0;
      unsigned top = 0;
#pragma unroll
      for (int r = 0; r < kSurveyRows; ++r) {
        const Wide value = a[t][r] * (scales[r] * column_scale);
        if (p.narrow) {
          static_cast<typename Field::Narrow*>(p.narrow)[row(r) * p.narrow_pitch + j] =
              narrowed(value);
        }
        const double size = magnitude(value);
        const float off_diagonal = j == row(r) ? 0.0f : narrowed(size);
        sums[r] += size;
        squares[r] += off_diagonal * off_diagonal;
        largest[r] = fmaxf(largest[r], off_diagonal);
        top = max(top, static_cast<unsigned>(__double2hiint(size)));
      }
      // A new record is rare, and so is the atomic.
      if (top > known_top[t]) atomicMax(column_tops + 2 * j, top);
    }
  }
#pragma unroll
  for (int r = 0; r < kSurveyRows; ++r) {
    const double sum = warp_sum(sums[r]), square = warp_sum(widened(squares[r]));
    const float top = __uint_as_float(warp_max(__float_as_uint(largest[r])));
    if (threadIdx.x % 32 != 0) continue;
    p.found[row(r)] = sum;
    p.found[p.n + row(r)] = sqrt(square);
    p.found[2 * p.n + row(r)] = top;
    const Wide diagonal = static_cast<const Wide*>(p.matrix)[row(r) * (p.pitch + 1)];
    const double column_scale = p.column_scale ? p.column_scale[row(r)] : 1.0;
    p.found[4 * p.n + row(r)] = magnitude(diagonal * (scales[r] * column_scale));
  }
}

struct AsymmetryParams {
  const void* matrix;
  const double* weights;  // diagonal^-1/2
  unsigned* largest;      // zeroed; becomes the bits of a float32
  long long pitch;
  int n;
};

__device__ inline double mismatch(double a, double b, double w) { return fabs((a - b) * w); }
__device__ inline double mismatch(Complex<double> a, Complex<double> b, double w) {
  return magnitude(Complex<double>{a.re - b.re, a.im + b.im} * w);
}

// The largest weighted |a_ij - conj(a_ji)|. A block of 8 warps compares two 32 x 32 tiles.
template <class Field>
__device__ __forceinline__ void measure_asymmetry(const AsymmetryParams& p) {
  using Wide = typename Field::Wide;
  if (blockIdx.x > blockIdx.y) return;
  auto& mirror = shared_as<Wide[32][33]>();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto index = [&](int tile, int i) { return min(tile * 32 + i, p.n - 1); };
  const auto element = [&](int down, int across, int i) {
    return static_cast<const Wide*>(p.matrix)[index(down, i) * p.pitch + index(across, lane)];
  };
  Wide own[4];
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    own[t] = element(blockIdx.y, blockIdx.x, 8 * t + warp);
    mirror[8 * t + warp][lane] = element(blockIdx.x, blockIdx.y, 8 * t + warp);
  }
  __syncthreads();
  unsigned largest = 0;
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const int i = 8 * t + warp;
    const double weight = p.weights[index(blockIdx.y, i)] * p.weights[index(blockIdx.x, lane)];
    largest = max(largest, __float_as_uint(narrowed(mismatch(own[t], mirror[lane][i], weight))));
  }
  largest = warp_max(largest);
  if (lane == 0 && largest > __ldg(p.largest)) atomicMax(p.largest, largest);
}

}  // namespace solver
