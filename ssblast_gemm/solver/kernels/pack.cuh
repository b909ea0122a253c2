// Rounds one panel's worth of a row of L, or of a column of U, into a GEMM operand.
//
// A warp packs it together, 16 consecutive bytes to a lane. rounding.py is the twin.
#pragma once

#include "gemm/kernels/ptx/convert.cuh"
#include "gemm/kernels/small_floats.cuh"
#include "solver/kernels/scalar.cuh"

namespace solver {

// Where the lines of a panel go. Both pointers are already at the panel's place along K.
struct Packed {
  unsigned char* codes;
  unsigned char* scales;
  int pitch;        // bytes between rows of codes
  int scale_pitch;  // bytes between groups of 128 rows of blocked scales
  int first_row;
  int earlier_panels;  // of the same block
  float outer_scale;   // multiplies every value first; the GEMM's alpha undoes it

  template <class Word, int kPlanes = 2>
  __device__ Word& word(int row, int plane = 0) const {
    unsigned char* start = codes + static_cast<long long>(row) * pitch + plane * (pitch / kPlanes);
    return reinterpret_cast<Word*>(start)[threadIdx.x % 32];
  }
};

template <gemm::Element kElement>
__device__ __forceinline__ uint2 narrow_four(float4 v) {
  return {gemm::ptx::round_pair<kElement>(v.x, v.y), gemm::ptx::round_pair<kElement>(v.z, v.w)};
}

// With two terms, the second plane holds what the first lost.
template <int kTerms>
struct HalfFormat {
  __device__ static void pack(const Packed& to, int row, float4 v) {
    constexpr auto kHalf = gemm::Element::f16;
    const uint2 high = narrow_four<kHalf>(v);
    to.word<uint2>(row) = high;
    if constexpr (kTerms == 2) {
      constexpr auto widen = gemm::ptx::widen<kHalf>;
      to.word<uint2>(row, 1) = narrow_four<kHalf>({v.x - widen(high.x), v.y - widen(high.x >> 16),
                                                   v.z - widen(high.y), v.w - widen(high.y >> 16)});
    }
  }
};

// The largest magnitude in a lane's block of kBlock values.
template <int kBlock>
__device__ __forceinline__ float largest_in(float4 v) {
  const float largest = fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
  return __uint_as_float(warp_max<kBlock / 4>(__float_as_uint(largest)));
}

// A lane's four codes, and the scale that it shares with the rest of its block of kBlock values.
template <class Element, class Scale, int kBlock = Scale::kBlock>
struct Quantized {
  unsigned codes, scale_code;

  __device__ explicit Quantized(float4 v) {
    const small_floats::BlockQuantizer<Element, Scale> block(largest_in<kBlock>(v));
    constexpr int kBits = Element::kBits;
    codes = block.encode(v.x) | block.encode(v.y) << kBits | block.encode(v.z) << 2 * kBits |
            block.encode(v.w) << 3 * kBits;
    scale_code = block.scale_code();
  }

  __device__ float value(int i) const {
    return Element::decode(codes >> i * Element::kBits) * Scale::decode(scale_code);
  }
};

// e4m3, with one float32 power of two for the whole line.
struct Fp8Format {
  __device__ static void pack(const Packed& to, int row, float4 v) {
    using Scale = small_floats::UE8M0;
    const Quantized<small_floats::E4M3, Scale, kPanelWords> rounded(v);
    to.word<unsigned>(row) = rounded.codes;
    if (threadIdx.x % 32 == 0) {
      reinterpret_cast<float*>(to.scales)[row] = Scale::decode(rounded.scale_code);
    }
  }
};

// Three signed 8-bit digits of a float32 line, under a scale that makes the largest first digit
// 127. The error of a product goes with the two scales, so one for a whole block would double it.
struct ScaledDigitFormat {
  __device__ static void pack(const Packed& to, int row, float4 v) {
    const float scale = fmaxf(largest_in<kPanelWords>(v) * (1.0f / 127), 0x1p-126f);
    if (threadIdx.x % 32 == 0) reinterpret_cast<float*>(to.scales)[row] = scale;
    // Adding 128 to every digit makes them the bytes of an unsigned number.
    const auto digits = [inverse = 1 / scale](float x) {
      return (__float2int_rn(x * inverse * 65536) + 0x808080) ^ 0x808080;
    };
    const int x = digits(v.x), y = digits(v.y), z = digits(v.z), w = digits(v.w);
#pragma unroll
    for (int plane = 0; plane < 3; ++plane) {
      const unsigned bytes = 0x62 - 0x11 * plane;
      to.word<unsigned, 3>(row, plane) =
          __byte_perm(__byte_perm(x, y, bytes), __byte_perm(z, w, bytes), 0x5410);
    }
  }
};

// mxfp8 or nvfp4, as tensor cores with block scaling take them.
template <class Element, class Scale>
struct BlockScaledFormat {
  __device__ static void pack(const Packed& to, int row, float4 v) {
    const Quantized<Element, Scale> rounded(v);
    if constexpr (Element::kBits == 8) {
      to.word<unsigned>(row) = rounded.codes;
    } else {
      to.word<unsigned short>(row) = rounded.codes;
    }
    constexpr int kLanes = Scale::kBlock / 4;
    const int lane = threadIdx.x % 32;
    if (lane % kLanes == 0) {
      const int columns = to.scale_pitch / 128;
      to.scales[small_floats::blocked_scale_offset(row, lane / kLanes, columns)] =
          rounded.scale_code;
    }
  }
};

// The same values for other tensor cores: bfloat16 holds each exactly.
template <class Element, class Scale>
struct WidenedFormat {
  __device__ static void pack(const Packed& to, int row, float4 v) {
    const Quantized<Element, Scale> q(v);
    to.word<uint2>(row) =
        narrow_four<gemm::Element::bf16>({q.value(0), q.value(1), q.value(2), q.value(3)});
  }
};

// For updates that a library makes from the work array itself.
struct Unpacked {
  template <class Reals>
  __device__ static void pack(const Packed&, int, Reals) {}
};

// kDigits planes of signed 8-bit digits, under one power of two for a float64 line's whole block,
// which keeps the update exact. A panel that outgrows the scale raises it, and the block's earlier
// panels are rounded to match.
template <int kDigits>
class DigitFormat {
  static constexpr int kFractionBits = 8 * (kDigits - 1);
  // Adding 128 to every digit makes them the bytes of an unsigned number.
  static constexpr long long kBias = 0x808080808080LL >> 8 * (6 - kDigits);
  static constexpr float kLeastScale = 0x1p-126f;

