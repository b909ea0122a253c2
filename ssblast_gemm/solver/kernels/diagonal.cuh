// LU of one diagonal block with no pivot search.
#pragma once

#include "solver/kernels/register_lu.cuh"

namespace solver {

struct DiagonalParams {
  float* corner;
  unsigned* alarm;  // set if a multiplier is over the limit, or is NaN
  long long work_pitch;
  float multiplier_limit;
};

template <class Field>
__device__ __forceinline__ void factor_diagonal(const DiagonalParams& p) {
  using Lu = RegisterLu<typename Field::Work, false>;
  follow_previous_kernel();
  Lu lu(shared_as<typename Lu::Shared>());
  lu.load([&](int i) { return p.corner + i * p.work_pitch; }, [](int) { return true; });
  lu.factor();
  if (lu.exceeds(p.multiplier_limit)) *p.alarm = 1;
  lu.store(p.corner, p.work_pitch, [](int i) { return i; });
}

}  // namespace solver
