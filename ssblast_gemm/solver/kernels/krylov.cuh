// The steps of GMRES that are not passes over a matrix. A block takes one right-hand side.
#pragma once

#include "solver/kernels/vectors.cuh"

namespace solver {

// krylov.py describes the arrays. Each kernel uses some of them.
struct KrylovParams {
  void* basis;         // [room][count][n]
  void* directions;    // [room - 1][count][n]
  void* coefficients;  // [count][room][room]
  void* triangle;      // likewise; its last row holds the directions' weights
  void* input;
  void* direction;
  void* output;        // [2][count][n]
  const double* aims;  // [2][count]
  double* progress;    // [4 + steps][count], as the fields of krylov.py's Progress
  int n, room, steps;
};

// The most room, and the basis vectors that share a pass over the new one.
constexpr int kLongestBasis = 64, kTogether = 4;

template <class Wide>
__device__ __forceinline__ Wide* own_row(const KrylovParams& p, void* squares, int row) {
  return own_vector<Wide>(squares, p.room * p.room) + row * p.room;
}

template <class Wide>
__device__ __forceinline__ double squared(Wide z) {
  return real_part(conjugate(z) * z);
}

// Calls use(i, first(i) + the sum of weights[k] * vectors[k][i]) for the thread's elements. A
// vector with no weight need not be finite.
template <class Wide, class First, class Use>
__device__ __forceinline__ void combine(const KrylovParams& p, const Wide* weights,
                                        const Wide* vectors, First first, Use use) {
  const long long pitch = static_cast<long long>(gridDim.x) * p.n;
  for (int start = threadIdx.x; start < p.n; start += kInFlight * kReducingThreads) {
    Wide sums[kInFlight] = {};
    for_round(start, p.n, [&](int t, int i) { sums[t] = first(i); });
#pragma unroll 4
    for (int k = p.steps - 1; k >= 0; --k) {
      const Wide weight = weights[k];
      Wide terms[kInFlight] = {};
      for_round(start, p.n, [&](int t, int i) { terms[t] = vectors[k * pitch + i]; });
#pragma unroll
      for (int t = 0; t < kInFlight; ++t) {
        sums[t] = largest_part(weight) != 0 ? multiply_add(weight, terms[t], sums[t]) : sums[t];
      }
    }
    for_round(start, p.n, [&](int t, int i) { use(i, sums[t]); });
  }
}

// Makes the input basis vector `steps`, by classical Gram-Schmidt twice, and keeps its direction.
template <class Field>
__device__ __forceinline__ void orthogonalize(const KrylovParams& p) {
  using Wide = typename Field::Wide;
  struct Shared {
    Wide reductions[kTogether][kReducingWarps];
    Wide projections[kLongestBasis];
  };
  Wide* projections = shared_as<Shared>().projections;
  const long long pitch = static_cast<long long>(gridDim.x) * p.n;
  Wide* basis = own_vector<Wide>(p.basis, p.n);
  Wide* next = basis + p.steps * pitch;
  const Wide* w = own_vector<Wide>(p.input, p.n);

  Wide coefficient = {};  // thread k keeps that of basis vector k
  double squares[2] = {};
  for (int pass = 0; pass < 2; ++pass, w = next) {
    for (int start = 0; start < p.steps; start += kTogether) {
      Wide dots[kTogether] = {};
#pragma unroll 4
      for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
#pragma unroll
        for (int k = 0; k < kTogether; ++k) {
          const Wide v = basis[min(start + k, p.steps - 1) * pitch + i];
          dots[k] = multiply_add(conjugate(v), w[i], dots[k]);
        }
      }
      reduce_over_block(dots, Sum{});
#pragma unroll
      for (int k = 0; k < kTogether; ++k) {
        if (threadIdx.x != start + k) continue;
        projections[start + k] = -dots[k];
        coefficient = coefficient + dots[k];
      }
    }
    __syncthreads();
    squares[0] = 0;
    combine(
        p, projections, basis, [&](int i) { return w[i]; },
        [&](int i, Wide rest) { squares[0] += squared(next[i] = rest); });
  }