 public:
  // A warp reads the scales of all its rows at once.
  __device__ static float scale_so_far(const Packed& to, int row) {
    return to.earlier_panels ? reinterpret_cast<const float*>(to.scales)[row] : kLeastScale;
  }

  // The power of two that gives a largest value with these leading bits a first digit of 63 to 127.
  __device__ static float scale_for(unsigned top, float least = kLeastScale) {
    const int exponent = static_cast<int>((top + 0x4000) >> 20) - 1023 - 6;
    return __int_as_float((min(max(exponent, exponent_of(least)), 127) + 127) << 23);
  }

  // Writes the digits of adjacent values to planes that are `plane` bytes apart.
  template <int kCount>
  __device__ __forceinline__ static void round(unsigned char* place, int plane,
                                               const double (&values)[kCount], float scale) {
    long long whole[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) whole[k] = nearest(values[k], scale);
    write(place, plane, whole);
  }

  __device__ static void pack(const Packed& to, int row, double2 v, float before) {
    const unsigned top = warp_max(max(leading_bits(fabs(v.x)), leading_bits(fabs(v.y))));
    const float scale = scale_for(top, before);
    const int lane = threadIdx.x % 32, plane = to.pitch / kDigits;
    if (lane == 0) reinterpret_cast<float*>(to.scales)[row] = scale;

    constexpr int kPanelBytes = 64;
    unsigned char* start = to.codes + static_cast<long long>(row) * to.pitch;
    round<2>(start + 2 * lane, plane, {v.x, v.y}, scale);
    // The GEMM takes K in steps of two panels.
    if (to.earlier_panels % 2 == 0) write<2>(start + kPanelBytes + 2 * lane, plane, {0, 0});
    if (scale == before) return;
    const int bits = min(exponent_of(scale) - exponent_of(before), 62);
    for (int back = 8 * (lane + 1); back <= to.earlier_panels * kPanelBytes; back += 8 * 32) {
      drop_bits<8>(start - back, plane, bits);
    }
  }

 private:
  template <int kCount>
  struct alignas(kCount) Digits {
    signed char at[kCount];
  };

  __device__ static int exponent_of(float scale) { return (__float_as_int(scale) >> 23) - 127; }

  // Counts the last digit's units in x.
  __device__ static long long nearest(double x, float scale) {
    constexpr double kRounder = 0x1.8p52;
    const double factor = __hiloint2double((1023 + kFractionBits - exponent_of(scale)) << 20, 0);
    return __double_as_longlong(fma(x, factor, kRounder)) - __double_as_longlong(kRounder);
  }

  template <int kCount>
  __device__ __forceinline__ static void write(unsigned char* place, int plane,
                                               const long long (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kDigits; ++i) {
      Digits<kCount> digits;
#pragma unroll
      for (int k = 0; k < kCount; ++k)
        digits.at[k] = ((values[k] + kBias) >> (kFractionBits - 8 * i)) ^ 0x80;
      *reinterpret_cast<Digits<kCount>*>(place + i * plane) = digits;
    }
  }

  template <int kCount>
  __device__ __forceinline__ static void drop_bits(unsigned char* place, int plane, int bits) {
    long long values[kCount] = {};
#pragma unroll
    for (int i = 0; i < kDigits; ++i) {
      const auto digits = *reinterpret_cast<const Digits<kCount>*>(place + i * plane);
#pragma unroll
      for (int k = 0; k < kCount; ++k) values[k] = 256 * values[k] + digits.at[k];
    }
#pragma unroll
    for (long long& value : values) value = (value + (1LL << (bits - 1))) >> bits;
    write(place, plane, values);
  }
};

}  // namespace solver
