// Rounding to and decoding of the fp8, fp6 and fp4 elements and of block scales.
//
// Only integer and float32 operations are used, so every GPU gives the bits of encoding.py. They
// pass through float32 subnormals: do not compile with flush-to-zero.
#pragma once

namespace small_floats {

__host__ __device__ constexpr float power_of_two(int exponent) {
  float result = 1.0f;
  for (; exponent > 0; --exponent) result *= 2.0f;
  for (; exponent < 0; ++exponent) result *= 0.5f;
  return result;
}

__device__ inline float not_a_number() { return __uint_as_float(0x7FFFFFFFu); }

// A signed float whose greatest finite value has the code kLargestCode.
template <int kExponentBits, int kMantissaBits, unsigned kLargestCode>
struct SmallFloat {
  static constexpr int kBits = 1 + kExponentBits + kMantissaBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr unsigned kSignBit = 1u << (kBits - 1);
  static constexpr unsigned kMantissaMask = (1u << kMantissaBits) - 1;
  static constexpr float kLargest =
      ((1 << kMantissaBits) + (kLargestCode & kMantissaMask)) *
      power_of_two(static_cast<int>(kLargestCode >> kMantissaBits) - kBias - kMantissaBits);

  // The largest float32 that has no more significant bits than this type.
  static constexpr float kLargestScaled = (2 - power_of_two(-kMantissaBits)) * power_of_two(127);

  // Nearest, ties to even, saturating at `limit`, which a NaN gives too.
  __device__ static unsigned encode(float value, float limit = kLargest) {
    const float magnitude = fminf(fabsf(value), limit);
    const float binade =
        fmaxf(__uint_as_float(__float_as_uint(magnitude) & 0x7F800000u), kSmallestNormal);
    // Adding a number whose last place is one step of this binade makes the adder round for us.
    const float rounded = fmaf(binade, -kRounder, fmaf(binade, kRounder, magnitude));
    const unsigned sign = (__float_as_uint(value) >> (32 - kBits)) & kSignBit;
    return sign | __float_as_uint(rounded * kToCodeBias) >> kDroppedBits;
  }

  // For a value that this type holds, or a NaN.
  __device__ static unsigned encode_exact(float value) {
    const unsigned bits = __float_as_uint(value * kToCodeBias);
    return ((bits >> (32 - kBits)) & kSignBit) | ((bits >> kDroppedBits) & (kSignBit - 1));
  }

  // The code is in the low kBits; higher bits are ignored.
  __device__ static float decode(unsigned code) {
    // One arithmetic shift leaves the sign on top and the other fields where float32 has them.
    constexpr unsigned kFields = 0x80000000u | (kSignBit - 1) << kDroppedBits;
    const int spread = static_cast<int>(code << (32 - kBits)) >> (8 - kExponentBits);
    const float value = __uint_as_float(spread & kFields) * kFromCodeBias;
    if constexpr (kLargestCode + 1 == kSignBit) {
      return value;
    } else if constexpr (kLargestCode + 2 == kSignBit) {
      return fabsf(value) > kLargest ? not_a_number() : value;
    } else {
      const float infinity_or_nan = __uint_as_float(__float_as_uint(value) | 0x7F800000u);
      return fabsf(value) > kLargest ? infinity_or_nan : value;
    }
  }

 private:
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr float kSmallestNormal = power_of_two(1 - kBias);
  static constexpr float kRounder = power_of_two(kDroppedBits);
  // Scaled by kToCodeBias, a float32 has the code's exponent field, subnormals included.
  static constexpr float kToCodeBias = power_of_two(kBias - 127);
  static constexpr float kFromCodeBias = power_of_two(127 - kBias);
};

using Float16 = SmallFloat<5, 10, 0x7BFF>;
using E4M3 = SmallFloat<4, 3, 0x7E>;
using E5M2 = SmallFloat<5, 2, 0x7B>;
using E3M2 = SmallFloat<3, 2, 0x1F>;
using E2M3 = SmallFloat<2, 3, 0x1F>;
using E2M1 = SmallFloat<2, 1, 0x7>;

// The scale of mxfp8 and mxfp4: a power of two.
struct UE8M0 {
  static constexpr int kBlock = 32;
  using Code = unsigned char;

