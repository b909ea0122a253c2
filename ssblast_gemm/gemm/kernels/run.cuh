// Rounds sums to elements in memory, and widens them again.
#pragma once

#include "gemm/kernels/elements.cuh"
#include "gemm/kernels/ptx/convert.cuh"

namespace gemm {

// kCount consecutive elements, moved as one.
template <Element kOut, int kCount>
struct alignas(kCount* bytes_of(kOut)) Run {
  using Value = Sum<kOut>;
  static constexpr bool kIs16Bit = bytes_of(kOut) == 2;
  static constexpr bool kPaired = kIs16Bit && kCount % 2 == 0;
  using Word = typename Choose<kIs16Bit && !kPaired, unsigned short, unsigned>::Type;

  typename Choose<kIs16Bit, Word, Value>::Type words[kPaired ? kCount / 2 : kCount];

  __device__ static Run rounded_from(const Value* values) {
    Run run;
#pragma unroll
    for (int i = 0; i < kCount; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        run.words[i / 2] = ptx::round_pair<kOut>(values[i], values[i + 1]);
      } else if constexpr (kIs16Bit) {
        run.words[i] = static_cast<Word>(ptx::round_pair<kOut>(values[i], 0.0f));
      } else {
        run.words[i] = values[i];
      }
    }
    return run;
  }

  __device__ Value operator[](int i) const {
    if constexpr (kIs16Bit) {
      return ptx::widen<kOut>(kPaired ? words[i / 2] >> i % 2 * 16 : words[i]);
    } else {
      return words[i];
    }
  }
};

}  // namespace gemm
