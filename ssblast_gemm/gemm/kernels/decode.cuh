// Small floats, with or without block scales, to a wider type that holds them exactly.
#pragma once

#include "gemm/kernels/fragment.cuh"
#include "gemm/kernels/small_floats.cuh"

namespace conversion {

struct DecodeJob {
  Rows codes;
  Rows values;
  Rows scales;  // a negative pitch means the 128x4 blocked layout
  long long rows;
};

// Both operands of a product are widened by one launch.
struct DecodeParams {
  DecodeJob first;
  DecodeJob second;
};

// A thread writes 16 bytes in each of this many rows, to keep enough loads in flight.
constexpr int kDecodeRows = 4;

__host__ __device__ inline long long decode_blocks(const DecodeJob& job) {
  const long long threads =
      (job.rows + kDecodeRows - 1) / kDecodeRows * ((job.values.bytes + 15) / 16);
  return (threads + kThreads - 1) / kThreads;
}

struct ToFloat32 {
  static constexpr int kBits = 32;
  __device__ static unsigned bits(float value) { return __float_as_uint(value); }
};

struct ToBfloat16 {
  static constexpr int kBits = 16;
  __device__ static unsigned bits(float value) { return __float_as_uint(value) >> 16; }
};

template <class Float>
struct To {
  static constexpr int kBits = Float::kBits;
  __device__ static unsigned bits(float value) { return Float::encode_exact(value); }
};

__device__ inline unsigned load_scale(const Rows& scales, long long row, int column) {
  if (scales.pitch >= 0) return scales.address[row * scales.pitch + column];
  return scales.address[small_floats::blocked_scale_offset(row, column, scales.bytes)];
}

template <class Element, class Scale, class Output>
__device__ void decode_job(const DecodeJob& job, long long block) {
  constexpr int kValues = 128 / Output::kBits;
  const long long thread = block * kThreads + threadIdx.x;
  const long long fragments_per_row = (job.values.bytes + 15) / 16;
  const long long group = thread / fragments_per_row;
  const long long index = thread - group * fragments_per_row;
  const long long first_row = group * kDecodeRows;

  Fragment<kValues, Element::kBits> codes[kDecodeRows];
  [[maybe_unused]] unsigned scale_codes[kDecodeRows] = {};
#pragma unroll
  for (int r = 0; r < kDecodeRows; ++r) {
    if (first_row + r >= job.rows) break;
    codes[r].load(job.codes, first_row + r, index);
    if constexpr (Scale::kBlock != 0) {
      scale_codes[r] = load_scale(job.scales, first_row + r, index / (Scale::kBlock / kValues));
    }
  }

#pragma unroll
  for (int r = 0; r < kDecodeRows; ++r) {
    if (first_row + r >= job.rows) break;
    float scale = 1.0f;
    if constexpr (Scale::kBlock != 0) scale = Scale::decode(scale_codes[r]);
    Fragment<kValues, Output::kBits> values;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values.set(i, Output::bits(Element::decode(codes[r].get(i)) * scale));
    }
    values.store(job.values, first_row + r, index);
  }
}

template <class Element, class Scale, class Output>
__device__ void decode_rows(const DecodeParams& params) {
  const long long first_blocks = decode_blocks(params.first);
  if (blockIdx.x < first_blocks) {
    decode_job<Element, Scale, Output>(params.first, blockIdx.x);
  } else {
    decode_job<Element, Scale, Output>(params.second, blockIdx.x - first_blocks);
  }
}

}  // namespace conversion
