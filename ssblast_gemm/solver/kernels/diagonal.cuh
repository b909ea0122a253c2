// LU of one diagonal block with no pivot search, by one block of 16 x 16 threads.
#pragma once

#include "gemm/kernels/ptx/cluster.cuh"
#include "solver/kernels/scalar.cuh"

namespace solver {

struct DiagonalParams {
  float* corner;
  unsigned* too_large;  // set if a multiplier is over the limit, or is NaN
  long long work_pitch;
  float multiplier_limit;
};

// Elements are dealt out cyclically and stay in registers; only the pivot's row and column pass
// through shared memory.
template <class Field>
__device__ __forceinline__ void factor_diagonal(const DiagonalParams& p) {
  using T = typename Field::Work;
  constexpr int kEach = kPanel<T> / 16;
  struct alignas(16) Cross {
    T row[16][kEach], column[16][kEach];
  };
  auto& crosses = shared_as<Cross[2]>();
  const int y = threadIdx.x / 16, x = threadIdx.x % 16;
  const auto element = [&](int i, int j) -> T& {
    return reinterpret_cast<T*>(p.corner + (16 * i + y) * p.work_pitch)[16 * j + x];
  };
#if __CUDA_ARCH__ >= 900
  gemm::ptx::let_next_kernel_start();
#endif

  T a[kEach][kEach];
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) a[i / kEach][i % kEach] = element(i / kEach, i % kEach);

#pragma unroll
  for (int round = 0; round < kEach; ++round) {
#pragma unroll 1
    for (int owner = 0; owner < 16; ++owner) {
      Cross& cross = crosses[owner % 2];
#pragma unroll
      for (int i = round; i < kEach; ++i) {
        if (y == owner) cross.row[x][i] = a[round][i];
        if (x == owner) cross.column[y][i] = a[i][round];
      }
      __syncthreads();
      const T inverse = reciprocal(cross.row[owner][round]);
      T u[kEach];
#pragma unroll
      for (int j = round; j < kEach; ++j) u[j] = j > round || x > owner ? cross.row[x][j] : T{};
#pragma unroll
      for (int i = round; i < kEach; ++i) {
        const bool is_below = i > round || y > owner;
        const T multiplier = is_below ? cross.column[y][i] * inverse : T{};
#pragma unroll
        for (int j = round; j < kEach; ++j) a[i][j] = multiply_add(-multiplier, u[j], a[i][j]);
        if (is_below && x == owner) a[i][round] = multiplier;
      }
    }
  }

  bool too_large = false;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      element(i, j) = a[i][j];
      too_large |= 16 * i + y > 16 * j + x && !(pivot_size(a[i][j]) <= p.multiplier_limit);
    }
  }
  if (too_large) *p.too_large = 1;
}

}  // namespace solver
