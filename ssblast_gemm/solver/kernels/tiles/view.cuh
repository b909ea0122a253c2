// A float64 matrix with any strides.
#pragma once

namespace solver {

// The unknowns that are solved for together.
constexpr int kTileColumns = 64;

struct View {
  double* first;
  long long line_pitch, column_pitch;

  __device__ double& operator()(int line, int column) const {
    return first[line * line_pitch + column * column_pitch];
  }
};

// NaN for an infinite pivot, whose zero would hide it.
__device__ inline double pivot_inverse(double pivot) { return 1 / pivot + 0 * pivot; }

}  // namespace solver
