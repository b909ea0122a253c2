// Subtracts a float64 product from a window of the work array. Unlike a call of cuBLAS, this can be
// replayed in a graph with the panels.
#pragma once

#include "solver/kernels/tiles/product.cuh"

namespace solver {

struct UpdateParams {
  View result, left, right;   // the last has a line for each column of the result
  int lines, columns, depth;  // each a multiple of a tile's side
};

// The grid is (across, down).
template <class Field, int kLines>
__device__ __forceinline__ void subtract_tiles(const UpdateParams& p) {
  using Product = TileProduct<kLines, false, true>;
  using Operands = typename Product::Operands;
  const int line = blockIdx.y * kLines, column = blockIdx.x * kTileColumns;
  follow_previous_kernel();
  Product product;
  const auto fetch = [&](Operands& operands, int stage) {
    operands.left.fetch(p.left, line, p.lines, stage * kStageDepth, p.depth);
    operands.right.fetch(p.right, column, p.columns, stage * kStageDepth, p.depth);
  };
  product.add(shared_as<Operands[kStages]>(), 0, p.depth / kStageDepth, fetch);
  // Only now, as sums that began with the result would be rounded to its size at every step.
  product.for_each([&](double& sum, int i, int c) { sum = p.result(line + i, column + c) - sum; });
  product.for_each([&](double sum, int i, int c) { p.result(line + i, column + c) = sum; });
}

}  // namespace solver
