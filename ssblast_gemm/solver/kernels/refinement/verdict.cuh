// Estimates what the cheap bounds leave open, writes x, and gives each right-hand side its code.
#pragma once

#include "solver/kernels/refinement/state.cuh"

namespace solver::refinement {

__device__ inline const Column& probe_column(const Params& p) {
  return at<Column>(p, p.places.columns)[gridDim.x - 1];
}

// ‖Â⁻¹‖∞ from the probe alone.
__device__ inline double rough_inverse_norm(const Params& p) {
  return p.has_probe ? probe_column(p).solution_largest / p.probe_largest : p.inverse_norm;
}

__device__ inline bool is_surely_regular(const Params& p) {
  const double enough = p.is_exact ? p.limits.rough_condition : p.limits.regular_condition;
  return !p.has_probe || rough_inverse_norm(p) * norm_of(p) <= enough;
}

__device__ inline double forward_error_bound(const Params& p, const Column& c) {
  return c.sensitivity == 0 ? 0 : c.sensitivity * p.limits.probe_safety * rough_inverse_norm(p);
}

__device__ inline double without_phase(double x) { return copysign(1.0, x); }
__device__ inline Complex<double> without_phase(Complex<double> z) {
  const double size = modulus(z);
  return size > 0x1p-1000 ? conjugate(z) * (1 / size) : Complex<double>{1, 0};
}

// One of the five turns of Hager's method, between which the factors and their transpose are
// applied. It estimates ‖Â⁻¹‖∞ for the probe, and for any other ‖ diag(scales) |Â⁻¹| doubts ‖∞.
template <class Wide>
__device__ __forceinline__ void estimate(const Params& p, Column& c, int turn) {
  if (turn == 0 && threadIdx.x == 0) {
    const bool is_settled =
        is_probe(p) ? is_surely_regular(p) : forward_error_bound(p, c) <= p.limits.forward_error;
    c.is_estimated = c.phase == kDone && !is_settled;
    atomicAdd(&demand(p).estimates, c.is_estimated);
  }
  __syncthreads();
  if (!c.is_estimated) return;
  const Wide* solution = own<Wide>(p, p.places.operand);
  Wide* request = own<Wide>(p, p.places.request);
  // Near 1, so that they fit float32 factors.
  const double largest = is_probe(p) ? 1 : kRoundoff * norm_of(p) * c.solution_largest;
  const auto weight = [&](int i) {
    const double lost = p.limits.underflow * fmax(c.solution_largest, 1.0);
    return is_probe(p) ? 1 : (own<double>(p, p.places.doubts)[i] + lost) / largest;
  };
  const auto exponent = [&](int i) { return is_probe(p) ? 0.0 : 1.0 * p.column_exponents[i]; };

  if (turn % 2) {
    const auto score = [&](int i) { return log2(modulus(solution[i])) + exponent(i); };
    double best[1] = {-infinity()}, row[1] = {};
    for (int i = threadIdx.x; i < p.n; i += kReducingThreads) keep_larger(best, {score(i)});
    reduce_over_block(best, Larger{});
    for (int i = threadIdx.x; i < p.n; i += kReducingThreads)
      row[0] = score(i) == best[0] ? i : row[0];
    reduce_over_block(row, Larger{});
    for (int i = threadIdx.x; i < p.n; i += kReducingThreads)
      request[i] = Wide{1} * (i == row[0] ? 1.0 : 0.0);
    if (threadIdx.x != 0) return;
    c.chosen_row = static_cast<int>(row[0]);
    if (!(best[0] < infinity())) c.log_estimate = infinity();
    return;
  }
  double sum[1] = {};
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
    request[i] =
        (turn ? without_phase(solution[i]) : static_cast<const Wide*>(p.probe)[i]) * weight(i);
    sum[0] += turn ? modulus(solution[i]) * weight(i) : 0;
  }
  reduce_over_block(sum, Sum{});
  if (threadIdx.x != 0 || !turn) return;
  c.log_estimate = Larger{}(c.log_estimate, log2(sum[0]) + exponent(c.chosen_row) + log2(largest));
}

// Returns what the host would have refused in A or in its pivots, and else their growth.
template <class Field>
__device__ __forceinline__ Code inspect_matrix(const Params& p, double& growth) {
  using Wide = typename Field::Wide;
  double ends[2] = {0, -infinity()};
  for (int i = threadIdx.x; i < p.n; i += kReducingThreads) {
    const long long place = i * (p.work_pitch + 1ll);
    const Wide pivot =
        p.is_work_wide ? static_cast<const Wide*>(p.work)[place]
                       : converted<Wide>(static_cast<const typename Field::Work*>(p.work)[place]);
    keep_larger(ends, {pivot_size(pivot), -real_part(pivot)});
  }
  reduce_over_block(ends, Larger{});
  const double* survey = p.survey;
  growth = ends[0] / survey[kLargest];
  if (!isfinite(survey[kNorm])) return kANotFinite;
  if (p.asymmetry && *p.asymmetry > p.limits.asymmetry) return kNotHermitian;
  if (p.asymmetry && !(ends[1] < 0)) return kNotDefinite;
  // Cholesky's factors are those of one triangle, which must be near enough to speak for A.
  const double skew = p.asymmetry && *p.asymmetry > p.rounding_asymmetry ? *p.asymmetry : 0;
  if (skew * rough_inverse_norm(p) * survey[kNorm] > p.limits.correction) return kUnsure;
  return fmax(survey[kHighestRow], -survey[kLowestRow]) < p.largest_exponent ? kFine : kUnsure;
}

