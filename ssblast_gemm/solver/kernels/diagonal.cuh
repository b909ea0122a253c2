// LU of one diagonal block with no pivot search.
//
// It goes in stages of 32 columns. One warp factors the stage's square. Meanwhile the other eight
// update the rest, which they keep in registers; then a thread solves each row below the square and
// each column beside it.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

struct DiagonalParams {
  float* corner;
  unsigned* alarm;  // set if a multiplier is over the limit, or is NaN
  long long work_pitch;
  float multiplier_limit;
};

constexpr int kUpdatingWarps = 8, kDiagonalThreads = 32 * (kUpdatingWarps + 1);

template <class T>
class DiagonalLu {
  static constexpr int kSide = 32, kSquares = kPanel<T> / kSide, kVector = Vector<T>::kSize;
  enum { kLower, kUpper };

  // L is kept as [kLower][k][row], and U as [kUpper][k][column].
  struct alignas(16) Shared {
    T square[2][kSide][kSide + kVector];
    T lines[2][kSide][kPanel<T> - kSide + kVector];  // those of the first square are left out
    // What entry k of a line is multiplied by: the pivot's reciprocal in L, and 1 in U.
    T factors[2][kSide];
  };
  struct alignas(sizeof(T) == 4 ? 8 : 16) Pair {
    T at[2];
  };

 public:
  __device__ explicit DiagonalLu(const DiagonalParams& p) : p_(p), shared_(shared_as<Shared>()) {}

  __device__ __forceinline__ void run() {
    if (warp_ < kUpdatingWarps) {
#pragma unroll
      for (int i = 0; i < 2 * kSquares; ++i) {
#pragma unroll
        for (int j = 0; j < kSquares; ++j) own_[i / 2][j][i % 2] = in_work(i / 2, j, i % 2);
      }
    }
    run_from<0>();
    if (is_too_large_) *p_.alarm = 1;
  }

 private:
  // Of each square, an updating thread owns the two rows and the two columns that start here.
  __device__ static int row() { return threadIdx.x / 16 * 2; }
  __device__ static int column() { return threadIdx.x % 16 * 2; }

  __device__ Pair& in_work(int i, int j, int r) const {
    T* start = reinterpret_cast<T*>(p_.corner + (i * kSide + row() + r) * p_.work_pitch);
    return reinterpret_cast<Pair&>(start[j * kSide + column()]);
  }
  __device__ Pair& in_square(int r) const {
    return reinterpret_cast<Pair&>(shared_.square[kUpper][row() + r][column()]);
  }
  // Two adjacent lines of the square that is `number` down in L, or across in U.
  __device__ Pair& in_lines(int factor, int k, int number) const {
    const int line = (number - 1) * kSide + (factor == kLower ? row() : column());
    return reinterpret_cast<Pair&>(shared_.lines[factor][k][line]);
  }

  template <int kStage>
  __device__ __forceinline__ void run_from() {
    const bool updates = warp_ < kUpdatingWarps;
    if (updates) {
      if constexpr (kStage > 0) update<kStage, true>();
      in_square(0) = own_[kStage][kStage][0], in_square(1) = own_[kStage][kStage][1];
    }
    __syncthreads();
    if (!updates) {
      factor_square();
    } else if constexpr (kStage > 0) {
      store_lines<kStage - 1>();
      if constexpr (kStage + 1 < kSquares) update<kStage, false>();
    }
    __syncthreads();
    if constexpr (kStage + 1 < kSquares) {
      if (updates) share_lines<kStage>();
      __syncthreads();
      solve_lines(kStage);
      if (updates) store_square(kStage);
      __syncthreads();
      run_from<kStage + 1>();
    } else if (updates) {
      store_square(kStage);
    }
  }

  template <int kStage>
  __device__ __forceinline__ void share_lines() const {
#pragma unroll
    for (int i = 2 * kStage + 2; i < 2 * kSquares; ++i) {
      const int number = i / 2, e = i % 2;
      const Pair(&below)[2] = own_[number][kStage];
      in_lines(kLower, column() + e, number) = {below[0].at[e], below[1].at[e]};
      in_lines(kUpper, row() + e, number) = own_[kStage][number][e];
    }
  }

  __device__ __forceinline__ void check(T multiplier) {
    is_too_large_ |= !(pivot_size(multiplier) <= p_.multiplier_limit);
  }

