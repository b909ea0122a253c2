// The descriptors that tcgen05 instructions take. The tests compare them with CUTLASS's.
#pragma once

#include "gemm/kernels/elements.cuh"

namespace gemm::tcgen05 {

// The type of the scales that the tensor cores apply, to each 32 (ue8m0) or 16 (ue4m3) values.
enum class Microscale { none, ue8m0, ue4m3 };

// The instruction's `.kind`; the last three are block-scaled.
enum class Kind { f16, tf32, i8, f8f6f4, mxf8f6f4, mxf4, mxf4nvf4 };

__host__ __device__ constexpr Kind kind_of(Element a, Microscale microscale) {
  if (microscale == Microscale::ue4m3) return Kind::mxf4nvf4;
  if (microscale == Microscale::ue8m0) return a == Element::e2m1 ? Kind::mxf4 : Kind::mxf8f6f4;
  if (a == Element::f16 || a == Element::bf16) return Kind::f16;
  if (a == Element::tf32) return Kind::tf32;
  return is_integer(a) ? Kind::i8 : Kind::f8f6f4;
}

__host__ __device__ constexpr unsigned type_code(Element element, Kind kind) {
  switch (element) {
    case Element::bf16:
    case Element::s8:
    case Element::e5m2:
      return 1;
    case Element::tf32:
      return 2;
    case Element::e2m3:
      return 3;
    case Element::e3m2:
      return 4;
    case Element::e2m1:
      return kind == Kind::f8f6f4 ? 5 : 1;
    default:
      return 0;
  }
}

// For K-major operands and 32-bit sums. In a pair of CTAs, m and n are those of the whole pair.
__host__ __device__ constexpr unsigned instruction_descriptor(Element a, Element b,
                                                              Microscale microscale, int m, int n) {
  const Kind kind = kind_of(a, microscale);
  const unsigned common =
      type_code(a, kind) << 7 | type_code(b, kind) << 10 | n / 8 << 17 | m / 16 << 24;
  if (microscale == Microscale::none) return common | (is_integer(a) ? 2 : 1) << 4;
  return common | (microscale == Microscale::ue8m0) << 23;
}

// Marks 16-bit operands as lying along M or N.
__host__ __device__ constexpr unsigned with_transposes(unsigned instruction, bool a, bool b) {
  return instruction | a << 15 | b << 16;
}

// Picks the byte of a tensor-memory cell at which the scales of both A and B start.
__host__ __device__ constexpr unsigned with_scale_id(unsigned instruction, unsigned id) {
  return instruction | id << 4 | id << 29;
}

// Adding 1 to a shared-memory descriptor moves its start by 16 bytes.
__host__ __device__ constexpr unsigned long long shared_descriptor(
    unsigned address, unsigned long long eight_rows, unsigned long long swizzle_mode) {
  constexpr unsigned long long kVersion = 1;
  return swizzle_mode << 61 | kVersion << 46 | eight_rows / 16 << 32 | (address & 0x3FFFF) / 16;
}

// A SwizzledTile. The leading offset is that from one square of a transposed operand to the next;
// otherwise it is unused, and set as CUTLASS sets it.
__host__ __device__ constexpr unsigned long long operand_descriptor(unsigned address,
                                                                    bool transposed = false) {
  return shared_descriptor(address, 8 * 128, 2) | (transposed ? 64 * 128 / 16 : 1) << 16;
}

// A chunk of the blocked scale layout holds four scales of 128 rows, as 32 lines of 16 bytes. In
// tensor memory it fills four columns.
constexpr int kChunkBytes = 512;
constexpr int kChunkColumns = 4;

__host__ __device__ constexpr unsigned long long chunk_descriptor(unsigned address) {
  return shared_descriptor(address, 8 * 16, 0);
}

}  // namespace gemm::tcgen05
