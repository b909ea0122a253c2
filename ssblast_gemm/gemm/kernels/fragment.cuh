// A few bytes of one row, held in registers: the unit of work of the conversion kernels.
#pragma once

namespace conversion {

constexpr int kThreads = 256;

// Rows of bytes that start `pitch` apart, at any alignment.
struct Rows {
  unsigned char* address;
  long long pitch;
  long long bytes;  // in each row
};

template <int kBytes>
struct Word;
template <>
struct Word<1> {
  using Type = unsigned char;
};
template <>
struct Word<2> {
  using Type = unsigned short;
};
template <>
struct Word<4> {
  using Type = unsigned;
};

// kCount fields of kBits each, the first in the low bits. Every index must be a compile-time
// constant once loops are unrolled, or the fragment moves to local memory.
template <int kCount, int kBits>
class Fragment {
 public:
  static constexpr int kBytes = kCount * kBits / 8;

  // Bits above the field are unspecified.
  __device__ unsigned get(int index) const {
    const int word = index * kBits / 32, shift = index * kBits % 32;
    unsigned field = words_[word] >> shift;
    if (shift + kBits > 32) field |= words_[word + 1] << (32 - shift);
    return field;
  }

  // The field must still be zero.
  __device__ void set(int index, unsigned field) {
    const int word = index * kBits / 32, shift = index * kBits % 32;
    words_[word] |= field << shift;
    if (shift + kBits > 32) words_[word + 1] |= field >> (32 - shift);
  }

  // Loads fragment number `index` of a row. What lies past the end of the row reads as zero.
  __device__ void load(const Rows& rows, long long row, long long index) {
    const unsigned char* address = rows.address + row * rows.pitch + index * kBytes;
    const long long remaining = rows.bytes - index * kBytes;
    if (remaining < kBytes || !is_aligned(address)) {
      load_pieces<kGrain>(address, remaining);
    } else if constexpr (kAlignment == 16) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 vector = reinterpret_cast<const uint4*>(address)[i / 4];
        words_[i] = vector.x, words_[i + 1] = vector.y;
        words_[i + 2] = vector.z, words_[i + 3] = vector.w;
      }
    } else if constexpr (kAlignment == 8) {
      const uint2 vector = *reinterpret_cast<const uint2*>(address);
      words_[0] = vector.x, words_[1] = vector.y;
    } else {
      load_pieces<kAlignment>(address, kBytes);
    }
  }

  // Stores fragment number `index` of a row, up to the end of the row.
  __device__ void store(const Rows& rows, long long row, long long index) const {
    static_assert(kBytes <= 16);
    unsigned char* address = rows.address + row * rows.pitch + index * kBytes;
    const long long remaining = rows.bytes - index * kBytes;
    if (remaining < kBytes || !is_aligned(address)) {
      store_pieces<kGrain>(address, remaining);
    } else if constexpr (kAlignment == 16) {
      *reinterpret_cast<uint4*>(address) = uint4{words_[0], words_[1], words_[2], words_[3]};
    } else if constexpr (kAlignment == 8) {
      *reinterpret_cast<uint2*>(address) = uint2{words_[0], words_[1]};
    } else {
      store_pieces<kAlignment>(address, kBytes);
    }
  }

 private:
  static constexpr int kWords = (kBytes + 3) / 4;
  static constexpr int kAlignment = kBytes % 16 == 0 ? 16 : kBytes & -kBytes;
  // The alignment that every row has anyway.
  static constexpr int kGrain = kBits < 8 ? 1 : kBits / 8;

  __device__ static bool is_aligned(const void* address) {
    return reinterpret_cast<unsigned long long>(address) % kAlignment == 0;
  }

  template <int kPiece>
  __device__ void load_pieces(const unsigned char* address, long long count) {
#pragma unroll
    for (int i = 0; i < kBytes; i += kPiece) {
      if (i >= count) break;
      const unsigned piece = *reinterpret_cast<const typename Word<kPiece>::Type*>(address + i);
      words_[i / 4] |= piece << 8 * (i % 4);
    }
  }

  template <int kPiece>
  __device__ void store_pieces(unsigned char* address, long long count) const {
#pragma unroll
    for (int i = 0; i < kBytes; i += kPiece) {
      if (i >= count) break;
      *reinterpret_cast<typename Word<kPiece>::Type*>(address + i) = words_[i / 4] >> 8 * (i % 4);
    }
  }

  unsigned words_[kWords] = {};
};

// Stands in for the scale type of a format that has none.
struct Unscaled {
  static constexpr int kBlock = 0;
};

}  // namespace conversion
