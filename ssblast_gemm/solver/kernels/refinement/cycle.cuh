// One right-hand side's cycle of flexible GMRES, a step to each round.
#pragma once

#include "solver/kernels/refinement/state.cuh"

namespace solver::refinement {

__device__ inline KrylovParams krylov_params(const Params& p, int steps) {
  const Places& places = p.places;
  return {.basis = p.arena + places.basis,
          .directions = p.arena + places.directions,
          .coefficients = p.arena + places.coefficients,
          .triangle = p.arena + places.triangle,
          .input = p.arena + (steps ? places.product : places.request),
          .direction = p.arena + places.operand,
          .output = p.arena + places.candidate,
          .aims = at<double>(p, places.aims),
          .progress = at<double>(p, places.reductions),
          .n = p.n,
          .room = p.room,
          .steps = steps};
}

// Sets the reduction that should make the next cycle the last.
__device__ inline void aim_cycle(const Params& p, Column& c) {
  double* aims = at<double>(p, p.places.aims) + blockIdx.x;
  double needed = c.goal / c.error;
  if (!is_probe(p)) needed = fmin(needed, p.limits.componentwise_goal / c.componentwise);
  const Pace& pace = p.pace;
  aims[0] = c.steps ? fmin(fmax(needed * pace.later_aim, pace.tightest_aim), pace.loosest_aim)
                    : is_probe(p) * c.goal * pace.probe_aim / sqrt(1.0 * p.n);
  aims[gridDim.x] = c.steps || is_probe(p) ? 0 : p.aim * pace.first_aim * norm_of(p);
  c.phase = kExtend, c.in_cycle = 0;
}

// Adds the newest direction z to the Cholesky factor of ZᴴAZ. A negative pivot shows that A is not
// positive definite.
template <class Wide>
__device__ __forceinline__ void check_curvature(const Params& p, Column& c, int j) {
  const long long pitch = static_cast<long long>(gridDim.x) * p.n;
  const Wide* product = own<Wide>(p, p.places.product);
  Wide* lower = at<Wide>(p, p.places.curvature);
  for (int i = 0; i <= j; ++i) {
    const Wide* z = own<Wide>(p, p.places.directions) + i * pitch;
    Wide overlap[1] = {};
    for_elements(
        p.n, [&](int k) { return conjugate(z[k]) * product[k]; },
        [&](int, Wide term) { overlap[0] = overlap[0] + term; });
    reduce_over_block(overlap, Sum{});
    if (threadIdx.x != 0) continue;
    Wide *earlier = lower + i * p.room, *newest = lower + j * p.room, rest = overlap[0];
    for (int k = 0; k < i; ++k) rest = rest - earlier[k] * conjugate(newest[k]);
    if (i == j && real_part(rest) < 0) c.setback = kIndefinite;
    newest[i] =
        i < j ? conjugate(rest) * (1 / real_part(earlier[i])) : Wide{1} * sqrt(real_part(rest));
  }
}

// Decides after a step whether the cycle goes on, and notes its estimate of the backward error.
__device__ inline void judge_cycle(const Params& p, Column& c, double amplification) {
  const double* found = at<double>(p, p.places.reductions) + blockIdx.x;
  const auto reduction = [&](int step) { return found[(3 + step) * gridDim.x]; };
  const int step = ++c.in_cycle;
  const double target = found[gridDim.x], now = reduction(step);
  const double start = c.error < infinity() ? c.error : 1 / (amplification * norm_of(p));
  at<double>(p,
             p.places.history)[blockIdx.x * kLongestHistory + min(c.steps++, kLongestHistory - 1)] =
      start * now;

  const bool is_open = found[2 * gridDim.x] == step && now > target;
  if (is_open && !c.setback && c.steps >= p.most_steps) c.setback = kOutOfSteps;
  if (is_open && !c.setback && c.steps >= p.grace && step >= 3 && step % p.look == 0) {
    const double rate = fmin(now / reduction(step - 2), 1.0);
    if (log2(now) + p.pace.hope * p.most_steps * log2(rate) / 2 > log2(target))
      c.setback = kTooSlow;
  }
  if (is_open && !c.setback && step + 1 < p.room) return;
  c.phase = kMeasure;
  if (!(p.checks_definiteness && is_probe(p))) return;
  if (!c.setback && !(found[0] * now <= p.limits.definite_residual)) c.setback = kProbeTooSlow;
  // No later figure compares well with this.
  if (c.setback) c.error = infinity() - infinity();
}

// Makes the next basis vector: from the residual if `steps` is 0, and else from the product. Then
// asks for the next step, or proposes an iterate.
template <class Field>
__device__ __forceinline__ void extend_basis(const Params& p, Column& c, int steps) {
  using Wide = typename Field::Wide;
  KrylovParams k = krylov_params(p, steps);
  orthogonalize<Field>(k);
  __syncthreads();
  if (steps) {
    if (p.checks_definiteness && is_probe(p)) check_curvature<Wide>(p, c, steps - 1);
    fit_directions<Field>(k);
    __syncthreads();
    if (threadIdx.x == 0) judge_cycle(p, c, real_part(own_row<Wide>(k, k.coefficients, 0)[1]));
    __syncthreads();
  }
  const long long pitch = static_cast<long long>(gridDim.x) * p.n;
  if (c.phase == kExtend) {
    copy_vector(p, own<Wide>(p, p.places.basis) + steps * pitch, own<Wide>(p, p.places.request));
  } else {
    k.input = static_cast<Wide*>(p.scaled) + pitch;
    combine_directions<Field>(k);
  }
}

}  // namespace solver::refinement