  template <int kStage>
  __device__ __forceinline__ void store_lines() {
#pragma unroll
    for (int number = kStage + 1; number < kSquares; ++number) {
      const Pair left = in_lines(kLower, column(), number);
      const Pair right = in_lines(kLower, column() + 1, number);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        in_work(number, kStage, r) = {left.at[r], right.at[r]};
        in_work(kStage, number, r) = in_lines(kUpper, row() + r, number);
        check(left.at[r]), check(right.at[r]);
      }
    }
  }

  __device__ __forceinline__ void store_square(int stage) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Pair pair = in_square(r);
      in_work(stage, stage, r) = pair;
      if (row() + r > column()) check(pair.at[0]);
      if (row() > column()) check(pair.at[1]);
    }
  }

  // Subtracts the last stage's product from this stage's square, or else from all the others.
  template <int kStage, bool kOfSquare>
  __device__ __forceinline__ void update() {
    constexpr int kCount = kOfSquare ? 1 : kSquares - kStage;
#pragma unroll 8
    for (int k = 0; k < kSide; ++k) {
      Pair lower[kCount], upper[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        lower[i] = in_lines(kLower, k, kStage + i), upper[i] = in_lines(kUpper, k, kStage + i);
      }
#pragma unroll
      for (int entry = kOfSquare ? 0 : 4; entry < 4 * kCount * kCount; ++entry) {
        const int i = entry / 4 / kCount, j = entry / 4 % kCount, r = entry / 2 % 2, c = entry % 2;
        T& sum = own_[kStage + i][kStage + j][r].at[c];
        sum = multiply_add(-lower[i].at[r], upper[j].at[c], sum);
      }
    }
  }

  // A lane to a row. The stages share this code and the next, which is long once unrolled. Pivot
  // rows pass through shared memory, as the compiler may put shuffles into one dependent chain.
  __device__ __noinline__ static void factor_square() {
    Shared& shared = shared_as<Shared>();
    auto& rows = shared.square[kUpper];
    const int lane = threadIdx.x % 32;
    T x[kSide], own_inverse = {};
#pragma unroll
    for (int k = 0; k < kSide; ++k) x[k] = rows[lane][k];
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
      const T inverse = reciprocal(of_lane(x[k], k));
      if (lane == k) own_inverse = inverse;
      T multiplier = {};
      if (lane > k) x[k] = multiplier = x[k] * inverse;
      __syncwarp();
#pragma unroll
      for (int j = k + 1; j < kSide; ++j) x[j] = multiply_add(-multiplier, rows[k][j], x[j]);
      if (lane != k + 1) continue;
#pragma unroll
      for (int j = (k + 1) / kVector * kVector; j < kSide; ++j) rows[k + 1][j] = x[j];
    }
    __syncwarp();
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
      rows[lane][k] = shared.square[kLower][k][lane] = x[k];
    }
    shared.factors[kLower][lane] = own_inverse;
    shared.factors[kUpper][lane] = T{1};
  }

  // Rows are solved with the square's U, and columns with its L, by the same recurrence.
  __device__ __noinline__ static void solve_lines(int stage) {
    Shared& shared = shared_as<Shared>();
    const int warp = threadIdx.x / 32, factor = warp % 2;
    const int line = (stage + warp / 2) * kSide + threadIdx.x % 32;
    if (line >= kPanel<T> - kSide) return;
    T x[kSide];
#pragma unroll
    for (int k = 0; k < kSide; ++k) x[k] = shared.lines[factor][k][line];
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
      x[k] = x[k] * shared.factors[factor][k];
      const auto* weights = reinterpret_cast<const Vector<T>*>(shared.square[1 - factor][k]);
#pragma unroll
      for (int j = k + 1; j < kSide; ++j) {
        x[j] = multiply_add(-x[k], weights[j / kVector].at[j % kVector], x[j]);
      }
    }
#pragma unroll
    for (int k = 0; k < kSide; ++k) shared.lines[factor][k][line] = x[k];
  }

  const DiagonalParams& p_;
  Shared& shared_;
  // The shuffle tells the compiler that branches on it do not divide a warp.
  const int warp_ = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  Pair own_[kSquares][kSquares][2];
  bool is_too_large_ = false;
};

template <class Field>
__device__ __forceinline__ void factor_diagonal(const DiagonalParams& p) {
  follow_previous_kernel();
  DiagonalLu<typename Field::Work>(p).run();
}

}  // namespace solver