  // The least power of two that is at least `ratio` and 2^-127; NaN unless `ratio` is finite. Zero
  // gives 2^-99, as in OpenGEMM.
  __device__ static unsigned encode(float ratio) {
    const unsigned bits = __float_as_uint(ratio);
    if (bits >= 0x7F800000u) return 0xFF;
    if (bits == 0) return 127 - 99;
    return ratio <= 0x1p-127f ? 0 : (bits + 0x7FFFFFu) >> 23;
  }

  __device__ static float decode(unsigned code) {
    const unsigned bits = code == 0 ? 0x00400000u : code << 23;
    return __uint_as_float(code == 0xFF ? 0x7FFFFFFFu : bits);
  }
};

// The scale of nvfp4: an e4m3 with no sign.
struct UE4M3 {
  static constexpr int kBlock = 16;
  using Code = unsigned char;

  // The nearest to `ratio`; NaN if that is out of range, so that clipping cannot pass unseen.
  __device__ static unsigned encode(float ratio) {
    return ratio <= 464.0f ? E4M3::encode(ratio) : 0x7F;
  }

  __device__ static float decode(unsigned code) { return E4M3::decode(code & 0x7F); }
};

// The scale of 128 values of e4m3 or e5m2.
struct F32 {
  static constexpr int kBlock = 128;
  using Code = unsigned;

  // `ratio`, but at least the least normal number; NaN unless it is finite.
  __device__ static unsigned encode(float ratio) {
    const unsigned bits = __float_as_uint(ratio);
    return bits >= 0x7F800000u ? 0x7FC00000u : bits < 0x00800000u ? 0x00800000u : bits;
  }

  __device__ static float decode(unsigned code) { return __uint_as_float(code); }
};

// Rounds a value over any float32 scale. Under a NaN scale the code is zero.
template <class Element>
__device__ unsigned encode_over(float value, float scale) {
  return scale > 0.0f ? Element::encode(value / scale) : 0;
}

// The scale of one block, chosen from its largest magnitude, and the rounding of its values. A
// block of float32 subnormals gets the scale of a block of zeros.
template <class Element, class Scale>
class BlockQuantizer {
 public:
  __device__ explicit BlockQuantizer(float largest)
      : scale_code_(Scale::encode(largest < 0x1p-126f ? 0.0f : largest / Element::kLargest)),
        scale_(Scale::decode(scale_code_)),
        reciprocal_(1.0f / scale_) {}

  __device__ unsigned scale_code() const { return scale_code_; }

  // Under a zero or NaN scale every code is zero.
  __device__ unsigned encode(float value) const {
    if constexpr (Scale::kBlock == F32::kBlock) return encode_over<Element>(value, scale_);
    float quotient = value * reciprocal_;
    if constexpr (Scale::kBlock == UE4M3::kBlock) {
      // One Newton step makes it the correctly rounded quotient, on which ties depend.
      quotient = copysignf(fmaf(fmaf(-quotient, scale_, value), reciprocal_, quotient), value);
    }
    // Under the largest powers of two, a value could round up to 2^128.
    const float limit = fminf(Element::kLargest, Element::kLargestScaled * reciprocal_);
    return Element::encode(quotient, limit) & (scale_ > 0.0f ? ~0u : 0u);
  }

 private:
  unsigned scale_code_;
  float scale_;
  float reciprocal_;
};

// Where the 128x4 blocked layout keeps scale `column` of `row`, with `columns` scales to a row.
__host__ __device__ inline long long blocked_scale_offset(long long row, int column, int columns) {
  const long long tile = (row >> 7) * ((columns + 3) >> 2) + (column >> 2);
  return 512 * tile + 16 * (row & 31) + 4 * ((row >> 5) & 3) + (column & 3);
}

}  // namespace small_floats
