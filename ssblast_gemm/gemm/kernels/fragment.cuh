// A few bytes of one row, held in registers: the unit of work of the conversion kernels.
#pragma once

namespace conversion {

constexpr int kThreads = 256;

// Rows of bytes that start `pitch` apart, at any alignment.
struct Rows {
  unsigned char* address;
  long long pitch;
  long long bytes;          // in each row
  long long member_stride;  // to the next matrix of a stack, which has a row of the grid for each

  __device__ Rows of_member() const { return {address + blockIdx.y * member_stride, pitch, bytes}; }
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

  // Whether fragment number `index` of every row is aligned and ends within the row.
  __device__ static bool is_whole(const Rows& rows, long long index) {
    const auto start = reinterpret_cast<unsigned long long>(rows.address);
    return (start | rows.pitch) % kAlignment == 0 && (index + 1) * kBytes <= rows.bytes;
  }

  __device__ static unsigned char* address_of(const Rows& rows, long long row, long long index) {
    return rows.address + row * rows.pitch + index * kBytes;
  }

  __device__ void load_whole(const unsigned char* address) {
    if constexpr (kAlignment == 16) {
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

  __device__ void store_whole(unsigned char* address) const {
    static_assert(kBytes <= 16);
    if constexpr (kAlignment == 16) {
      *reinterpret_cast<uint4*>(address) = uint4{words_[0], words_[1], words_[2], words_[3]};
    } else if constexpr (kAlignment == 8) {
      *reinterpret_cast<uint2*>(address) = uint2{words_[0], words_[1]};
    } else {
      store_pieces<kAlignment>(address, kBytes);
    }
  }

  // Loads fragment number `index` of a row. What lies past the end of the row reads as zero.
  __device__ void load(const Rows& rows, long long row, long long index) {
    if (is_whole(rows, index)) {
      load_whole(address_of(rows, row, index));
    } else {
      load_pieces<kGrain>(address_of(rows, row, index), bytes_within(rows, index));
    }
  }

  // Stores fragment number `index` of a row, up to the end of the row.
  __device__ void store(const Rows& rows, long long row, long long index) const {
    if (is_whole(rows, index)) {
      store_whole(address_of(rows, row, index));
    } else {
      store_pieces<kGrain>(address_of(rows, row, index), bytes_within(rows, index));
    }
  }

 private:
  static constexpr int kWords = (kBytes + 3) / 4;
  static constexpr int kAlignment = kBytes % 16 == 0 ? 16 : kBytes & -kBytes;
  // The alignment that every row has anyway.
  static constexpr int kGrain = kBits < 8 ? 1 : kBits / 8;

  __device__ static int bytes_within(const Rows& rows, long long index) {
    const long long remaining = rows.bytes - index * kBytes;
    return remaining < kBytes ? remaining : kBytes;
  }

  template <int kPiece>
  __device__ void load_pieces(const unsigned char* address, int count) {
#pragma unroll
    for (int i = 0; i < kBytes; i += kPiece) {
      const auto* source = reinterpret_cast<const typename Word<kPiece>::Type*>(address + i);
      const unsigned piece = i < count ? *source : 0;
      words_[i / 4] |= piece << 8 * (i % 4);
    }
  }

  template <int kPiece>
  __device__ void store_pieces(unsigned char* address, int count) const {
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
