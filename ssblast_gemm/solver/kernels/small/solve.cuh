// Solves a batch of small systems in one launch: each team checks, scales and factors a matrix,
// refines its right-hand sides, and judges them.
#pragma once

#include "solver/kernels/small/refine.cuh"

namespace solver {

// What a later launch needs to solve with the same factors: for each row, and for each member.
struct KeptRow {
  double row_scale, column_scale;
  unsigned long long checksum;
  int order;
};
struct KeptMember {
  small::Norms norms;
  double rough_inverse_norm;
};

// The places of a job's figures for a report. The last is followed by one for each later step.
enum ReportedFigure { kConditionFigure, kForwardErrorFigure, kStepsFigure, kHistoryFigure };

// A job is one member with every groups-th of its right-hand sides. Strides count elements.
struct SmallParams {
  const void *a, *b;
  // (members, n, columns), contiguous.
  void* x;
  const void* probe;
  // Null, or (members, n) column scales for the scaling to start from.
  const double* start;
  // An array for each member if factors are kept, and else for each team; null for shared memory.
  void* work;
  unsigned char* scratch;
  // Null unless factors are kept.
  KeptRow* kept_rows;
  KeptMember* kept_members;
  // Zeroed, or null if no report is wanted.
  double* figures;
  // Zeroed bytes on the host: one that is set if any job is not fine, and then each one's code.
  unsigned char* codes;
  long long a_strides[3], b_strides[3];
  Limits limits;
  // This launch's jobs are those from first_job up to end_job.
  int first_job, end_job;
  int n, columns, groups, pitch, block, team_blocks, shared_bytes, scratch_bytes;
  int is_factored, transposed;
};

namespace small {

// Lays out a member's vectors, and behind them its work array if that is in shared memory.
template <class Team>
__device__ __forceinline__ Member<Team> member_of(const SmallParams& p, const Team& team,
                                                  long long index) {
  using T = typename Team::T;
  const int size = Team::kStrip * (Team::kHasOneStrip ? 1 : (p.n - 1) / Team::kStrip + 1);
  T* vectors = reinterpret_cast<T*>(team.common);
  double* reals = reinterpret_cast<double*>(vectors + 2 * size);
  T* work = reinterpret_cast<T*>(reals + 4 * size);
  if (p.work) work = static_cast<T*>(p.work) + (p.kept_rows ? index : team.index) * size * p.pitch;
  const T* entries = static_cast<const T*>(p.a) + index * p.a_strides[0];
  return {
      .team = team,
      .n = p.n,
      .size = size,
      .a = {entries, p.a_strides[1], p.a_strides[2], reals, reals + size},
      .factors = {work, reinterpret_cast<int*>(reals + 3 * size), static_cast<unsigned>(p.pitch)},
      .x = vectors,
      .vector = vectors + size,
      .magnitudes = reals + 2 * size};
}

// What is known of a member before its right-hand sides are looked at.
struct Prepared {
  Code code;
  Norms norms;
  double largest_pivot;
};

// Scales and factors the member, or takes up its kept factors once A is seen to be unchanged.
template <bool kPositive, class Team>
__device__ __forceinline__ Prepared prepare(const SmallParams& p, const System<Team>& s,
                                            long long index) {
  const Member<Team>& m = s.m;
  const int i = m.team.rank;
  KeptRow* const kept = p.kept_rows + index * m.size;
  bool is_unfit = false, has_changed = false;
  if (p.kept_rows) {
    take_checksums(m, [&](unsigned long long checksum, int row) {
      if (!p.is_factored) kept[row].checksum = checksum;
      has_changed |= kept[row].checksum != checksum;
    });
  }

  if (i < m.size) m.factors.order[i] = p.is_factored ? kept[i].order : i;
  if (p.is_factored) {
    if (i < m.size) m.a.row_scales[i] = kept[i].row_scale;
    if (i < m.size) m.a.column_scales[i] = kept[i].column_scale;
    m.team.sync();
  } else {
    const double* start = p.start ? p.start + index * p.n : nullptr;
    is_unfit = kPositive ? scale_by_diagonal(m) : scale_by_maxima(m, start);
  }

  Norms norms;
  if (p.is_factored && !p.transposed) {
    norms = p.kept_members[index].norms;
  } else {
    norms = measure_norms(m, s.a, [&](auto scaled, int row, int column) {
      if (p.is_factored) return;
      is_unfit |= store_entry<kPositive>(m, scaled, row, column, p.limits.asymmetry);
    });
  }
  const unsigned largest_pivot = p.is_factored ? 0 : factor<kPositive>(m, p.block);
  unsigned top[] = {has_changed ? kChanged : is_unfit ? kUnsure : kFine, largest_pivot};
  keep_largest(m.team, top);
  if (p.kept_rows && !p.is_factored && i < m.size) {
    kept[i].row_scale = m.a.row_scales[i];
    kept[i].column_scale = m.a.column_scales[i];
    kept[i].order = m.factors.order[i];
  }
  return {static_cast<Code>(top[0]), norms, from_word(top[1])};
}

template <bool kPositive, class Team>
__device__ __forceinline__ Code run_job(const SmallParams& p, const Team& team, int job) {
  using T = typename Team::T;
  const Limits& limits = p.limits;
  const long long index = job / p.groups;
  const Member<Team> m = member_of(p, team, index);
  const System<Team> s = {m, p.transposed ? m.a.transposed() : m.a, p.transposed != 0,
                          team.crew().rank, static_cast<const T*>(p.probe)};
  const auto record = [&](int figure, double value) {
    if (!p.figures || team.rank) return;
    double& worst = p.figures[1ll * job * (kHistoryFigure + limits.most_steps) + figure];
    worst = max(worst, value);
  };

  const auto [prepared, norms, largest_pivot] = prepare<kPositive>(p, s, index);
  unsigned code = prepared;
  double rough_inverse_norm;
  if (p.is_factored && !p.transposed && !p.figures) {
    rough_inverse_norm = p.kept_members[index].rough_inverse_norm;
  } else {
    // Pivots that have grown make the factors that much less like A.
    const double norm = max(norms.scaled, largest_pivot), enough = limits.rough_condition / norm;
    const Estimate inverse_norm = estimate_inverse_norm(s, 1, 1, p.figures ? -1 : enough);
    rough_inverse_norm = inverse_norm.rough;
    const double condition =
        norm * (inverse_norm.rough <= enough ? inverse_norm.rough : inverse_norm.full);
    code = max(code, unsigned{judge({.condition = condition, .growth = largest_pivot}, limits)});
    record(kConditionFigure, inverse_norm.full * norms.scaled);
    if (p.kept_rows && !p.is_factored && team.rank == 0) {
      p.kept_members[index] = {norms, rough_inverse_norm};
    }
  }

  for (int first = 0; first < p.columns && any_team(code == kFine); first += p.groups) {
    const int column = min(first + job % p.groups, p.columns - 1);
    const T* b = static_cast<const T*>(p.b) + index * p.b_strides[0] + column * p.b_strides[2];
    double backward_error = 0;
    const Refined refined = refine(
        s, norms, limits, b, p.b_strides[1],
        [&](int step, double error) { record(kHistoryFigure + step - 1, backward_error = error); });
    if (s.has_row()) static_cast<T*>(p.x)[(index * p.n + s.i) * p.columns + column] = m.x[s.i];
    const Figures figures = assess(s, norms, limits, refined, rough_inverse_norm, p.figures,
                                   [&](double error) { record(kForwardErrorFigure, error); });
    code = max(code, unsigned{refined.has_converged ? judge(figures, limits) : kUnsure});
    if (!p.figures) continue;
    record(kStepsFigure, refined.steps);
    for (int step = refined.steps; step < limits.most_steps; ++step) {
      record(kHistoryFigure + step, backward_error);
    }
  }
  team.sync();
  return static_cast<Code>(code);
}

}  // namespace small

// kWidth is the strip's.
template <class Field, bool kPositive, int kWidth, small::Scope kScope>
__device__ __forceinline__ void solve_small(const SmallParams& p) {
  const auto team = [&] {
    using T = typename Field::Wide;
    if constexpr (kScope == small::Scope::kLanes) {
      return small::Lanes<T, kWidth>(p.shared_bytes);
    } else {
      return small::Blocks<T, kWidth, kScope>(p.team_blocks, p.scratch, p.scratch_bytes);
    }
  }();
  static_assert(sizeof(typename decltype(team)::Head) <= kLaunchedSharedBytes);
  // The teams of a warp that have no job of their own repeat the last, in step with its team.
  for (int next = p.first_job + team.index; small::any_team(next < p.end_job); next += team.count) {
    const int job = min(next, p.end_job - 1);
    const Code code = small::run_job<kPositive>(p, team, job);
    if (team.rank == 0 && code != kFine) p.codes[0] = p.codes[1ll + job] = code;
  }
}

}  // namespace solver
