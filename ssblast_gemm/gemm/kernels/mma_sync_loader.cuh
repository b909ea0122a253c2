// Moves an operand's tile into shared memory for the mma.sync kernel.
#pragma once

#include "gemm/kernels/params.cuh"
#include "gemm/kernels/ptx/async_copy.cuh"

namespace gemm {

// Rows of eight 16-byte chunks, swizzled so that ldmatrix meets no bank conflict. For f16x2, a
// row is four chunks of the high plane and then the same four of the low one.
template <int kRows>
struct ChunkedTile {
  uint4 chunks[kRows][8];

  __device__ uint4* at(int row, int chunk) { return &chunks[row][chunk ^ (row & 7)]; }
};

// With kAsync, `start` is a cp.async. Without, it loads into registers and `finish` stores them,
// which leaves a step's products between the two to hide the latency.
template <int kRows, int kThreads, int kPlanes, bool kAsync>
class TileLoader {
 public:
  __device__ TileLoader(const Operand& operand, int first_row, int rows, long long row_bytes,
                        int first_step)
      : pass_pitch_(kPassRows * operand.pitch), rows_left_(rows - first_row - row()) {
    const long long byte = 1ll * first_step * kStepBytes + chunk() * 16 % kStepBytes;
    const unsigned char* plane = chunk() * 16 < kStepBytes ? operand.data : operand.low;
    source_ = plane + (first_row + row()) * operand.pitch + byte;
    bytes_left_ = row_bytes - byte;
  }

  // Starts loading the next step, with zeros for whatever lies outside the operand.
  __device__ __forceinline__ void start(ChunkedTile<kRows>& tile) {
    const int bytes_in_row = bytes_left_ >= 16 ? 16 : bytes_left_ > 0 ? bytes_left_ : 0;
    const unsigned char* source = source_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, source += pass_pitch_) {
      const int bytes = pass * kPassRows < rows_left_ ? bytes_in_row : 0;
      if constexpr (kAsync) {
        ptx::copy_16_async(place(tile, pass), source, bytes);
      } else {
        held_[pass] = bytes ? *reinterpret_cast<const uint4*>(source) : uint4{};
      }
    }
    held_bytes_ = bytes_in_row;
    source_ += kStepBytes;
    bytes_left_ -= kStepBytes;
  }

  // Moves on, or back, by whole steps.
  __device__ __forceinline__ void skip(int steps) {
    source_ += steps * kStepBytes;
    bytes_left_ -= steps * kStepBytes;
  }

  // `start` for a step within K, as a copy of variable size takes many instructions. Rows past the
  // operand's last are left as they are: they reach no stored element of C.
  __device__ __forceinline__ void copy_whole(ChunkedTile<kRows>& tile, bool is_needed) {
    const int rows = is_needed ? rows_left_ : 0;
    const unsigned char* source = source_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, source += pass_pitch_) {
      ptx::copy_16_async_if(pass * kPassRows < rows, place(tile, pass), source);
    }
    source_ += kStepBytes;
  }

  __device__ __forceinline__ void finish(ChunkedTile<kRows>& tile) const {
    if constexpr (!kAsync) {
      const uint4 mask = {word_mask(0), word_mask(4), word_mask(8), word_mask(12)};
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint4& held = held_[pass];
        *place(tile, pass) = {held.x & mask.x, held.y & mask.y, held.z & mask.z, held.w & mask.w};
      }
    }
  }

 private:
  static constexpr int kStepBytes = 128 / kPlanes;
  static constexpr int kPassRows = kThreads / 8;
  static constexpr int kPasses = kRows / kPassRows;
  static_assert(kRows % kPassRows == 0 && kPassRows % 8 == 0);

  __device__ static int row() { return threadIdx.x / 8; }
  __device__ static int chunk() { return threadIdx.x % 8; }
  __device__ static uint4* place(ChunkedTile<kRows>& tile, int pass) {
    return tile.at(row(), chunk()) + pass * kPassRows * 8;
  }

  // Keeps the bytes of the word at `offset` that lie before the end of K.
  __device__ unsigned word_mask(int offset) const {
    const int bytes = held_bytes_ - offset;
    return bytes >= 4 ? ~0u : bytes <= 0 ? 0u : (1u << 8 * bytes) - 1;
  }

  const unsigned char* source_;
  long long bytes_left_;
  const long long pass_pitch_;
  const int rows_left_;
  uint4 held_[kAsync ? 1 : kPasses];
  int held_bytes_;
};

}  // namespace gemm
