// What the kernels that search a panel for pivots have in common.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

struct PanelParams {
  float* corner;   // the panel's first element in the work array
  float* columns;  // its column-major copy, a plane to a word of the row; becomes L
  int* moves;      // out: the pivot rows, then for each the row that takes its place, or -1
  unsigned* mailbox;
  struct Shortlist* shortlist;  // null if all rows are searched at once
  unsigned* alarm;              // counts the panels in a row whose shortlist has failed
  long long work_pitch;         // in words
  int column_pitch;
  int rows;
  float multiplier_limit;
};

// Between panels, the nominations and the count of arrivals are zero.
struct Shortlist {
  float factored[kPanelWords][kPanelWords];  // the diagonal block, until it is accepted
  // A nomination is a size's bits above 1 + its row.
  unsigned long long of_column[kPanelWords], of_class[2 * kPanelWords];
  unsigned arrivals, has_failed, padding[2];
};
constexpr int kShortlistWords = sizeof(Shortlist) / 4;

// Pivot i goes to row i. If it came from below the diagonal block, its place goes to the first row
// that is no pivot along the chain of displacements. Thread i brings pivot i.
template <int kWidth>
__device__ __forceinline__ void list_moves(int pivot, int (&step_of_row)[kWidth], int* moves) {
  const int i = threadIdx.x;
  if (i < kWidth) step_of_row[i] = -1;
  __syncthreads();
  if (i < kWidth && pivot < kWidth) step_of_row[pivot] = i;
  __syncthreads();
  if (i >= kWidth) return;
  int displaced = pivot < kWidth ? -1 : i;
  while (displaced >= 0 && step_of_row[displaced] >= 0) displaced = step_of_row[displaced];
  moves[i] = pivot;
  moves[kWidth + i] = displaced;
}

}  // namespace solver
