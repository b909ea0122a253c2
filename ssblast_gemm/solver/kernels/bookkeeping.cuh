// The small steps before a factorization and between its blocks. As one launch, each takes the host
// a third of the time that it would in torch.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

struct ScratchParams {
  int* words;  // the order of the rows, and then what must start as zero
  int rows, count;
};

__device__ inline void prepare_scratch(const ScratchParams& p) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  follow_previous_kernel();
  if (i < p.count) p.words[i] = i < p.rows ? i : 0;
}

struct PaddingParams {
  void* work;
  int n, size;
};

// Makes the rows and columns from n on those of the identity. A block takes one row and one column.
template <class Field>
__device__ __forceinline__ void pad_work(const PaddingParams& p) {
  using T = typename Field::Work;
  T* work = static_cast<T*>(p.work);
  const long long line = p.n + blockIdx.x;
  for (long long i = threadIdx.x; i < p.size; i += blockDim.x) {
    work[line * p.size + i] = T{1} * static_cast<typename Field::Real>(i == line);
    if (i < p.n) work[i * p.size + line] = T{};
  }
}

struct EvidenceParams {
  const float* work;
  const int* order;
  const double* row_sums;  // or null
  const unsigned* alarm;
  void* evidence;  // of the work array's type
  long long work_pitch;
  int end, last_row;  // the rows after A's last are padding
};

// Writes the alarm, and then the first pivots, each over the 1-norm of its row if those are given.
template <class Field>
__device__ __forceinline__ void gather_evidence(const EvidenceParams& p) {
  using T = typename Field::Work;
  using Real = typename Field::Real;
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  T* evidence = static_cast<T*>(p.evidence);
  follow_previous_kernel();
  if (i == 0) evidence[0] = T{1} * static_cast<Real>(*p.alarm);
  if (i >= p.end) return;
  const double weight = p.row_sums ? 1 / p.row_sums[min(p.order[i], p.last_row)] : 1.0;
  evidence[1 + i] = reinterpret_cast<const T*>(p.work + i * p.work_pitch)[i] * Real(weight);
}

}  // namespace solver
