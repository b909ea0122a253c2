// Starts a right-hand side, and measures each iterate to decide whether it is kept and goes on.
#pragma once

#include "solver/kernels/refinement/cycle.cuh"

namespace solver::refinement {

// Scales b to a largest entry near 1, which is the first residual.
template <class Field>
__device__ __forceinline__ void begin(const Params& p, Column& c) {
  using Wide = typename Field::Wide;
  const Wide* b = is_probe(p) ? static_cast<const Wide*>(p.probe)
                              : own_vector<Wide>(const_cast<void*>(p.b), p.n);
  const auto read = [&](int i) {
    return Unscaled<Wide>{b[i], is_probe(p) ? 0 : static_cast<int>(p.row_exponents[i])};
  };
  // The highest exponent, minus the lowest, and the largest part.
  double ends[3] = {kNoExponent, kNoExponent, 0};
  for_elements(p.n, read, [&](int, Unscaled<Wide> entry) {
    const double size = largest_part(entry.value);
    const double exponent = size > 0 && isfinite(size) ? ilogb(size) + 1 + entry.exponent : 0;
    if (size != 0) keep_larger(ends, {exponent, -exponent, size});
  });
  reduce_over_block(ends, Larger{});
  const int shift = is_probe(p) ? 0 : static_cast<int>(ends[0]);
  for_elements(p.n, read, [&](int i, Unscaled<Wide> entry) {
    const Wide scaled = times_power_of_two(entry.value, entry.exponent - shift);
    own_vector<Wide>(p.scaled, p.n)[i] = own<Wide>(p, p.places.request)[i] = scaled;
    own_iterate<Wide>(p)[i] = Wide{};
  });
  if (threadIdx.x != 0) return;
  const double none = infinity(),
               goal = is_probe(p) ? p.limits.probe_goal : p.limits.backward_error;
  c = {none, goal, none, none, none, none, none, none, none, 0, -none};
  c.span = isfinite(ends[2]) ? max(static_cast<int>(ends[0] + ends[1]), 0) : -1;
  p.shifts[blockIdx.x] = shift;
  if (!p.is_plain) aim_cycle(p, c);
  if (blockIdx.x == 0) demand(p) = {static_cast<int>(gridDim.x), static_cast<int>(gridDim.x), 0};
}

// Leaves in `operand` what A is to multiply, where that is not what the factors have put there.
template <class Wide>
__device__ __forceinline__ void take_direction(const Params& p, int phase) {
  Wide *operand = own<Wide>(p, p.places.operand), *candidate = own<Wide>(p, p.places.candidate);
  if (phase == kMeasure) copy_vector(p, candidate, operand);
  if (phase != kCorrect) return;
  Wide* correction = candidate + static_cast<long long>(gridDim.x) * p.n;
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
    correction[i] = operand[i];
    operand[i] = candidate[i] = own_iterate<Wide>(p)[i] + correction[i];
  }
}

// Adds up the transposed product's parts, into the first.
template <class T>
__device__ __forceinline__ void sum_splits(const Params& p, T* first) {
  const long long pitch = static_cast<long long>(gridDim.x) * p.n;
  for (int i = threadIdx.x; i < p.n && p.splits > 1; i += kReducingThreads) {
    T sum = first[i];
#pragma unroll 8
    for (int split = 1; split < p.splits; ++split) sum = sum + first[split * pitch + i];
    first[i] = sum;
  }
}

