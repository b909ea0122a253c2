// Refinement's work on vectors. A block takes one right-hand side, and a thread always the same
// elements of it, so that only the reductions need a barrier.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

constexpr int kVectorWarps = 16, kVectorThreads = 32 * kVectorWarps;

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};
// NaN wins.
struct Larger {
  __device__ double operator()(double a, double b) const { return a > b || a != a ? a : b; }
};

// Every thread gets the results.
template <class T, int kCount, class Combine>
__device__ __forceinline__ void reduce_over_block(T (&values)[kCount], Combine combine) {
  auto& of_warp = shared_as<T[kCount][kVectorWarps]>();
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    for (int step = 16; step; step /= 2) values[k] = combine(values[k], from_lane(values[k], step));
    if (threadIdx.x % 32 == 0) of_warp[k][threadIdx.x / 32] = values[k];
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    values[k] = of_warp[k][threadIdx.x % kVectorWarps];
    for (int step = kVectorWarps / 2; step; step /= 2) {
      values[k] = combine(values[k], from_lane(values[k], step));
    }
  }
  __syncthreads();
}

// The block's vector in an array of [count][n].
template <class T>
__device__ __forceinline__ T* own_vector(void* vectors, int n) {
  return static_cast<T*>(vectors) + static_cast<long long>(blockIdx.x) * n;
}

__device__ inline double largest_part(double x) { return fabs(x); }
__device__ inline double largest_part(Complex<double> z) {
  return Larger{}(fabs(z.re), fabs(z.im));
}

// Unlike `magnitude`, it neither overflows nor underflows.
__device__ inline double modulus(double x) { return fabs(x); }
__device__ inline double modulus(Complex<double> z) { return hypot(z.re, z.im); }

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

// Stands for the exponent of zero.
constexpr double kNoExponent = -10000;

template <class Field>
__device__ __forceinline__ void scale_vectors(const ScaleParams& p) {
  using Wide = typename Field::Wide;
  const Wide* input = own_vector<Wide>(p.input, p.n);
  Wide* output = own_vector<Wide>(p.output, p.n);
  double top[1] = {kNoExponent};
  for (int i = threadIdx.x; i < p.n; i += kVectorThreads) {
    const double size = largest_part(input[i]);
    if (size > 0) top[0] = Larger{}(top[0], ilogb(size) + 1 + p.exponents[i]);
  }
  reduce_over_block(top, Larger{});
  const int shift = static_cast<int>(top[0]);
  for (int i = threadIdx.x; i < p.n; i += kVectorThreads) {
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
  for (int i = threadIdx.x; i < p.n; i += kVectorThreads) {
    const Wide y = input[i], x = times_power_of_two(y, p.exponents[i] + shift);
    output[i] = x;
    largest[0] = Larger{}(largest[0], largest_part(x));
    largest[1] = Larger{}(largest[1], largest_part(y));
  }
  reduce_over_block(largest, Larger{});
  if (threadIdx.x != 0) return;
  p.largest[blockIdx.x] = largest[0];
  p.largest[gridDim.x + blockIdx.x] = largest[1];
}

struct OrthogonalizeParams {
  void* vectors;
  void* basis;         // [room][count][n]
  void* coefficients;  // [count][room][room]
  int n, room;
  int known;  // the basis vectors so far; the new one goes behind them
};

// The longest basis, and the basis vectors that share a pass over the new one.
constexpr int kLongestBasis = 64, kTogether = 4;

// Classical Gram-Schmidt, twice.
template <class Field>
__device__ __forceinline__ void orthogonalize(const OrthogonalizeParams& p) {
  using Wide = typename Field::Wide;
  struct Shared {
    Wide reductions[kTogether][kVectorWarps];
    Wide projections[kLongestBasis];
  };
  Wide* projections = shared_as<Shared>().projections;
  const long long pitch = static_cast<long long>(gridDim.x) * p.n;
  Wide* basis = own_vector<Wide>(p.basis, p.n);
  Wide* next = basis + p.known * pitch;
  const Wide* w = own_vector<Wide>(p.vectors, p.n);

  Wide coefficient = {};  // thread k keeps that of basis vector k
  double square[1];
  for (int pass = 0; pass < 2; ++pass, w = next) {
    for (int start = 0; start < p.known; start += kTogether) {
      Wide dots[kTogether] = {};
#pragma unroll 4
      for (int i = threadIdx.x; i < p.n; i += kVectorThreads) {
#pragma unroll
        for (int k = 0; k < kTogether; ++k) {
          const Wide v = basis[min(start + k, p.known - 1) * pitch + i];
          dots[k] = multiply_add(conjugate(v), w[i], dots[k]);
        }
      }
      reduce_over_block(dots, Sum{});
#pragma unroll
      for (int k = 0; k < kTogether; ++k) {
        if (threadIdx.x != start + k) continue;
        projections[start + k] = dots[k];
        coefficient = coefficient + dots[k];
      }
    }
    __syncthreads();
    square[0] = 0;
    for (int i = threadIdx.x; i < p.n; i += kVectorThreads) {
      Wide rest = w[i];
#pragma unroll 4
      for (int k = 0; k < p.known; ++k) {
        rest = multiply_add(-projections[k], basis[k * pitch + i], rest);
      }
      next[i] = rest;
      square[0] += real_part(conjugate(rest) * rest);
    }
  }
  reduce_over_block(square, Sum{});
  const double size = sqrt(square[0]), inverse = 1 / Larger{}(size, 0x1p-1000);
  for (int i = threadIdx.x; i < p.n; i += kVectorThreads) next[i] = next[i] * inverse;
  Wide* coefficients = own_vector<Wide>(p.coefficients, p.room * p.room) + p.known * p.room;
  if (threadIdx.x < p.known) coefficients[threadIdx.x] = coefficient;
  if (threadIdx.x == p.known) coefficients[p.known] = Wide{size};
}

struct MeasureParams {
  void* residual;
  void* solution;
  void* correction;
  void* right_side;
  void* magnitudes;       // |A||x|, which is real
  const double* weights;  // [2][n], for the residual and the solution
  double* found;          // [8][count], as the fields of vectors.py's Sizes
  int n;
};

template <class Field>
__device__ __forceinline__ void measure_vectors(const MeasureParams& p) {
  using Wide = typename Field::Wide;
  double largest[6] = {}, squares[2] = {};
#pragma unroll 2
  for (int i = threadIdx.x; i < p.n; i += kVectorThreads) {
    const auto size = [&](void* vectors) { return modulus(own_vector<Wide>(vectors, p.n)[i]); };
    const double r = size(p.residual), x = size(p.solution);
    const double terms = own_vector<double>(p.magnitudes, p.n)[i] + size(p.right_side);
    const double sizes[6] = {r,
                             x,
                             size(p.correction),
                             r * p.weights[i],
                             x * p.weights[p.n + i],
                             r / Larger{}(terms, 0x1p-1022)};
#pragma unroll
    for (int k = 0; k < 6; ++k) largest[k] = Larger{}(largest[k], sizes[k]);
    squares[0] += r * r;
    squares[1] += x * x;
  }
  reduce_over_block(largest, Larger{});
  reduce_over_block(squares, Sum{});
  if (threadIdx.x != 0) return;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    p.found[k * gridDim.x + blockIdx.x] = k < 6 ? largest[k % 6] : sqrt(squares[k % 2]);
  }
}

}  // namespace solver
