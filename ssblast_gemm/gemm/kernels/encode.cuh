// float32, bfloat16 or float16 rows to small floats, with or without block scales.
#pragma once

#include "gemm/kernels/fragment.cuh"
#include "gemm/kernels/ptx/convert.cuh"
#include "gemm/kernels/small_floats.cuh"

namespace conversion {

// The values that one thread encodes.
constexpr int kEncodeValues = 16;

struct EncodeParams {
  Rows values;
  Rows codes;
  Rows scales;  // one for each block, not in the blocked layout
  long long rows;
  long long fragments_per_row;  // of kEncodeValues, covering whole scale blocks
};

// Stands in for the scale type where float32 scales are given: one for each row or for each 128 of
// them, and in it one in all or one for each 128 values. A pitch of 0 makes all rows share theirs.
template <int kRows>
struct GivenScales {
  static constexpr int kBlock = -1;

  __device__ static float at(const Rows& scales, long long row, long long first_value) {
    const auto* own = reinterpret_cast<const float*>(scales.address + row / kRows * scales.pitch);
    return own[scales.bytes > 4 ? first_value / 128 : 0];
  }
};

struct FromFloat32 {
  static constexpr int kBits = 32;
  __device__ static float value(unsigned bits) { return __uint_as_float(bits); }
};

struct FromBfloat16 {
  static constexpr int kBits = 16;
  __device__ static float value(unsigned bits) { return __uint_as_float(bits << 16); }
};

struct FromFloat16 {
  static constexpr int kBits = 16;
  __device__ static float value(unsigned bits) {
    return gemm::ptx::widen<gemm::Element::f16>(bits);
  }
};

template <class Input, class Element, class Scale>
__device__ void encode_rows(const EncodeParams& params) {
  constexpr int kValues = kEncodeValues;
  const long long thread = static_cast<long long>(blockIdx.x) * kThreads + threadIdx.x;
  const long long row = thread / params.fragments_per_row;
  const long long index = thread - row * params.fragments_per_row;
  const bool inside = row < params.rows;  // the others stay for the shuffle

  Fragment<kValues, Input::kBits> input;
  if (inside) input.load(params.values, row, index);
  float values[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] = Input::value(input.get(i));

  Fragment<kValues, Element::kBits> codes;
  if constexpr (Scale::kBlock == 0) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      codes.set(i, Element::encode(values[i] == values[i] ? values[i] : 0.0f));
    }
  } else if constexpr (Scale::kBlock < 0) {
    const float scale = inside ? Scale::at(params.scales, row, index * kValues) : 1.0f;
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      codes.set(i, small_floats::encode_over<Element>(values[i], scale));
  } else {
    // Compared as integers, so that a NaN is the largest.
    unsigned largest = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      largest = max(largest, __float_as_uint(values[i]) & 0x7FFFFFFFu);
    }
    constexpr int kThreadsPerBlock = Scale::kBlock / kValues;
#pragma unroll
    for (int flip = 1; flip < kThreadsPerBlock; flip *= 2) {
      largest = max(largest, __shfl_xor_sync(0xFFFFFFFFu, largest, flip));
    }
    const small_floats::BlockQuantizer<Element, Scale> quantizer(__uint_as_float(largest));
#pragma unroll
    for (int i = 0; i < kValues; ++i) codes.set(i, quantizer.encode(values[i]));
    if (inside && index % kThreadsPerBlock == 0) {
      auto* scales = params.scales.address + row * params.scales.pitch;
      reinterpret_cast<typename Scale::Code*>(scales)[index / kThreadsPerBlock] =
          quantizer.scale_code();
    }
  }
  if (inside) codes.store(params.codes, row, index);
}

}  // namespace conversion
