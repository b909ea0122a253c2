// Applies a panel's row moves to every array that is indexed by row, in one launch.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

// An array of 32-bit words, from the panel's first row down. Strides count words.
struct RowArray {
  unsigned* words;
  long long row_stride;  // if `blocked`, between groups of 128 rows
  int word_stride;
  int width;
  int blocked;    // the 128x4 layout of block scales
  int end_block;  // the array is served by the blocks from the previous one's end_block to this

  __device__ long long offset(int row) const {
    return blocked ? row / 128 * row_stride + row % 32 * 4 + row % 128 / 32 : row * row_stride;
  }
};

struct SwapParams {
  const int* moves;  // as the panel lists them
  RowArray arrays[6];
};

// A block of 16 warps moves 32 words of every row: all are read before any is written.
template <class Field>
__device__ __forceinline__ void swap_rows(const SwapParams& p) {
  constexpr int kWidth = kPanel<typename Field::Work>, kEach = 2 * kWidth / 16;
  int index = 0, first_block = 0;
  while (blockIdx.x >= p.arrays[index].end_block) first_block = p.arrays[index++].end_block;
  const RowArray array = p.arrays[index];
  const int word = (blockIdx.x - first_block) * 32 + threadIdx.x % 32;
  unsigned* column = array.words + static_cast<long long>(word) * array.word_stride;

  unsigned values[kEach];
  int targets[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int move = threadIdx.x / 32 * kEach + i, source = p.moves[move];
    const int target = move < kWidth ? move : p.moves[move - kWidth];
    targets[i] = word < array.width && source >= 0 && source != target ? target : -1;
    if (targets[i] >= 0) values[i] = column[array.offset(source)];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (targets[i] >= 0) column[array.offset(targets[i])] = values[i];
  }
}

}  // namespace solver
