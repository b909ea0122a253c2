// Copies a matrix with any strides and alignment into rows that the GEMM kernels can load.
#pragma once

#include "gemm/kernels/fragment.cuh"

namespace conversion {

struct AlignParams {
  const unsigned char* source;
  long long member_stride;  // in elements, like the next two
  long long row_stride;
  long long column_stride;
  long long rows;
  long long columns;
  Rows destination;  // filled with zeros after `columns` elements
};

// A block copies 32 rows by 128 bytes, 16 bytes to a thread.
constexpr int kAlignTileRows = 32;
constexpr int kAlignTileBytes = 128;

__host__ __device__ inline long long align_tiles_across(const AlignParams& params) {
  return (params.destination.bytes + kAlignTileBytes - 1) / kAlignTileBytes;
}

template <int kElementBytes>
__device__ void align_rows(const AlignParams& params) {
  constexpr int kValues = 16 / kElementBytes;
  const unsigned across = align_tiles_across(params);
  // For a transposed source a warp takes 16 rows by 32 bytes: whole sectors on both sides.
  const bool transposed = params.row_stride < params.column_stride;
  const int t = threadIdx.x;
  const long long row = static_cast<long long>(blockIdx.x / across) * kAlignTileRows +
                        (transposed ? t / 2 % 32 : t / 8);
  const long long index = blockIdx.x % across * 8ll + (transposed ? t % 2 + t / 64 * 2 : t % 8);
  if (row >= params.rows) return;

  const auto* source = reinterpret_cast<const typename Word<kElementBytes>::Type*>(params.source) +
                       blockIdx.y * params.member_stride + row * params.row_stride +
                       index * kValues * params.column_stride;
  const long long remaining = params.columns - index * kValues;
  unsigned values[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i)
    values[i] = i < remaining ? source[i * params.column_stride] : 0;
  Fragment<kValues, 8 * kElementBytes> fragment;
#pragma unroll
  for (int i = 0; i < kValues; ++i) fragment.set(i, values[i]);
  fragment.store(params.destination.of_member(), row, index);
}

}  // namespace conversion
