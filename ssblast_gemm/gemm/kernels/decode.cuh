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

// A thread writes kDecodeBytes in each of kDecodeRows rows, to keep enough loads in flight.
constexpr int kDecodeRows = 4, kDecodeBytes = 16;

__host__ __device__ inline long long decode_blocks(const DecodeJob& job) {
  const long long threads = (job.rows + kDecodeRows - 1) / kDecodeRows *
                            ((job.values.bytes + kDecodeBytes - 1) / kDecodeBytes);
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

// The scales of one block of K in kDecodeRows rows, which are evenly spaced in either layout.
template <class Scale>
class ScaleColumn {
 public:
  __device__ ScaleColumn(const Rows& scales, long long first_row, unsigned first_value) {
    if constexpr (Scale::kBlock != 0) {
      const int column = first_value / Scale::kBlock;
      const bool blocked = scales.pitch < 0;
      first_ = scales.address +
               (blocked ? small_floats::blocked_scale_offset(first_row, column, scales.bytes)
                        : first_row * scales.pitch + column);
      step_ = blocked ? 16 : scales.pitch;
    }
  }

  __device__ float operator[](int row) const {
    if constexpr (Scale::kBlock != 0) {
      return Scale::decode(first_[row * step_]);
    } else {
      return 1.0f;
    }
  }

 private:
  const unsigned char* first_ = nullptr;
  long long step_ = 0;
};

template <class Element, class Output, int kValues>
__device__ Fragment<kValues, Output::kBits> decoded(const Fragment<kValues, Element::kBits>& codes,
                                                    float scale) {
  Fragment<kValues, Output::kBits> values;
#pragma unroll
  for (int i = 0; i < kValues; ++i)
    values.set(i, Output::bits(Element::decode(codes.get(i)) * scale));
  return values;
}

template <class Element, class Scale, class Output>
__device__ void decode_job(const DecodeJob& job, long long block) {
  constexpr int kValues = 8 * kDecodeBytes / Output::kBits;
  using Codes = Fragment<kValues, Element::kBits>;
  using Values = Fragment<kValues, Output::kBits>;
  const long long thread = block * kThreads + threadIdx.x;
  const long long fragments_per_row = (job.values.bytes + kDecodeBytes - 1) / kDecodeBytes;
  const long long group = thread / fragments_per_row;
  const long long index = thread - group * fragments_per_row;
  const long long first_row = group * kDecodeRows;
  const ScaleColumn<Scale> scales(job.scales, first_row, index * kValues);

  if (first_row + kDecodeRows <= job.rows && Codes::is_whole(job.codes, index) &&
      Values::is_whole(job.values, index)) {
    const unsigned char* source = Codes::address_of(job.codes, first_row, index);
    unsigned char* target = Values::address_of(job.values, first_row, index);
    Codes codes[kDecodeRows];
    float factors[kDecodeRows];
#pragma unroll
    for (int r = 0; r < kDecodeRows; ++r) {
      codes[r].load_whole(source + r * job.codes.pitch);
      factors[r] = scales[r];
    }
#pragma unroll
    for (int r = 0; r < kDecodeRows; ++r) {
      decoded<Element, Output>(codes[r], factors[r]).store_whole(target + r * job.values.pitch);
    }
    return;
  }

#pragma unroll 1
  for (int r = 0; r < kDecodeRows && first_row + r < job.rows; ++r) {
    Codes codes;
    codes.load(job.codes, first_row + r, index);
    decoded<Element, Output>(codes, scales[r]).store(job.values, first_row + r, index);
  }
}

template <class Element, class Scale, class Output>
__device__ void decode_rows(const DecodeParams& params) {
  const long long first_blocks = decode_blocks(params.first);
  const bool first = blockIdx.x < first_blocks;
  const DecodeJob& job = first ? params.first : params.second;
  decode_job<Element, Scale, Output>(
      {job.codes.of_member(), job.values.of_member(), job.scales.of_member(), job.rows},
      first ? blockIdx.x : blockIdx.x - first_blocks);
}

}  // namespace conversion
