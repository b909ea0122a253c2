// The passes that look at A before it is factored.
#pragma once

#include "solver/kernels/reduce.cuh"

namespace solver {

struct ScanParams {
  const unsigned long long* matrix;
  const unsigned long long* weights;  // of the columns in the checksum, or null
  unsigned long long* found;  // [2][n]: each row's largest part as a float64, then its checksum
  // If not null, each row's scale. `found` then gets its exponent, and 0 for the column's.
  double* scales;
  long long pitch;  // in words, as is the width
  int n, width;
  // If not 0, a row's largest part is guessed where its diagonal entry stands out among so many.
  int neighbors;
  int largest_exponent;  // of a scale
};

using Word = unsigned long long;

// The largest of a row's parts that `is_wanted`, as bits. A NaN compares above Inf.
template <class IsWanted>
__device__ __forceinline__ Word largest_between(const Word* row, int start, int end,
                                                IsWanted is_wanted) {
  Word largest = 0;
#pragma unroll 8
  for (int j = start + threadIdx.x % 32; j < end; j += 32) {
    const Word bits = __ldg(row + j), size = is_wanted(j, bits) ? bits & ~0ull >> 1 : 0;
    largest = size > largest ? size : largest;
  }
  for (int step = 16; step; step /= 2) {
    const Word other = from_lane(largest, step);
    largest = other > largest ? other : largest;
  }
  return largest;
}

// A warp to a row.
__device__ inline void scan_rows(const ScanParams& p) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (row >= p.n) return;
  const Word* words = p.matrix + row * p.pitch;
  Word largest = 0, checksum = 0;
  if (p.neighbors) {
    const int parts = p.width / p.n, first = row * parts, end = first + parts;
    const Word own = largest_between(words, first, end, [](int, Word) { return true; });
    const Word others =
        largest_between(words, max(first - p.neighbors / 2, 0), min(end + p.neighbors / 2, p.width),
                        [&](int j, Word) { return j < first || j >= end; });
    if (__longlong_as_double(own) > 2 * __longlong_as_double(others)) largest = own;
  }
  if (!largest) {
    largest = largest_between(words, 0, p.width, [&](int j, Word bits) {
      if (p.weights) checksum += checksum_term(__longlong_as_double(bits), p.weights, j);
      return true;
    });
  }
  checksum = warp_sum(checksum);
  if (lane != 0) return;
  if (p.scales) {
    const double size = __longlong_as_double(largest);
    const int exponent = size > 0 && isfinite(size) ? -1 - ilogb(size) : 0;
    p.scales[row] = ldexp(1.0, max(-p.largest_exponent, min(exponent, p.largest_exponent)));
    p.found[row] = exponent, p.found[p.n + row] = 0;
  } else {
    p.found[row] = largest, p.found[p.n + row] = checksum;
  }
}

struct DiagonalScaleParams {
  const double* matrix;
  long long* exponents;  // [2][n]
  double* found;         // [2][n]: the scales, and then diagonal^-1/2
  long long stride;      // in words, along the diagonal
  int n, largest_exponent;
};

// As Passes.scale_by_diagonal. A thread to a row.
__device__ inline void scale_by_diagonal(const DiagonalScaleParams& p) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.n) return;
  const double entry = p.matrix[i * p.stride];
  const bool is_sound = entry > 0 && isfinite(entry);
  const int exponent = is_sound ? -1 - ilogb(entry) >> 1 : 0;
  p.exponents[i] = p.exponents[p.n + i] = exponent;
  p.found[i] = ldexp(1.0, max(-p.largest_exponent, min(exponent, p.largest_exponent)));
  p.found[p.n + i] = is_sound ? 1 / sqrt(entry) : __hiloint2double(0x7FF80000, 0);
}

struct SurveyParams {
  const void* matrix;
  const double* row_scale;
  const double* column_scale;  // or null
  void* work;                  // the work array to fill, or null
  // [6][n], zeroed: rows' 1-norms; their off-diagonal 2-norms and maxima; columns' maxima, to 20
  // bits; the diagonal's magnitudes; rows' 1-norms without the column scales.
  double* found;
  const long long* exponents;   // [2][n], of the rows and the columns
  double* summary;              // as the fields of survey.py's Survey
  long long pitch, work_pitch;  // in elements
  int n;
  int first_row, rows;  // the strip of A that `matrix`, `row_scale` and `work` hold
};

constexpr int kSurveyRows = 4;

