// LU with partial pivoting, or Cholesky in its root-free form L·(DLᴴ), a strip at a time.
//
// Inside a block of columns the strips go in Crout's order, and each block then updates the
// trailing matrix. A strip is factored in registers, and the updates run on the tensor cores.
#pragma once

#include "solver/kernels/small/member.cuh"

namespace solver::small {

template <int kStrip, class T>
__device__ __forceinline__ void copy_strip(T* to, const T* from) {
#pragma unroll
  for (int j = 0; j < kStrip; j += Vector<T>::kSize) {
    vector_at(to + j) = *reinterpret_cast<const Vector<T>*>(from + j);
  }
}

// Factors the strip whose corner is (k, k), a row to a thread. Past `columns` it must be a part of
// the identity. Returns the word of its largest pivot. One that is zero, or for Cholesky not
// positive, fills the factors with NaN.
template <bool kPositive, class Team, class T>
__device__ __forceinline__ unsigned factor_strip(const Team& team, const Factors<T>& factors, int k,
                                                 int rows, int columns) {
  constexpr int kStrip = Team::kStrip, kVector = Vector<T>::kSize;
  const int rank = team.rank;
  const bool has_row = rank < rows;
  const int stored = has_row ? factors.order[k + rank] : 0;
  // Where the row stands in the strip. Those from the current column on are still open.
  int place = has_row ? rank : -1;
  unsigned largest_pivot = 0;
  alignas(16) T own[kStrip] = {};
  if (has_row) copy_strip<kStrip>(own, factors.stored_at(stored, k));

#pragma unroll
  for (int j = 0; j < kStrip; ++j) {
    if (j == columns) break;
    const int turn = j % 2, first = j / kVector * kVector;
    unsigned best[] = {key_of(0, j)};
    if constexpr (kPositive) {
      // The pivot's row is taken from its column, which keeps U exactly L's mirror image.
      const T inverse = {reciprocal(max(real_part(own[j]), 0.0))};
      if (rank >= j && rank < kStrip) {
        team.candidate(0, turn).row[rank] = rank == j ? inverse : conjugate(own[j]);
      }
      if (has_row && rank >= kStrip) *factors.stored_at(k + j, k + rank) = conjugate(own[j]);
      team.sync();
    } else {
      // Every row prepares to be the pivot while the search goes on.
      const T inverse = reciprocal(own[j]);
      const unsigned key = place >= j ? key_of(word_of(own[j]), rank) : 0;
      best[0] = warp_max<Team::kWarpLanes>(key);
      if (key && key == best[0]) {
        auto& offer = team.candidate(rank, turn);
#pragma unroll
        for (int c = first; c < kStrip; ++c) offer.row[c] = c == j ? inverse : own[c];
        offer.place = place;
      }
      team.merge_warps(best, turn);
      largest_pivot = max(largest_pivot, best[0]);
    }

    const bool is_pivot = rank == rank_in(best[0]);
    const auto& pivot = team.candidate(rank_in(best[0]), turn);
    if (!kPositive && place == j) place = pivot.place;
    if (is_pivot) {
      place = j;
#pragma unroll
      for (int c = j; c < (kPositive ? kStrip : j + 1); ++c) own[c] = pivot.row[c];
    } else if (place > j) {
      own[j] = own[j] * pivot.row[j];
#pragma unroll
      for (int c = j + 1; c < kStrip; ++c) own[c] = multiply_add(-own[j], pivot.row[c], own[c]);
    }
  }

  if (has_row) {
    copy_strip<kStrip>(factors.stored_at(stored, k), own);
    factors.order[k + place] = stored;
  }
  return largest_pivot;
}

template <class T>
struct alignas(16) Pair {
  T at[2];
};

// A warp subtracts L[row.., first..last) · U[first..last), column..] from a square of one strip.
// The operands go straight from memory to the tensor cores; other warps hide the latency.
//
// It multiplies the transposes. The instruction's rows g and g + 8 then stand for neighbouring
// columns, and every load is 16 bytes that are used as they come.
template <int kStrip, class T>
__device__ __forceinline__ void update_tile(const Factors<T>& factors, int row, int column,
                                            int first, int last) {
  constexpr int kDepth = Vector<T>::kSize, kDown = kStrip / 8, kAcross = kStrip / 16;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto pairs = [&](int i) {
    return reinterpret_cast<Pair<T>*>(factors.at(i, column + 2 * g));
  };
  T sums[kDown][kAcross][4];
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i) {
      Pair<T>* const line = pairs(row + i / 2 * 8 + 2 * t + i % 2);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        visit(line[8 * j], sums[i / 2][j][i % 2], sums[i / 2][j][i % 2 + 2]);
      }
    }
  };
  // The sums are negated, which also keeps the compiler from tying their registers to the pairs'.
  for_each_pair([](Pair<T> pair, T& even, T& odd) { even = -pair.at[0], odd = -pair.at[1]; });

  const Vector<T>* left[kDown];
