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

// The words of each row that a block moves. Words that lie apart cost a memory request each.
// A long row goes in vectors, so that fewer and longer requests keep the memory busy.
constexpr int kAdjacentWords = 32, kStridedWords = 2, kVectorWords = 2, kLongRow = 2048;

struct alignas(4 * kVectorWords) WordVector {
  unsigned words[kVectorWords];
};

// A block of 512 threads reads all its words before it writes any.
template <int kWidth, int kSpan, class Word = unsigned>
__device__ __forceinline__ void move_words(const int* moves, const RowArray& array, int block) {
  constexpr int kStep = 512 / kSpan, kEach = (2 * kWidth + kStep - 1) / kStep;
  const int word = (block * kSpan + threadIdx.x % kSpan) * (sizeof(Word) / 4);
  unsigned* column = array.words + static_cast<long long>(word) * array.word_stride;

  const auto at = [&](int row) { return reinterpret_cast<Word*>(column + array.offset(row)); };
  Word values[kEach];
  int targets[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int move = threadIdx.x / kSpan * kEach + i, source = move < 2 * kWidth ? moves[move] : -1;
    const int target = move < kWidth ? move : moves[move % kWidth];
    targets[i] = word < array.width && source >= 0 && source != target ? target : -1;
    if (targets[i] >= 0) values[i] = *at(source);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (targets[i] >= 0) *at(targets[i]) = values[i];
  }
}

template <class Field>
__device__ __forceinline__ void swap_rows(const SwapParams& p) {
  constexpr int kWidth = kPanel<typename Field::Work>;
  int index = 0, first_block = 0;
  while (blockIdx.x >= p.arrays[index].end_block) first_block = p.arrays[index++].end_block;
  const RowArray array = p.arrays[index];
  follow_previous_kernel();
  if (array.word_stride == 1 && array.width >= kLongRow) {
    move_words<kWidth, kAdjacentWords, WordVector>(p.moves, array, blockIdx.x - first_block);
  } else if (array.word_stride == 1) {
    move_words<kWidth, kAdjacentWords>(p.moves, array, blockIdx.x - first_block);
  } else {
    move_words<kWidth, kStridedWords>(p.moves, array, blockIdx.x - first_block);
  }
}

}  // namespace solver
