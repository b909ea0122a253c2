// Solves with the factors, for one vector whose entries the threads of a crew hold.
#pragma once

#include "solver/kernels/small/factor.cuh"

namespace solver::small {

// A warp's rows of one strip of the factors, or of their transpose. Four lanes share four rows, as
// a row to each lane would ask L1 for four times as many lines.
template <class T, int kStrip>
struct SharedRows {
  static constexpr int kVector = Vector<T>::kSize, kColumns = kStrip / 4;
  alignas(16) T entries[kColumns][4];

  __device__ static int column(int c) {
    return (c / kVector * 4 + threadIdx.x % 4) * kVector + c % kVector;
  }

  __device__ __forceinline__ void load(const Factors<T>& factors, int row, int k, bool transposed) {
    const int first = row / 4 * 4;
    if (transposed) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c)
        copy_strip<4>(entries[c], factors.at(k + column(c), first));
      return;
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      T* const line = factors.at(first + r, k + column(0));
#pragma unroll
      for (int c = 0; c < kColumns; c += kVector) {
        const Vector<T> part = vector_at(line + 4 * c);
        for (int e = 0; e < kVector; ++e) entries[c + e][r] = part.at[e];
      }
    }
  }

  // Returns the product of this lane's own row.
  __device__ __forceinline__ T times(const T (&unknowns)[kStrip]) const {
    T sums[4] = {};
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const T unknown = unknowns[column(c)];
      for (int r = 0; r < 4; ++r) sums[r] = multiply_add(entries[c][r], unknown, sums[r]);
    }
    // Each lane keeps half of its sums, and hands the others to the lane that keeps those.
    const auto halve = [](T low, T high, int bit) {
      const bool is_high = threadIdx.x & bit;
      return (is_high ? high : low) + from_lane(is_high ? low : high, bit);
    };
    return halve(halve(sums[0], sums[2], 2), halve(sums[1], sums[3], 2), 1);
  }
};

// Solves with the lower or the upper triangle of the factors or of their transpose. The warp that
// owns a strip's unknowns finds them with shuffles, and posts them for the warps that wait.
template <bool kLower, class Team, class Crew, class T>
__device__ __forceinline__ T sweep(const Member<Team>& m, const Crew& crew, T value,
                                   bool transposed) {
  constexpr int kStrip = Team::kStrip, kLanes = Team::kWarpLanes;
  const int first = crew.first_in_warp(), i = min(crew.rank, m.size - 1);
  const bool has_row = crew.rank < m.size, is_unit = kLower != transposed;
  // Each row is divided by its pivot beforehand, which shortens the chain from unknown to unknown.
  const T* row = m.factors.at(i, 0);
  const T inverse = is_unit ? T{1} : row[i];
  value = value * inverse;

#pragma unroll 1
  for (int done = 0; done < m.size; done += kStrip) {
    const int k = kLower ? done : m.size - kStrip - done;
    const bool is_in_warp = first == k / kLanes * kLanes;
    if (is_in_warp) {
      alignas(16) T entries[kStrip];
      if (transposed) {
#pragma unroll
        for (int j = 0; j < kStrip; ++j) entries[j] = *m.factors.at(k + j, i);
      } else {
        copy_strip<kStrip>(entries, row + k);
      }
#pragma unroll
      for (int step = 0; step < kStrip; ++step) {
        const int j = kLower ? step : kStrip - 1 - step;
        if (Team::kHasOneStrip && j / 4 * 4 >= m.n) continue;
        const T entry = (kLower ? i > k + j : i < k + j) ? entries[j] * inverse : T{};
        value = multiply_add(entry, -of_lane(value, k + j, kLanes), value);
      }
    }
    if constexpr (!Team::kHasOneStrip) {
      auto& unknowns = crew.candidate(0, done / kStrip % 2).row;
      if (has_row && i >= k && i < k + kStrip) unknowns[i - k] = value;
      const bool is_waiting = !is_in_warp && (kLower ? first > k && first < m.size : first < k);
      SharedRows<T, kStrip> rows = {};
      if (is_waiting) rows.load(m.factors, i, k, transposed);
      crew.sync();
      if (is_waiting) value = multiply_add(rows.times(unknowns), -inverse, value);
    }
  }
  return value;
}

// Applies the inverse of the scaled matrix, or its plain transpose. Entry i is with the thread of
// rank i in the team's crew; the others pass and get zero.
template <class Team, class T>
__device__ __forceinline__ T substitute(const Member<Team>& m, T value, bool transposed) {
  const auto crew = m.team.crew();
  if (!m.team.is_in_crew()) return {};
  const int i = crew.rank;
  const bool has_row = i < m.size;
  const int stored = has_row ? m.factors.order[i] : 0;
  const auto permute = [&](int to, int from) {
    if (has_row) m.vector[to] = value;
    crew.sync();
    if (has_row) value = m.vector[from];
    crew.sync();
  };
  if (!transposed) permute(i, stored);
  value = sweep<true>(m, crew, value, transposed);
  value = sweep<false>(m, crew, value, transposed);
  if (transposed) permute(stored, i);
  return i < m.n ? value : T{};
}

}  // namespace solver::small