#pragma unroll
  for (int i = 0; i < kDown; ++i) left[i] = &vector_at(factors.at(row + 8 * i + g, t * kDepth));
#pragma unroll(32 / kStrip)
  for (unsigned k = first; k < last; k += 4 * kDepth) {
    Vector<T> l[kDown];
    Pair<T> u[kDepth][kAcross];
#pragma unroll
    for (int i = 0; i < kDown; ++i) l[i] = left[i][k / kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) u[d][j] = pairs(k + t * kDepth + d)[8 * j];
    }
#pragma unroll
    for (int step = 0; step < kDepth * kAcross * kDown; ++step) {
      const int d = step / kDown / kAcross, j = step / kDown % kAcross, i = step % kDown;
      add_product(sums[i][j], u[d][j].at[0], u[d][j].at[1], l[i].at[d]);
    }
  }
  for_each_pair([](Pair<T>& pair, T even, T odd) { pair = {-even, -odd}; });
}

// Whole strips of rows or columns.
struct Range {
  int first, last;
};

// Subtracts L[rows, depth] · U[depth, columns]; for Cholesky, only from the lower triangle.
template <bool kPositive, class Team>
__device__ __forceinline__ void update(const Member<Team>& m, Range rows, Range columns,
                                       Range depth) {
  constexpr int kStrip = Team::kStrip;
  const int down = (rows.last - rows.first) / kStrip;
  const int across = (columns.last - columns.first) / kStrip;
  for (int tile = m.team.first_in_warp() / 32; tile < down * across;
       tile += m.team.threads() / 32) {
    // Tiles go down bands of four, so that neighbouring warps find their operands in L1.
    const int band = tile / (4 * across) * 4, height = min(4, down - band);
    const int in_band = tile - band * across;
    const int row = rows.first + (band + in_band % height) * kStrip;
    const int column = columns.first + in_band / height * kStrip;
    if (kPositive && column > row) continue;
    update_tile<kStrip>(m.factors, row, column, depth.first, depth.last);
  }
}

// Solves with the strip's unit triangle for the rows of U to its right, a column to a thread.
template <class Team>
__device__ __forceinline__ void finish_rows(const Member<Team>& m, int k) {
  using T = typename Team::T;
  constexpr int kStrip = Team::kStrip;
  auto& triangle = m.team.head().triangle;
#pragma unroll 4
  for (int e = threadIdx.x; e < kStrip * kStrip; e += blockDim.x) {
    triangle[e % kStrip][e / kStrip] = *m.factors.at(k + e / kStrip, k + e % kStrip);
  }
  m.team.sync();
  const int column = k + kStrip + m.team.rank;
  if (column >= m.size) return;
  T own[kStrip];
#pragma unroll
  for (int i = 0; i < kStrip; ++i) own[i] = *m.factors.at(k + i, column);
#pragma unroll
  for (int j = 0; j < kStrip; ++j) {
#pragma unroll
    for (int i = j + 1; i < kStrip; ++i) own[i] = multiply_add(triangle[j][i], -own[j], own[i]);
  }
#pragma unroll
  for (int i = 1; i < kStrip; ++i) *m.factors.at(k + i, column) = own[i];
}

// Factors the work array in blocks of that many columns. Returns the word of the largest pivot that
// this thread has seen.
template <bool kPositive, class Team>
__device__ __forceinline__ unsigned factor(const Member<Team>& m, int block) {
  constexpr int kStrip = Team::kStrip;
  if constexpr (Team::kHasOneStrip) {
    return factor_strip<kPositive>(m.team, m.factors, 0, kStrip, m.n);
  } else {
    unsigned largest_pivot = 0;
    for (int k = 0, start = 0;; k += kStrip) {
      const int next = k + kStrip;
      const auto factor_with = [&](const auto& crew) {
        const unsigned word = factor_strip<kPositive>(crew, m.factors, k, m.size - k, kStrip);
        largest_pivot = max(largest_pivot, word);
      };
      if (Team::kScope == Scope::kBlocks && m.size - k > blockDim.x) {
        factor_with(m.team);
      } else if (m.team.is_in_first_block()) {
        const auto crew = m.team.first_warps(m.size - k);
        if (crew.first_in_warp() < m.size - k) {
          factor_with(crew);
        } else {
          // A warp with no row keeps each column's barrier, and leaves the rest to the others.
#pragma unroll 1
          for (int j = 0; j < kStrip; ++j) crew.sync();
        }
      }
      if (next == m.size) return largest_pivot;
      m.team.sync();
      if constexpr (!kPositive) {
        if (k > start) update<false>(m, {k, next}, {next, m.size}, {start, k});
        finish_rows(m, k);
        m.team.sync();
      }
      const bool ends_block = next - start == block;
      const Range columns = {next, ends_block ? m.size : next + kStrip};
      update<kPositive>(m, {next, m.size}, columns, {start, next});
      m.team.sync();
      if (ends_block) start = next;
    }
  }
}

}  // namespace solver::small
