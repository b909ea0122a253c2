// Sums products of operands in int8 digits.
//
// A row holds s planes of digits, and stands for scale * sum of plane i * 256^-i. The products of
// planes i and j with the same i + j form a diagonal, which is summed exactly in int32. Those with
// i + j < s are combined by Horner's rule, the least first: between two diagonals, the sum is
// shifted right by a byte, which a second register catches.
//
// Three digits may instead have a scale for each block of K, and a float32 C. The second register
// then holds the total of the blocks so far.
#pragma once

namespace gemm {

// Stands for K in a loader's test for the edge: no step is ragged, and the planes lie beyond K.
constexpr int kEndlessK = 0x7FFFFFFF;

template <int kRows, int kColumns, class Visit>
__device__ __forceinline__ void for_each_sum(Visit visit) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) visit(r, c);
  }
}

// The bytes that a thread's sums have shifted out.
template <int kRows, int kColumns>
class LowBytes {
 public:
  using Sums = int[kRows][kColumns];
  using FixedPoint = long long[kRows][kColumns];

  // Readies the sums for the least diagonal. Six digits shift out one byte more than a register
  // holds, and half a unit makes its loss a rounding to nearest.
  __device__ __forceinline__ static void start(Sums& sums, int digits) {
    for_each_sum<kRows, kColumns>([&](int r, int c) { sums[r][c] = digits > 5 ? 128 : 0; });
  }

  // Makes room for the next diagonal.
  __device__ __forceinline__ void shift(Sums& sums) {
    for_each_sum<kRows, kColumns>([&](int r, int c) {
      bytes_[r][c] = __funnelshift_r(bytes_[r][c], sums[r][c], 8);
      sums[r][c] >>= 8;
    });
  }

  // After the last diagonal: gives the whole sums, with 32 bits after the point.
  __device__ __forceinline__ void join(FixedPoint& whole, const Sums& sums) const {
    // With a shift and an or, the compiler would keep the bytes in 64 bits all along.
    for_each_sum<kRows, kColumns>([&](int r, int c) {
      whole[r][c] = __double_as_longlong(__hiloint2double(sums[r][c], bytes_[r][c]));
    });
  }

 private:
  unsigned bytes_[kRows][kColumns] = {};
};

// A thread's totals over the blocks of K, for three digits with scales along K.
template <int kRows, int kColumns>
struct BlockTotals {
  using Sums = int[kRows][kColumns];

  // The least diagonal is shifted out by a byte, and half a unit makes that a rounding to nearest.
  __device__ __forceinline__ static void start(Sums& sums) {
    for_each_sum<kRows, kColumns>([&](int r, int c) { sums[r][c] = 128; });
  }

  // Takes the finished sums of a diagonal. The scale of a sum is of_row(r, c) * of_column(c).
  template <class RowScale, class ColumnScale>
  __device__ __forceinline__ void add(Sums& sums, int diagonal, RowScale of_row,
                                      ColumnScale of_column) {
    if (diagonal == 2)
      return for_each_sum<kRows, kColumns>([&](int r, int c) { sums[r][c] >>= 8; });
    const float weight = diagonal == 1 ? 0x1p-8f : 1.0f;
    const int next_start = diagonal == 1 ? 0 : 128;
    for_each_sum<kRows, kColumns>([&](int r, int c) {
      const float scaled = static_cast<float>(sums[r][c]) * of_row(r, c);
      values[r][c] = fmaf(scaled, weight * of_column(c), values[r][c]);
      sums[r][c] = next_start;
    });
  }

  float values[kRows][kColumns] = {};
};

// What to add to the upper word of a float64 to multiply it by a power of two, of either sign.
__device__ __forceinline__ unsigned exponent_step(float power) {
  return (__float_as_int(power) >> 3 & 0x8FF00000u) - (127u << 20);
}

// Rounds a whole sum to float64, and scales it by a total of exponent steps. That is one float64
// instruction, of which a GeForce has two per SM and cycle.
__device__ __forceinline__ double scaled_fixed_point(long long whole, unsigned steps) {
  const double value = static_cast<double>(whole);
  const unsigned upper = __double2hiint(value);
  return __hiloint2double(upper ? upper + steps - (32u << 20) : 0, __double2loint(value));
}

}  // namespace gemm
