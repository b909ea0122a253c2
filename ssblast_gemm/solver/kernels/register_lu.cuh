// LU of a few rows of a panel, in the registers of one block.
//
// A lane owns every 32nd row, and a warp every eighth group of columns; a group is one Vector. The
// owner factors a group alone, so the block meets at one barrier for each. The panel is cut into
// four stages of eight groups, which lets finished registers drop out of the unrolled code.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

constexpr int kLuWarps = 8, kLuThreads = 32 * kLuWarps;

// With kSearches it picks its pivots among twice as many rows as the panel has columns.
template <class T, bool kSearches>
class RegisterLu {
  static constexpr int kWidth = kPanel<T>, kGroup = Vector<T>::kSize, kStages = 4;
  static constexpr int kEach = (kSearches ? 2 : 1) * kGroup;

  struct Step {
    // Zero for the rows that are pivots already, which are thus left as they are.
    Vector<T> multipliers[kEach / kGroup][32];
  };

 public:
  static constexpr int kRows = 32 * kEach;

  struct Shared {
    Vector<T> staged[2][32][33];
    Step steps[4][kGroup];  // of the last four groups
    Vector<T> pivot_row[kLuWarps][kStages];
    unsigned pivots[kStages * kLuWarps];  // a group's rows, a byte each
  };

  __device__ explicit RegisterLu(Shared& shared) : shared_(shared) {}

  // `source(row)` is the row's address. One that is not `present(row)` is never a pivot.
  template <class Source, class Present>
  __device__ __forceinline__ void load(Source source, Present present) {
#pragma unroll
    for (int r = 0; r < kEach; ++r) {
      tags_[r] = present(32 * r + lane()) ? ~(32 * r + lane()) : 0;
#pragma unroll
      for (int i = 0; i < kStages; ++i) {
        a_[r][i] = reinterpret_cast<const Vector<T>*>(source(32 * r + group(i)))[lane()];
      }
    }
    transpose();
  }

  // Rows stay where they are.
  __device__ __forceinline__ void factor() {
    factor_stage<0>();
    factor_stage<1>();
    factor_stage<2>();
    factor_stage<3>();
  }

  __device__ int pivot(int column) const {
    return shared_.pivots[column / kGroup] >> 8 * (column % kGroup) & 0xFF;
  }

  // `target(row)` is the address for the row of L and U, or null if it is not wanted.
  template <class Target>
  __device__ __forceinline__ void store(Target target) {
    transpose();
#pragma unroll
    for (int r = 0; r < kEach; ++r) {
#pragma unroll
      for (int i = 0; i < kStages; ++i) {
        float* row = target(32 * r + group(i));
        if (row) reinterpret_cast<Vector<T>*>(row)[lane()] = a_[r][i];
      }
    }
  }

  // Whether one of the thread's multipliers was over the limit, or NaN.
  __device__ bool exceeds(float limit) const { return largest_ > leading_bits(Size{limit}); }

 private:
  using Size = decltype(pivot_size(T{}));

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int warp() { return threadIdx.x / 32; }
  __device__ static int group(int stage) { return stage * kLuWarps + warp(); }
  // With no search, the rows above a stage's are finished.
  __device__ static constexpr int first_open(int stage) {
    return kSearches ? 0 : stage * kEach / kStages;
  }

