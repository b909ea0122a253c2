// Solves with the factors, for one vector whose entries the team's threads hold.
#pragma once

#include "solver/kernels/direct/factor.cuh"

namespace solver::direct {

// Solves with the lower or the upper triangle of the factors or of their transpose. The warp that
// owns a strip's unknowns finds them with shuffles, and the other warps then take them from memory.
template <bool kLower, class Team, class T>
__device__ __forceinline__ T sweep(const Member<Team>& m, const Team& crew, T value,
                                   bool transposed) {
  constexpr int kStrip = Team::kStrip, kLanes = Team::kWarpLanes;
  const int i = crew.rank, warp = crew.first_in_warp() / kLanes;
  const bool has_row = i < m.size, is_unit = kLower != transposed;
  const T* row = m.factors.at(has_row ? i : 0, 0);
  const T inverse = has_row && !is_unit ? row[i] : T{1};
  const auto depends_on = [&](int j) { return has_row && (kLower ? i > j : i < j); };

#pragma unroll 1
  for (int done = 0; done < m.size; done += kStrip) {
    const int k = kLower ? done : m.size - kStrip - done;
    const bool is_in_warp = Team::kHasOneStrip || warp == k / kLanes;
    const bool is_waiting = depends_on(kLower ? k : k + kStrip - 1);
    alignas(16) T entries[kStrip] = {};
    if (is_waiting && transposed) {
#pragma unroll
      for (int j = 0; j < kStrip; ++j) entries[j] = *m.factors.at(k + j, i);
    } else if (is_waiting) {
      copy_strip<kStrip>(entries, row + k);
    }
    if (is_in_warp) {
#pragma unroll
      for (int step = 0; step < kStrip; ++step) {
        const int j = kLower ? step : kStrip - 1 - step;
        const T unknown = of_lane(value * inverse, k + j, kLanes);
        if (depends_on(k + j)) value = multiply_add(entries[j], -unknown, value);
      }
    }
    if constexpr (!Team::kHasOneStrip) {
      if (i >= k && i < k + kStrip) m.vector[i] = value * inverse;
      crew.sync();
      if (is_waiting && !is_in_warp) {
#pragma unroll
        for (int j = 0; j < kStrip; ++j) value = multiply_add(entries[j], -m.vector[k + j], value);
      }
    }
  }
  return value * inverse;
}

// Applies the inverse of the scaled matrix, or its plain transpose. Entry i is with the thread of
// rank i in the crew for all rows; the others pass and get zero.
template <class Team, class T>
__device__ __forceinline__ T substitute(const Member<Team>& m, T value, bool transposed) {
  const Team crew = m.team.crew(m.size);
  if (!crew.is_present()) return {};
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

}  // namespace solver::direct