__device__ inline bool has_changed(const Params& p) {
  unsigned long long differences = 0;
  for_elements(
      p.n, [&](int i) { return p.checksums[i] ^ p.earlier_checksums[i]; },
      [&](int, unsigned long long bits) { differences |= bits; });
  return __syncthreads_or(differences != 0);
}

// Tells whether anything is left that only the host can settle.
__device__ inline bool is_unsure(const Params& p, const Column& c, double factor_error) {
  const Limits& limits = p.limits;
  const Column& probe = probe_column(p);
  if (c.phase != kDone || (c.is_estimated && !(factor_error <= limits.forward_error))) return true;
  if (!is_surely_regular(p) && !(probe.is_estimated && factor_error <= limits.forward_error))
    return true;
  if (p.has_probe && !p.is_exact) {
    const double chance = probe.error + kRoundoff * norm_of(p) * probe.solution_largest;
    if (probe.phase != kDone || !(probe.error <= probe.goal && chance <= limits.singular_chance))
      return true;
  }
  if (is_probe(p)) return false;
  const bool is_uneven = ldexp(1.0, column_span(p)) > limits.even_scales;
  const bool is_unresolved =
      !p.is_exact && is_uneven && c.componentwise > limits.componentwise_error;
  const bool is_unbounded = !c.is_estimated && !(forward_error_bound(p, c) <= limits.forward_error);
  return is_unresolved || is_unbounded ||
         (c.smallest_terms < p.band_terms && c.span >= p.band_bits);
}

template <class Field>
__device__ __forceinline__ void conclude(const Params& p, Column& c) {
  using Wide = typename Field::Wide;
  Figures figures;
  const Code seen = p.work ? inspect_matrix<Field>(p, figures.growth) : kFine;
  const Code of_matrix = p.earlier_checksums && has_changed(p) ? kChanged : seen;
  if (p.reading && p.survey && blockIdx.x == 0 && threadIdx.x < kSurveyFields) {
    p.reading->survey[threadIdx.x] = p.survey[threadIdx.x];
    if (threadIdx.x == 0) p.reading->asymmetry = p.asymmetry ? *p.asymmetry : 0;
  }
  const int shift = p.shifts[blockIdx.x];
  double largest_x[1] = {};
  for_elements(
      is_probe(p) ? 0 : p.n,
      [&](int i) {
        return Unscaled<Wide>{own_iterate<Wide>(p)[i], static_cast<int>(p.column_exponents[i])};
      },
      [&](int i, Unscaled<Wide> y) {
        const Wide x = own_vector<Wide>(p.x, p.n)[i] =
            times_power_of_two(y.value, y.exponent + shift);
        keep_larger(largest_x, {largest_part(x)});
      });
  reduce_over_block(largest_x, Larger{});
  if (threadIdx.x != 0) return;

  const double norm = norm_of(p), rough = rough_inverse_norm(p) * norm;
  if (p.has_probe) figures.condition = Larger{}(rough, exp2(probe_column(p).log_estimate) * norm);
  if (!is_probe(p)) {
    figures.backward_error = c.error, figures.correction = c.last_correction;
    figures.largest_x = c.solution_largest == 0 ? 1 : largest_x[0];
  }
  if (!is_probe(p) && c.is_estimated) {
    figures.forward_error = exp2(c.log_estimate + shift - log2(largest_x[0]));
    figures.hidden_error =
        hidden_error(p.limits, forward_error_bound(p, c), c.unit, p.roundoff * rough);
  }
  const auto later = [](Code a, Code b) { return a > b ? a : b; };
  const Code code =
      later(judge(figures, p.limits), is_unsure(p, c, p.roundoff * rough) ? kUnsure : kFine);
  c.code = later(later(code, of_matrix), c.span < 0 ? kBNotFinite : kFine);
  if (p.reading) p.reading->columns[blockIdx.x] = c;
}

}  // namespace solver::refinement

namespace solver {

// `stage` is the turn of Hager's method.
template <class Field>
__device__ __forceinline__ void estimate_errors(const RefinementParams& p) {
  follow_previous_kernel();
  refinement::reset_progress(p);
  refinement::estimate<typename Field::Wide>(p, refinement::own_column(p), p.stage);
}

template <class Field>
__device__ __forceinline__ void conclude_refinement(const RefinementParams& p) {
  follow_previous_kernel();
  refinement::conclude<Field>(p, refinement::own_column(p));
}

}  // namespace solver