// Measures the scaled matrix, and fills the work array on the way. A warp takes kSurveyRows rows.
template <class Field>
__device__ __forceinline__ void survey(const SurveyParams& p) {
  using Wide = typename Field::Wide;
  using Work = typename Field::Work;
  constexpr int kAhead = 32 / sizeof(Wide);
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * kSurveyRows;
  if (first >= p.rows) return;
  const auto row = [&](int r) { return min(first + r, p.rows - 1); };
  unsigned* column_tops = reinterpret_cast<unsigned*>(p.found + 3 * p.n) + 1;

  double scales[kSurveyRows], sums[kSurveyRows] = {}, given_sums[kSurveyRows] = {};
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
        if (p.work) {
          static_cast<Work*>(p.work)[row(r) * p.work_pitch + j] = converted<Work>(value);
        }
        const double size = magnitude(value);
        const float off_diagonal = j == p.first_row + row(r) ? 0.0f : converted<float>(size);
        sums[r] += size;
        if (p.column_scale) given_sums[r] += size * reciprocal(column_scale);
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
    const double sum = warp_sum(sums[r]), square = warp_sum(converted<double>(squares[r]));
    const double given_sum = p.column_scale ? warp_sum(given_sums[r]) : sum;
    const float top = __uint_as_float(warp_max(__float_as_uint(largest[r])));
    if (threadIdx.x % 32 != 0) continue;
    const int i = p.first_row + row(r);
    p.found[i] = sum;
    p.found[5 * p.n + i] = given_sum;
    p.found[p.n + i] = sqrt(square);
    p.found[2 * p.n + i] = top;
    const Wide diagonal = static_cast<const Wide*>(p.matrix)[row(r) * p.pitch + i];
    const double column_scale = p.column_scale ? p.column_scale[i] : 1.0;
    p.found[4 * p.n + i] = magnitude(diagonal * (scales[r] * column_scale));
  }
}

// A row is short if about this many of its entries matter.
constexpr double kFewTerms = 32;
constexpr double kSampledAsymmetry = 1e-10;

// Whether the diagonal entry is positive, and a few entries of the row match their mirror images.
template <class Wide>
__device__ __forceinline__ bool looks_hermitian(const SurveyParams& p, int i) {
  const auto at = [&](int row, int column) {
    return static_cast<const Wide*>(p.matrix)[row * p.pitch + column];
  };
  const double diagonal = real_part(at(i, i));
  const auto matches = [&](int j) {
    return pivot_size(at(i, j) - conjugate(at(j, i))) <= kSampledAsymmetry * diagonal;
  };
  return (diagonal > 0) & matches(max(i - 1, 0)) & matches(p.n - 1 - i);
}

// One block reduces what `survey` found.
template <class Field>
__device__ __forceinline__ void summarize_survey(const SurveyParams& p) {
  constexpr int kMaxima = 6, kMinima = 4;
  const double infinity = __hiloint2double(0x7FF00000, 0);
  double largest[kMaxima + kMinima], counts[3] = {}, given_norm[1] = {};
  const int sampled_row = threadIdx.x * static_cast<long long>(p.n) / kReducingThreads;
  counts[2] = !looks_hermitian<typename Field::Wide>(p, sampled_row);
#pragma unroll
  for (double& value : largest) value = -infinity;
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
    const double sum = p.found[i], norm = p.found[p.n + i], top = p.found[2 * p.n + i];
    const double column_top = p.found[3 * p.n + i], diagonal = p.found[4 * p.n + i];
    const double row = p.exponents[i], column = p.exponents[p.n + i];
    const double coupling = diagonal > 0 ? norm / diagonal : infinity;
    keep_larger(largest,
                {sum, column_top, top, coupling, row, column, -sum, -column_top, -row, -column});
    counts[0] += diagonal > top;
    // The row's largest entry is left out, wherever it stands.
    const double lead = fmax(diagonal, top);
    const double rest = norm * norm + (diagonal < top ? diagonal * diagonal - top * top : 0);
    counts[1] +=
        sum - lead <= sqrt(kFewTerms * fmax(rest, diagonal < top ? 0x1p-20 * top * top : 0));
  }
  reduce_over_block(largest, Larger{});
  reduce_over_block(counts, Sum{});
  const int lowest = static_cast<int>(-largest[kMaxima + 2] - largest[kMaxima + 3]);
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
    keep_larger(given_norm,
                {ldexp(p.found[5 * p.n + i], lowest - static_cast<int>(p.exponents[i]))});
  }
  reduce_over_block(given_norm, Larger{});
  if (threadIdx.x != 0) return;
  double* next = p.summary;
#pragma unroll
  for (int k = 0; k < kMaxima + kMinima; ++k) *next++ = k < kMaxima ? largest[k] : -largest[k];
  next[0] = counts[0], next[1] = counts[1], next[2] = given_norm[0], next[3] = counts[2] == 0;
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
    largest =
        max(largest, __float_as_uint(converted<float>(mismatch(own[t], mirror[lane][i], weight))));
  }
  largest = warp_max(largest);
  if (lane == 0 && largest > __ldg(p.largest)) atomicMax(p.largest, largest);
}

}  // namespace solver
