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

// The elements that a thread reads before it uses any, as one block must hide memory's latency.
constexpr int kInFlight = 4;

// Calls visit(t, i) for the thread's elements i of the round that begins at `start`.
template <class Visit>
__device__ __forceinline__ void for_round(int start, int n, Visit visit) {
#pragma unroll
  for (int t = 0; t < kInFlight; ++t) {
    if (start + t * kReducingThreads < n) visit(t, start + t * kReducingThreads);
  }
}

// Calls use(i, read(i)) for all of the thread's elements.
template <class Read, class Use>
__device__ __forceinline__ void for_elements(int n, Read read, Use use) {
  for (int start = threadIdx.x; start < n; start += kInFlight * kReducingThreads) {
    decltype(read(0)) values[kInFlight] = {};
    for_round(start, n, [&](int t, int i) { values[t] = read(i); });
    for_round(start, n, [&](int t, int i) { use(i, values[t]); });
  }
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

template <class Wide>
struct Unscaled {
  Wide value;
  int exponent;
};

// Calls use(i, element, exponent) for the thread's elements of the input.
template <class Wide, class Use>
__device__ __forceinline__ void for_input(const ScaleParams& p, Use use) {
  const auto read = [&](int i) {
    return Unscaled<Wide>{own_vector<Wide>(p.input, p.n)[i], static_cast<int>(p.exponents[i])};
  };
  for_elements(p.n, read, [&](int i, Unscaled<Wide> x) { use(i, x.value, x.exponent); });
}

template <class Field>
__device__ __forceinline__ void scale_vectors(const ScaleParams& p) {
  using Wide = typename Field::Wide;
  Wide* output = own_vector<Wide>(p.output, p.n);
  double top[1] = {kNoExponent};
  for_input<Wide>(p, [&](int, Wide b, long long exponent) {
    const double size = largest_part(b);
    if (size > 0) top[0] = Larger{}(top[0], ilogb(size) + 1 + exponent);
  });
  reduce_over_block(top, Larger{});
  const int shift = static_cast<int>(top[0]);
  for_input<Wide>(
      p, [&](int i, Wide b, int exponent) { output[i] = times_power_of_two(b, exponent - shift); });
  if (threadIdx.x == 0) p.shifts[blockIdx.x] = shift;
}

template <class Field>
__device__ __forceinline__ void unscale_vectors(const ScaleParams& p) {
  using Wide = typename Field::Wide;
  Wide* output = own_vector<Wide>(p.output, p.n);
  const int shift = p.shifts[blockIdx.x];
  double largest[2] = {};
  for_input<Wide>(p, [&](int i, Wide y, int exponent) {
    const Wide x = output[i] = times_power_of_two(y, exponent + shift);
    keep_larger(largest, {largest_part(x), largest_part(y)});
  });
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
