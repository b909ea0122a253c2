// The kernel that steers a refinement between the solves and the products.
#pragma once

#include "solver/kernels/refinement/iterate.cuh"

namespace solver {

template <class Field>
__device__ __forceinline__ void steer_refinement(const RefinementParams& p) {
  using namespace refinement;
  using Wide = typename Field::Wide;
  Column& c = own_column(p);
  follow_previous_kernel();
  if (p.stage != kAdvance) reset_progress(p);
  const int before = p.stage == kBegin ? kCorrect : c.phase;
  if (p.stage == kTakeDirections) return take_direction<Wide>(p, before);
  if (before == kDone) return;

  if (p.stage == kBegin) {
    begin<Field>(p, c);
  } else {
    sum_splits(p, own<Wide>(p, p.places.product));
    if (before != kExtend) measure<Field>(p, c);
  }
  __syncthreads();
  // A cycle starts after a measurement, and otherwise takes its next step.
  if (c.phase == kExtend) extend_basis<Field>(p, c, before == kExtend ? c.in_cycle + 1 : 0);
  if (threadIdx.x != 0 || p.stage == kBegin) return;
  atomicAdd(&demand(p).solves, (c.phase < kMeasure) - (before < kMeasure));
  atomicAdd(&demand(p).products, -(c.phase == kDone));
}

}  // namespace solver
