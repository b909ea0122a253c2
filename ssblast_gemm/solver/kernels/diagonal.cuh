// LU of one diagonal block with no pivot search.
//
// It goes in stages of 32 columns. One warp factors the stage's square, a thread solves each row
// below it and each column beside it, and all update the rest, which they keep in registers.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

struct DiagonalParams {
  float* corner;
  unsigned* alarm;  // set if a multiplier is over the limit, or is NaN
  long long work_pitch;
  float multiplier_limit;
};

constexpr int kDiagonalThreads = 256;

template <class T>
class DiagonalLu {
  static constexpr int kSide = 32, kSquares = kPanel<T> / kSide;
  enum { kRows, kColumns };

  struct alignas(16) Shared {
    // The stage's L and U, as [kRows][k][row] and [kColumns][k][column]. Both have its square.
    T lines[2][kSide][kPanel<T> + Vector<T>::kSize];
    // What entry k of a line is multiplied by: the pivot's reciprocal in L, and 1 in U.
    T factors[2][kSide];
  };
  struct alignas(2 * sizeof(T) < 16 ? 2 * sizeof(T) : 16) Pair {
    T at[2];
  };

 public:
  __device__ explicit DiagonalLu(const DiagonalParams& p) : p_(p), shared_(shared_as<Shared>()) {}

  __device__ __forceinline__ void run() {
#pragma unroll
    for (int i = 0; i < 2 * kSquares; ++i) {
#pragma unroll
      for (int j = 0; j < kSquares; ++j) own_[i / 2][j][i % 2] = in_work(i / 2, j, i % 2);
    }
    run_from<0>();
    if (is_too_large_) *p_.alarm = 1;
  }

 private:
  // Of each square, a thread owns the two rows and the two columns that start here.
  __device__ static int row() { return threadIdx.x / 16 * 2; }
  __device__ static int column() { return threadIdx.x % 16 * 2; }

  __device__ Pair& in_work(int i, int j, int r) const {
    T* start = reinterpret_cast<T*>(p_.corner + (i * kSide + row() + r) * p_.work_pitch);
    return reinterpret_cast<Pair&>(start[j * kSide + column()]);
  }
  __device__ T& in_lower(int i, int r, int c) const {
    return shared_.lines[kRows][column() + c][i * kSide + row() + r];
  }
  __device__ Pair& in_upper(int j, int r) const {
    return reinterpret_cast<Pair&>(shared_.lines[kColumns][row() + r][j * kSide + column()]);
  }

  template <int kStage>
  __device__ __forceinline__ void run_from() {
    share<kStage>();
    __syncthreads();
    if (warp_ == 0) factor_square(kStage * kSide);
    __syncthreads();
    if constexpr (kStage + 1 < kSquares) {
      solve_lines(kStage * kSide);
      __syncthreads();
    }
    store<kStage>();
    if constexpr (kStage + 1 < kSquares) {
      update<kStage + 1>();
      __syncthreads();
      run_from<kStage + 1>();
    }
  }

  template <int kStage>
  __device__ __forceinline__ void share() const {
#pragma unroll
    for (int i = 2 * kStage; i < 2 * kSquares; ++i) {
      const int square = i / 2, r = i % 2;
      in_lower(square, r, 0) = own_[square][kStage][r].at[0];
      in_lower(square, r, 1) = own_[square][kStage][r].at[1];
      if (square > kStage) in_upper(square, r) = own_[kStage][square][r];
    }
  }

  template <int kStage>
  __device__ __forceinline__ void store() {
#pragma unroll
    for (int i = 2 * kStage; i < 2 * kSquares; ++i) {
      const int square = i / 2, r = i % 2;
      const Pair lower = {in_lower(square, r, 0), in_lower(square, r, 1)};
      in_work(square, kStage, r) = lower;
      if (square > kStage) in_work(kStage, square, r) = in_upper(square, r);
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const bool is_multiplier = square > kStage || row() + r > column() + c;
        is_too_large_ |= is_multiplier && !(pivot_size(lower.at[c]) <= p_.multiplier_limit);
      }
    }
  }

  template <int kFirst>
  __device__ __forceinline__ void update() {
    constexpr int kLeft = kSquares - kFirst;
#pragma unroll 4
    for (int k = 0; k < kSide; ++k) {
      Pair lower[kLeft], upper[kLeft];
#pragma unroll
      for (int i = 0; i < kLeft; ++i) {
        const int start = (kFirst + i) * kSide;
        lower[i] = reinterpret_cast<const Pair&>(shared_.lines[kRows][k][start + row()]);
        upper[i] = reinterpret_cast<const Pair&>(shared_.lines[kColumns][k][start + column()]);
      }
#pragma unroll
      for (int entry = 0; entry < 4 * kLeft * kLeft; ++entry) {
        const int i = entry / 4 / kLeft, j = entry / 4 % kLeft, r = entry / 2 % 2, c = entry % 2;
        T& sum = own_[kFirst + i][kFirst + j][r].at[c];
        sum = multiply_add(-lower[i].at[r], upper[j].at[c], sum);
      }
    }
  }

  // A lane to a row. The stages share this code and the next, as fetching it takes longer than
  // running it.
  __device__ __noinline__ static void factor_square(int first) {
    Shared& shared = shared_as<Shared>();
    const int lane = threadIdx.x;
    T x[kSide], own_inverse = {};
#pragma unroll
    for (int k = 0; k < kSide; ++k) x[k] = shared.lines[kRows][k][first + lane];
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
      const T inverse = reciprocal(of_lane(x[k], k));
      if (lane == k) own_inverse = inverse;
      T multiplier = {};
      if (lane > k) x[k] = multiplier = x[k] * inverse;
#pragma unroll
      for (int j = k + 1; j < kSide; ++j) x[j] = multiply_add(-multiplier, of_lane(x[j], k), x[j]);
    }
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
      shared.lines[kRows][k][first + lane] = shared.lines[kColumns][lane][first + k] = x[k];
    }
    shared.factors[kRows][lane] = own_inverse;
    shared.factors[kColumns][lane] = T{1};
  }

  // Rows are solved with the square's U, and columns with its L, by the same recurrence.
  __device__ __noinline__ static void solve_lines(int first) {
    Shared& shared = shared_as<Shared>();
    const int warp = threadIdx.x / 32, kind = warp % 2;
    const int line = first + (1 + warp / 2) * kSide + threadIdx.x % 32;
    if (line >= kPanel<T>) return;
    constexpr int kVector = Vector<T>::kSize;
    T x[kSide];
#pragma unroll
    for (int k = 0; k < kSide; ++k) x[k] = shared.lines[kind][k][line];
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
      x[k] = x[k] * shared.factors[kind][k];
      const auto* weights = reinterpret_cast<const Vector<T>*>(&shared.lines[1 - kind][k][first]);
#pragma unroll
      for (int j = k + 1; j < kSide; ++j) {
        x[j] = multiply_add(-x[k], weights[j / kVector].at[j % kVector], x[j]);
      }
    }
#pragma unroll
    for (int k = 0; k < kSide; ++k) shared.lines[kind][k][line] = x[k];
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
