// The arguments and the state of a refinement that steers itself, so that the host only queues
// rounds of launches. gpu/rounds.py describes a round, and refine/loop.py is the twin.
#pragma once

#include "solver/kernels/krylov.cuh"
#include "solver/kernels/status.cuh"

namespace solver {

// What a right-hand side wants of the next round.
enum Phase : int {
  // The factors on its residual, and then A on the corrected iterate.
  kCorrect,
  // The factors on its last basis vector, and then A on that direction.
  kExtend,
  // A on the iterate that GMRES has proposed.
  kMeasure,
  kDone,
};

// Why a cycle of GMRES was cut short.
enum Setback : int { kNoSetback, kOutOfSteps, kTooSlow, kProbeTooSlow, kIndefinite };

// One right-hand side. The figures are those of system.py's Errors, for the accepted iterate.
struct Column {
  // `error` is held to `goal`: a backward error, or for the probe the norm of its residual.
  double error, goal, componentwise, given_residual, residual_norm, solution_largest;
  double sensitivity, unit, smallest_terms, last_correction;
  // log₂ of Hager's estimate, or −∞ while none is wanted.
  double log_estimate;
  int phase, steps, in_cycle, setback, is_accepted, is_estimated, chosen_row;
  // How many binary orders of magnitude b's scaled entries span; −1 if one is not finite.
  int span;
  unsigned code;
};

constexpr int kSurveyFields = 14, kReadColumns = 129;

// What the host reads of an attempt, in its own memory.
struct Reading {
  double survey[kSurveyFields], asymmetry;
  Column columns[kReadColumns];
};

// The right-hand sides that want each of the large kernels. At zero, that kernel returns at once.
struct Demand {
  int solves, products, estimates;
};

// Where each array starts in the arena, in bytes. Vectors are [count][n].
struct Places {
  long long columns, history, demand, progress;
  // The factors' input; their output, which is A's input; A's outputs, for each split.
  long long request, operand, product, magnitudes;
  // The candidate and its correction; the accepted iterate's residual with its rounding.
  long long candidate, doubts, sizes;
  long long basis, directions, coefficients, triangle, aims, reductions, curvature;
};

// As status.py has it.
struct Pace {
  double least_gain, least_plain_gain, first_aim, probe_aim, later_aim, tightest_aim, loosest_aim,
      hope;
};

enum Stage : int { kBegin, kTakeDirections, kAdvance };

constexpr int kLongestHistory = 256;

// A block takes one right-hand side. With `has_probe`, the last is the probe.
struct RefinementParams {
  unsigned char* arena;
  const void *b, *probe;
  // [2][count][n]: the scaled right-hand sides, and then the accepted iterates.
  void* scaled;
  void* x;
  long long* shifts;
  const long long *row_exponents, *column_exponents;
  // Null if the host has read it. Otherwise this is survey.py's Survey, which stands in for the
  // five figures below, and for Cholesky the asymmetry.
  const double* survey;
  const float* asymmetry;
  // The work array, where the host will never see A's survey or its pivots; else null.
  const void* work;
  // Null if the host will not wait.
  Reading* reading;
  // The checksums that the first product takes, and those that they must equal; or null.
  const unsigned long long *checksums, *earlier_checksums;
  // As system.py has them.
  double norm, given_norm;
  int lowest_row, highest_column, column_span;
  // ‖Â⁻¹‖∞ as an earlier probe has shown it, or else the largest entry of this one.
  double inverse_norm, probe_largest;
  // The factors' relative error, and the backward error that GMRES's first cycle aims at.
  double roundoff, aim;
  // As bands.py has them: b is solved in bands if it spans so many bits and terms are this small.
  double band_terms;
  // The most asymmetry that rounding errors explain.
  double rounding_asymmetry;
  Places places;
  Pace pace;
  Limits limits;
  int band_bits, largest_exponent, work_pitch, is_work_wide;
  int n, room, splits, progress_words, stage;
  int has_probe, is_transposed, is_exact, is_plain, checks_definiteness;
  // GMRES may take so many steps. After `grace`, its rate is judged at every `look`-th.
  int most_steps, grace, look;
};

namespace refinement {

using Params = RefinementParams;

// The fields of survey.py's Survey that are needed here.
enum SurveyField {
  kNorm,
  kLargest,
  kHighestRow = 4,
  kHighestColumn,
  kLowestRow = 8,
  kLowestColumn,
  kGivenNorm = 12,
};

template <class T>
__device__ __forceinline__ T* at(const Params& p, long long place) {
  return reinterpret_cast<T*>(p.arena + place);
}

// The block's vector in the arena.
template <class T>
__device__ __forceinline__ T* own(const Params& p, long long place) {
  return own_vector<T>(p.arena + place, p.n);
}

template <class Wide>
__device__ __forceinline__ Wide* own_iterate(const Params& p) {
  return own_vector<Wide>(p.scaled, p.n) + static_cast<long long>(gridDim.x) * p.n;
}

__device__ inline Column& own_column(const Params& p) {
  return at<Column>(p, p.places.columns)[blockIdx.x];
}
__device__ inline Demand& demand(const Params& p) { return *at<Demand>(p, p.places.demand); }
__device__ inline bool is_probe(const Params& p) {
  return p.has_probe && blockIdx.x == gridDim.x - 1;
}
__device__ inline double infinity() { return __hiloint2double(0x7FF00000, 0); }

__device__ inline double norm_of(const Params& p) { return p.survey ? p.survey[kNorm] : p.norm; }
__device__ inline double given_norm(const Params& p) {
  return p.survey ? p.survey[kGivenNorm] : p.given_norm;
}
__device__ inline int lowest_row(const Params& p) {
  if (!p.survey) return p.lowest_row;
  return static_cast<int>(p.survey[p.is_transposed ? kLowestColumn : kLowestRow]);
}
__device__ inline int highest_column(const Params& p) {
  if (!p.survey) return p.highest_column;
  return static_cast<int>(p.survey[p.is_transposed ? kHighestRow : kHighestColumn]);
}
__device__ inline int column_span(const Params& p) {
  if (!p.survey) return p.column_span;
  return highest_column(p) -
         static_cast<int>(p.survey[p.is_transposed ? kLowestRow : kLowestColumn]);
}

template <class Wide>
__device__ __forceinline__ void copy_vector(const Params& p, const Wide* from, Wide* to) {
  for_elements(p.n, [&](int i) { return from[i]; }, [&](int i, Wide value) { to[i] = value; });
}

// Readies substitute.cuh's flags for its next launch.
__device__ inline void reset_progress(const Params& p) {
  unsigned* words = at<unsigned>(p, p.places.progress);
  const int first = blockIdx.x * kReducingThreads + threadIdx.x;
  for (int i = first; i < p.progress_words; i += gridDim.x * kReducingThreads) words[i] = ~0u;
}

}  // namespace refinement
}  // namespace solver