  Wide* kept = own_vector<Wide>(p.directions, p.n) + max(p.steps - 1, 0) * pitch;
  for_elements(
      p.steps ? p.n : 0, [&](int i) { return own_vector<Wide>(p.direction, p.n)[i]; },
      [&](int i, Wide z) { squares[1] += squared(kept[i] = z); });
  reduce_over_block(squares, Sum{});
  const double size = sqrt(squares[0]), inverse = 1 / Larger{}(size, 0x1p-1000);
  for_elements(p.n, [&](int i) { return next[i]; }, [&](int i, Wide v) { next[i] = v * inverse; });
  if (threadIdx.x > p.steps) return;
  // Not Wide{size}: in a conditional, CUDA 13.0 leaves its imaginary part unset.
  own_row<Wide>(p, p.coefficients, p.steps)[threadIdx.x] =
      threadIdx.x < p.steps ? coefficient : Wide{1} * size;
  if (threadIdx.x == 0 && p.steps == 1) own_row<Wide>(p, p.coefficients, 0)[1] = {sqrt(squares[1])};
}

// Solves the least-squares problem by Givens rotations, up to the step that meets the target or
// breaks down. Thread c of kLongestBasis rotates column c, and then solves row c.
template <class Field>
__device__ __forceinline__ void fit_directions(const KrylovParams& p) {
  using Wide = typename Field::Wide;
  struct Step {
    Wide cosine, sine, weight;
    bool is_usable;
  };
  auto& steps = shared_as<Step[kLongestBasis]>();
  const int c = threadIdx.x;
  const Wide* norms = own_row<Wide>(p, p.coefficients, 0);
  const Wide* column = own_row<Wide>(p, p.coefficients, min(c + 1, p.steps));
  const double first_norm = real_part(norms[0]);
  const double aim = p.aims[blockIdx.x] + p.aims[gridDim.x + blockIdx.x] * real_part(norms[1]);
  const double target = -Larger{}(-aim, -0.1);

  Wide top = column[0], left = {1}, right_side = {};
  double reduction = 1;
  int taken = 0;
  for (int k = 0; k < p.steps; taken = ++k) {
    if (c == k) {
      const double length = hypot(modulus(top), modulus(column[k + 1])), inverse = 1 / length;
      steps[k] = {top * inverse, column[k + 1] * inverse, {}, isfinite(length * inverse)};
    }
    __syncthreads();
    const Wide cosine = steps[k].cosine, sine = steps[k].sine;
    if (!(steps[k].is_usable && modulus(left) > target)) break;
    if (c == k) right_side = conjugate(cosine) * left;
    left = -sine * left;
    if (c < k || c >= p.steps) continue;
    own_row<Wide>(p, p.triangle, k)[c] = conjugate(cosine) * top + conjugate(sine) * column[k + 1];
    top = cosine * column[k + 1] - sine * top;
    reduction = modulus(left);
  }

  const Wide* row = own_row<Wide>(p, p.triangle, min(c, p.steps - 1));
  for (int k = taken - 1; k >= 0; --k) {
    if (c == k) steps[k].weight = right_side * (1 / real_part(row[k]));
    __syncthreads();
    if (c < k) right_side = multiply_add(-row[k], steps[k].weight, right_side);
  }
  if (c >= p.steps) return;
  own_row<Wide>(p, p.triangle, p.room - 1)[c] = c < taken ? steps[c].weight * first_norm : Wide{};
  double* progress = p.progress + blockIdx.x;
  progress[(4 + c) * gridDim.x] = reduction;
  if (c != 0) return;
  progress[0] = first_norm;
  progress[gridDim.x] = target;
  progress[2 * gridDim.x] = taken;
  progress[3 * gridDim.x] = 1;
}

// Outputs the input plus the weighted directions, and then their sum alone.
template <class Field>
__device__ __forceinline__ void combine_directions(const KrylovParams& p) {
  using Wide = typename Field::Wide;
  const long long pitch = static_cast<long long>(gridDim.x) * p.n;
  const Wide* weights = own_row<Wide>(p, p.triangle, p.room - 1);
  const Wide* directions = own_vector<Wide>(p.directions, p.n);
  Wide* output = own_vector<Wide>(p.output, p.n);
  Wide* sums = output + pitch;
  combine(p, weights, directions, [](int) { return Wide{}; }, [&](int i, Wide x) { sums[i] = x; });
  for_elements(
      p.n, [&](int i) { return own_vector<Wide>(p.input, p.n)[i] + sums[i]; },
      [&](int i, Wide y) { output[i] = y; });
}

}  // namespace solver