  // Goes between lanes along a row, as memory wants them, and lanes down a column.
  __device__ __forceinline__ void transpose() {
#pragma unroll
    for (int r = 0; r < kEach; ++r) {
      auto& staged = shared_.staged[r % 2];
#pragma unroll
      for (int i = 0; i < kStages; ++i) staged[group(i)][lane()] = a_[r][i];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kStages; ++i) a_[r][i] = staged[lane()][group(i)];
    }
  }

  // The owner of the next group puts off its later stages, so that the others wait less for it.
  template <int kStage>
  __device__ __forceinline__ void factor_stage() {
    constexpr int kFirst = kStage * kLuWarps, kEnd = kFirst + kLuWarps;
    int applied = kFirst;
#pragma unroll 1
    for (int next = kFirst;; ++next) {
      if (next > kFirst && next <= group(kStage)) apply<kStage, kStage, kStage + 1>(next - 1);
      if (next == group(kStage)) {
        factor_group<kStage>();
      } else if constexpr (kStage + 1 < kStages) {
#pragma unroll 1
        for (; applied < next; ++applied) apply<kStage, kStage + 1, kStages>(applied);
      }
      if (next == kEnd) break;
      __syncthreads();
    }
  }

  // Hands the stages [kFrom, kTo) of the pivot's row to every lane, and retires that row.
  template <int kStage, int kFrom, int kTo>
  __device__ __forceinline__ void share_pivot_row(int pivot, Vector<T> (&u)[kTo - kFrom]) {
    Vector<T>* shared = shared_.pivot_row[warp()];
    __syncwarp();
#pragma unroll
    for (int r = first_open(kStage); r < (kSearches ? kEach : first_open(kStage) + 1); ++r) {
      const bool is_pivot = pivot - lane() == 32 * r;
#pragma unroll
      for (int s = kFrom; s < kTo; ++s) {
        if (is_pivot) shared[s] = a_[r][s];
      }
      if (is_pivot) tags_[r] = 0;
    }
    __syncwarp();
#pragma unroll
    for (int s = kFrom; s < kTo; ++s) u[s - kFrom] = shared[s];
  }

  // Applies a factored group of stage kStage to the warp's groups in the stages [kFrom, kTo).
  template <int kStage, int kFrom, int kTo>
  __device__ __forceinline__ void apply(int factored) {
    const unsigned pivots = kSearches ? shared_.pivots[factored] : 0;
    constexpr int kUnrolled = kTo - kFrom == 1 ? kGroup : 1;
#pragma unroll kUnrolled
    for (int t = 0; t < kGroup; ++t) {
      Vector<T> multipliers[kEach / kGroup], u[kTo - kFrom];
#pragma unroll
      for (int v = 0; v < kEach / kGroup; ++v) {
        multipliers[v] = shared_.steps[factored % 4][t].multipliers[v][lane()];
      }
      share_pivot_row<kStage, kFrom, kTo>(
          kSearches ? pivots >> 8 * t & 0xFF : factored * kGroup + t, u);
#pragma unroll
      for (int r = first_open(kStage); r < kEach; ++r) {
#pragma unroll
        for (int i = 0; i < (kTo - kFrom) * kGroup; ++i) {
          T& a = a_[r][kFrom + i / kGroup].at[i % kGroup];
          a = multiply_add(-multipliers[r / kGroup].at[r % kGroup], u[i / kGroup].at[i % kGroup],
                           a);
        }
      }
    }
  }

  // The row's tag replaces the last bits of its entry's size, so one reduction finds both.
  __device__ __forceinline__ int search(int stage, int t) const {
    unsigned best = 0;
#pragma unroll
    for (int r = 0; r < kEach; ++r) {
      const unsigned size = leading_bits(pivot_size(a_[r][stage].at[t]));
      best = max(best, (size | 0x800000FFu) & tags_[r]);
    }
    return ~warp_max(best) & 0xFF;
  }

  template <int kStage>
  __device__ __forceinline__ void factor_group() {
    unsigned pivots = 0;
#pragma unroll
    for (int t = 0; t < kGroup; ++t) {
      const int column = group(kStage) * kGroup + t, pivot = kSearches ? search(kStage, t) : column;
      Vector<T> multipliers[kEach / kGroup] = {}, u[1];
      share_pivot_row<kStage, kStage, kStage + 1>(pivot, u);
      const T inverse = reciprocal(u[0].at[t]);
#pragma unroll
      for (int r = first_open(kStage); r < kEach; ++r) {
        T(&a)[kGroup] = a_[r][kStage].at;
        T& multiplier = multipliers[r / kGroup].at[r % kGroup];
        if (tags_[r]) a[t] = multiplier = a[t] * inverse;
        largest_ = max(largest_, leading_bits(pivot_size(multiplier)));
#pragma unroll
        for (int i = t + 1; i < kGroup; ++i) a[i] = multiply_add(-multiplier, u[0].at[i], a[i]);
      }
#pragma unroll
      for (int v = 0; v < kEach / kGroup; ++v) {
        shared_.steps[group(kStage) % 4][t].multipliers[v][lane()] = multipliers[v];
      }
      pivots |= unsigned(pivot) << 8 * t;
    }
    if (kSearches && lane() == 0) shared_.pivots[group(kStage)] = pivots;
  }

  Shared& shared_;
  unsigned tags_[kEach];  // the complement of the row's number, or 0 if it is absent or a pivot
  unsigned largest_ = 0;
  Vector<T> a_[kEach][kStages];
};

}  // namespace solver
