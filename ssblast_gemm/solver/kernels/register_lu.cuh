// LU with partial pivoting of a few rows of a panel, in the registers of one block.
//
// A lane owns every 32nd row, and a warp every eighth group of columns; a group is one Vector. The
// owner factors a group alone, so the block meets at one barrier for each. The panel is cut into
// four stages of eight groups, which lets finished registers drop out of the unrolled code.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

constexpr int kLuWarps = 8, kLuThreads = 32 * kLuWarps;

// It picks its pivots among twice as many rows as the panel has columns.
template <class T>
class RegisterLu {
  static constexpr int kWidth = kPanel<T>, kGroup = Vector<T>::kSize, kStages = 4;
  static constexpr int kEach = 2 * kGroup;

  // What the owner of a group hands to the other warps.
  struct Factored {
    // Zero for the rows that are pivots already, which are thus left as they are.
    Vector<T> multipliers[32 * kEach];
    // Four bits for each of a lane's rows: kIsPivot + t for that of the group's column t, else 0.
    unsigned roles[32];
  };
  static constexpr unsigned kIsPivot = 4;

 public:
  static constexpr int kRows = 32 * kEach;

  struct Shared {
    Vector<T> staged[2][32][33];
    Factored recent[4];
    Vector<T> pivot_rows[kLuWarps][kStages][kGroup];
    alignas(4) unsigned char pivots[kWidth];
  };

  __device__ explicit RegisterLu(Shared& shared) : shared_(shared) {}

  // `source(row)` is the row's address. One that is not `present(row)` is never a pivot.
  template <class Source, class Present>
  __device__ __forceinline__ void load(Source source, Present present) {
#pragma unroll
    for (int r = 0; r < kEach; ++r) {
      tags_[r] = present(32 * r + lane()) ? ~(32 * r + lane()) : 0u;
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

  __device__ int pivot(int column) const { return shared_.pivots[column]; }

  // Writes each row of L and U to row `place(row)` of an array, unless that is negative.
  template <class Place>
  __device__ __forceinline__ void store(float* array, long long pitch, Place place) {
    int places[kEach][kStages];
#pragma unroll
    for (int i = 0; i < kEach * kStages; ++i) {
      places[i / kStages][i % kStages] = place(i / kStages * 32 + group(i % kStages));
    }
    transpose();
#pragma unroll
    for (int i = 0; i < kEach * kStages; ++i) {
      const int to = places[i / kStages][i % kStages];
      Vector<T>* row = reinterpret_cast<Vector<T>*>(array + to * pitch);
      if (to >= 0) row[lane()] = a_[i / kStages][i % kStages];
    }
  }

 private:
  __device__ static unsigned lane() { return threadIdx.x % 32; }
  __device__ int group(int stage) const { return stage * kLuWarps + warp_; }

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
      if (next > kFirst && next <= group(kStage)) apply<kStage, kStage + 1>(next - 1);
      if (next == group(kStage)) {
        factor_group<kStage>();
      } else if constexpr (kStage + 1 < kStages) {
#pragma unroll 1
        for (; applied < next; ++applied) apply<kStage + 1, kStages>(applied);
      }
      if (next == kEnd) break;
      __syncthreads();
    }
  }

  // Applies a factored group to the warp's groups in the stages [kFrom, kTo). All its pivot rows
  // pass through shared memory at once, and are then eliminated among themselves.
  template <int kFrom, int kTo>
  __device__ __forceinline__ void apply(int number) {
    const Factored& factored = shared_.recent[number % 4];
    auto& pivot_rows = shared_.pivot_rows[warp_];
    const unsigned roles = factored.roles[lane()];
    Vector<T> multipliers[kEach], of_pivot[kGroup];
#pragma unroll
    for (int t = 1; t < kGroup; ++t) of_pivot[t] = factored.multipliers[pivot(number * kGroup + t)];
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kEach; ++r) {
      const bool is_pivot = roles >> 4 * r & kIsPivot;
#pragma unroll
      for (int s = kFrom; s < kTo; ++s) {
        if (is_pivot) pivot_rows[s][roles >> 4 * r & kIsPivot - 1] = a_[r][s];
      }
      if (is_pivot) tags_[r] = 0;
    }
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kEach; ++r) {
      multipliers[r] = factored.multipliers[32 * r + lane()];
    }
#pragma unroll
    for (int s = kFrom; s < kTo; ++s) {
      Vector<T> u[kGroup];
#pragma unroll
      for (int t = 0; t < kGroup; ++t) {
        u[t] = pivot_rows[s][t];
#pragma unroll
        for (int k = 0; k < t; ++k) subtract(u[t], of_pivot[t].at[k], u[k]);
#pragma unroll
        for (int r = 0; r < kEach; ++r) {
          subtract(a_[r][s], multipliers[r].at[t], u[t]);
        }
      }
    }
  }

  __device__ __forceinline__ static void subtract(Vector<T>& row, T multiplier, const Vector<T>& u,
                                                  int first = 0) {
#pragma unroll
    for (int i = first; i < kGroup; ++i) row.at[i] = multiply_add(-multiplier, u.at[i], row.at[i]);
  }

  // Returns the row with the largest entry in column t of the warp's group. `best` becomes the
  // lane's own best row. A row's tag replaces the last bits of its size, so one reduction finds
  // both.
  __device__ __forceinline__ int search(int stage, int t, Vector<T>& best) const {
    unsigned keys[kEach], largest = 0;
#pragma unroll
    for (int r = 0; r < kEach; ++r) {
      keys[r] = (leading_bits(pivot_size(a_[r][stage].at[t])) | 0x800000FFu) & tags_[r];
      largest = max(largest, keys[r]);
    }
    const int row = ~warp_max(largest) & 0xFF;
#pragma unroll
    for (int r = 1; r < kEach; ++r) {
      if (keys[r] == largest) best = a_[r][stage];
    }
    return row;
  }

  template <int kStage>
  __device__ __forceinline__ void factor_group() {
    Vector<T> multipliers[kEach] = {};
    unsigned roles = 0;
#pragma unroll
    for (int t = 0; t < kGroup; ++t) {
      const int column = group(kStage) * kGroup + t;
      Vector<T> u = a_[0][kStage];
      const unsigned pivot = search(kStage, t, u);
#pragma unroll
      for (int i = t; i < kGroup; ++i) u.at[i] = of_lane(u.at[i], pivot % 32);
      const T inverse = reciprocal(u.at[t]);
      if (pivot % 32 == lane()) roles |= kIsPivot + t << pivot / 32 * 4;
      if (lane() == 0) shared_.pivots[column] = pivot;
#pragma unroll
      for (int r = 0; r < kEach; ++r) {
        T &entry = a_[r][kStage].at[t], &multiplier = multipliers[r].at[t];
        if (tags_[r] == ~pivot) tags_[r] = 0;
        if (tags_[r]) entry = multiplier = entry * inverse;
        subtract(a_[r][kStage], multiplier, u, t + 1);
      }
    }
    Factored& factored = shared_.recent[group(kStage) % 4];
    factored.roles[lane()] = roles;
#pragma unroll
    for (int r = 0; r < kEach; ++r) {
      factored.multipliers[32 * r + lane()] = multipliers[r];
    }
  }

  Shared& shared_;
  // The shuffle tells the compiler that branches on it do not divide a warp.
  const int warp_ = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  unsigned tags_[kEach];  // the complement of the row's number, or 0 if it is absent or a pivot
  Vector<T> a_[kEach][kStages];
};

}  // namespace solver
