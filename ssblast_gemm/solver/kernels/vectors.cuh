// Refinement's work on vectors. A block takes one right-hand side, and a thread always the same
// elements of it, so that only the reductions need a barrier.
#pragma once

#include "solver/kernels/reduce.cuh"

namespace solver {

// The block's vector in an array of [count][n].
template <class T>
__device__ __forceinline__ T* own_vector(void* vectors, int n) {
  return static_cast<T*>(vectors) + static_cast<long long>(blockIdx.x) * n;
}

__device__ inline double largest_part(double x) { return fabs(x); }
__device__ inline double largest_part(Complex<double> z) {
  return Larger{}(fabs(z.re), fabs(z.im));
}

__device__ inline double times_power_of_two(double x, int exponent) { return ldexp(x, exponent); }
__device__ inline Complex<double> times_power_of_two(Complex<double> z, int exponent) {
  return {ldexp(z.re, exponent), ldexp(z.im, exponent)};
}

struct ScaleParams {
  void* input;
  void* output;
  const long long* exponents;  // [n]
  long long* shifts;           // [count]
  double* largest;             // [2][count], of the output and the input; written by unscale alone
  int n;
};

template <class Field>
__device__ __forceinline__ void scale_vectors(const ScaleParams& p) {
  using Wide = typename Field::Wide;
  const Wide* input = own_vector<Wide>(p.input, p.n);
  Wide* output = own_vector<Wide>(p.output, p.n);
  double top[1] = {kNoExponent};
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
    const double size = largest_part(input[i]);
    if (size > 0) top[0] = Larger{}(top[0], ilogb(size) + 1 + p.exponents[i]);
  }
  reduce_over_block(top, Larger{});
  const int shift = static_cast<int>(top[0]);
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
    output[i] = times_power_of_two(input[i], p.exponents[i] - shift);
  }
  if (threadIdx.x == 0) p.shifts[blockIdx.x] = shift;
}

template <class Field>
__device__ __forceinline__ void unscale_vectors(const ScaleParams& p) {
  using Wide = typename Field::Wide;
  const Wide* input = own_vector<Wide>(p.input, p.n);
  Wide* output = own_vector<Wide>(p.output, p.n);
  const int shift = p.shifts[blockIdx.x];
  double largest[2] = {};
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
    const Wide y = input[i], x = times_power_of_two(y, p.exponents[i] + shift);
    output[i] = x;
    keep_larger(largest, {largest_part(x), largest_part(y)});
  }
  reduce_over_block(largest, Larger{});
  if (threadIdx.x != 0) return;
  p.largest[blockIdx.x] = largest[0];
  p.largest[gridDim.x + blockIdx.x] = largest[1];
}

struct MeasureParams {
  void* residual;
  void* solution;
  void* correction;
  void* right_side;
  void* magnitudes;  // |A||x|, which is real
  const long long* row_exponents;
  const long long* column_exponents;
  double* found;  // [9][count], as the fields of vectors.py's Sizes
  int n, lowest_row, highest_column;
};

template <class Field>
__device__ __forceinline__ void measure_vectors(const MeasureParams& p) {
  using Wide = typename Field::Wide;
  double largest[7] = {0, 0, 0, 0, 0, 0, -1}, squares[2] = {};
#pragma unroll 2
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
    const auto size = [&](void* vectors) { return modulus(own_vector<Wide>(vectors, p.n)[i]); };
    const double r = size(p.residual), x = size(p.solution);
    const double terms = own_vector<double>(p.magnitudes, p.n)[i] + size(p.right_side);
    const double given_r = times_power_of_two(r, p.lowest_row - p.row_exponents[i]);
    const double given_x = times_power_of_two(x, p.column_exponents[i] - p.highest_column);
    const double relative = r / Larger{}(terms, 0x1p-1022);
    keep_larger(largest, {r, x, size(p.correction), given_r, given_x, relative, -terms});
    squares[0] += r * r;
    squares[1] += x * x;
  }
  reduce_over_block(largest, Larger{});
  reduce_over_block(squares, Sum{});
  if (threadIdx.x != 0) return;
#pragma unroll
  for (int k = 0; k < 9; ++k) {
    p.found[k * gridDim.x + blockIdx.x] = k < 7 ? fabs(largest[k % 7]) : sqrt(squares[1 - k % 2]);
  }
}

}  // namespace solver
