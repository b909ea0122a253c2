// A tile in shared memory that threads read 16 bytes at a time.
#pragma once

namespace gemm {

// Rows of kChunks chunks, swizzled as TMA does it, so that eight rows meet no bank conflict.
template <int kRows, int kChunks = 8>
struct ChunkedTile {
  uint4 chunks[kRows][kChunks];

  // Counts from the first chunk. It is linear under exclusive or: of rows, chunks and results.
  __device__ static constexpr int index(int row, int chunk) {
    return row * kChunks + swizzled(row, chunk);
  }

  __device__ uint4* at(int row, int chunk) { return &chunks[row][swizzled(row, chunk)]; }

 private:
  __device__ static constexpr int swizzled(int row, int chunk) {
    return chunk ^ (kChunks == 4 ? row >> 1 & 3 : row & 7);
  }
};

}  // namespace gemm