// The stopping rule. `floors` are the largest entries of |Â||y|, as scaled and as given, which
// stand in for ‖A‖‖x‖ where the norms are not known. NaN fails each test.
__device__ inline void judge_iterate(const Params& p, Column& c, const double (&floors)[2]) {
  const Limits& limits = p.limits;
  const auto size = [&](int field) {
    return at<double>(p, p.places.sizes)[field * gridDim.x + blockIdx.x];
  };
  const double r = size(0), y = size(1), correction = size(2) / y, given_r = size(3),
               given_y = size(4);
  const double componentwise = size(5), residual_norm = size(7), norm = norm_of(p);
  double error =
      p.work ? Larger{}(r / floors[0], given_r / floors[1])
             : Larger{}(r / y / norm, ldexp(given_r / given_y / given_norm(p), -column_span(p)));
  error = !isfinite(y) ? y - y : r == 0 ? 0 : error;
  c.steps += c.phase == kCorrect;
  at<double>(p,
             p.places.history)[blockIdx.x * kLongestHistory + min(c.steps, kLongestHistory) - 1] =
      error;
  if (is_probe(p)) {
    c.goal = fmin(fmax(limits.probe_goal, kRoundoff * norm * size(8)), limits.probe_limit);
    error = residual_norm;
  }

  const bool meets = error <= c.goal, met = c.error <= c.goal;
  bool is_accepted = error < c.error;
  bool polishes = componentwise > limits.componentwise_goal && !is_probe(p);
  if (met) {
    is_accepted = meets && componentwise <= fmax(c.componentwise, limits.componentwise_goal);
    polishes &= componentwise <= c.componentwise / 2;
    c.last_correction = fmax(correction, 0.0);
  }
  // A growing x flatters every backward error, so a large step must halve the residual itself.
  if (correction > limits.correction) {
    is_accepted &= given_r <= c.given_residual / 2 && residual_norm <= c.residual_norm / 2;
  }
  const double least_gain = p.is_plain && !p.is_exact ? p.pace.least_plain_gain : p.pace.least_gain;
  bool goes_on = is_accepted && !c.setback && (meets ? polishes : error <= c.error / least_gain);
  goes_on &= !p.is_plain || c.steps < p.most_steps;
  // Float64 factors are judged by the size of the probe's solution, and not by its residual.
  if (is_probe(p) && p.is_exact) is_accepted = true, goes_on = false;

  c.is_accepted = is_accepted;
  if (is_accepted) {
    const double doubt = r + 2 * kRoundoff * norm * y;
    c.error = error, c.componentwise = componentwise, c.smallest_terms = size(6);
    c.given_residual = given_r, c.residual_norm = residual_norm, c.solution_largest = y;
    c.sensitivity = doubt == 0 ? 0 : doubt / given_y, c.unit = y / given_y;
  }
  c.phase = goes_on ? kCorrect : kDone;
  if (goes_on && !p.is_plain) aim_cycle(p, c);
}

// Takes the candidate's residual, which is the next request, and judges the candidate.
template <class Field>
__device__ __forceinline__ void measure(const Params& p, Column& c) {
  using Wide = typename Field::Wide;
  const Wide *b = own_vector<Wide>(p.scaled, p.n), *product = own<Wide>(p, p.places.product);
  Wide* residual = own<Wide>(p, p.places.request);
  double* magnitudes = own<double>(p, p.places.magnitudes);
  sum_splits(p, magnitudes);
  for_elements(
      p.n, [&](int i) { return b[i] - product[i]; }, [&](int i, Wide r) { residual[i] = r; });
  const int lowest = lowest_row(p);
  double floors[2] = {};
  if (p.work) {
    for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
      keep_larger(floors,
                  {magnitudes[i], times_power_of_two(magnitudes[i], lowest - p.row_exponents[i])});
    }
    reduce_over_block(floors, Larger{});
  }
  Wide* candidates = at<Wide>(p, p.places.candidate);
  measure_vectors<Field>({.residual = p.arena + p.places.request,
                          .solution = candidates,
                          .correction = candidates + static_cast<long long>(gridDim.x) * p.n,
                          .right_side = p.scaled,
                          .magnitudes = p.arena + p.places.magnitudes,
                          .row_exponents = p.row_exponents,
                          .column_exponents = p.column_exponents,
                          .found = at<double>(p, p.places.sizes),
                          .n = p.n,
                          .lowest_row = lowest,
                          .highest_column = highest_column(p)});
  if (threadIdx.x == 0) judge_iterate(p, c, floors);
  __syncthreads();
  if (!c.is_accepted) return;
  copy_vector(p, own<Wide>(p, p.places.candidate), own_iterate<Wide>(p));
  const bool may_be_estimated = p.work || (p.is_exact && p.has_probe);
  for (int i = threadIdx.x; i < p.n && may_be_estimated; i += kReducingThreads) {
    own<double>(p, p.places.doubts)[i] =
        modulus(residual[i]) + kRoundoff * (magnitudes[i] + modulus(b[i]));
  }
}

}  // namespace solver::refinement
