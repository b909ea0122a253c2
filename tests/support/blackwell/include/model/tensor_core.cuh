// Checks and carries out mma and cp, from nothing but the bits that the hardware would get.
#pragma once

#include "gemm/kernels/ptx/convert.cuh"
#include "gemm/kernels/small_floats.cuh"
#include "gemm/kernels/tcgen05_descriptors.cuh"
#include "model/tensor_memory.cuh"

namespace model {

using gemm::tcgen05::Kind;

// An instruction descriptor, read as its kind defines it.
struct Instruction {
  Kind kind;
  unsigned bits;

  __device__ bool is_scaled() const { return kind == Kind::mxf8f6f4 || is_packed_fp4(); }
  __device__ bool is_packed_fp4() const { return kind == Kind::mxf4 || kind == Kind::mxf4nvf4; }
  __device__ int m() const { return 16 * field(bits, 24, 5); }
  __device__ int n() const { return 8 * field(bits, 17, 6); }
  __device__ unsigned type(bool of_b) const { return field(bits, of_b ? 10 : 7, 3); }
  __device__ bool is_transposed(bool of_b) const { return field(bits, 15 + of_b, 1); }
  __device__ unsigned scale_id(bool of_b) const { return field(bits, of_b ? 4 : 29, 2); }
  __device__ int scales_per_row() const {
    return kind == Kind::mxf4nvf4 ? 4 : kind == Kind::mxf4 ? 2 : 1;
  }

  __device__ void check(int ctas) const {
    // Sparsity, negation, M = 64 and other kinds' MN-major operands exist, but are not modelled.
    const unsigned modelled = is_scaled()         ? 0x7FFE1FB0
                              : kind == Kind::f16 ? 0x1F7F9FB0
                                                  : 0x1F7E1FB0;
    MODEL_REQUIRE(!(bits & ~modelled), "reserved or unmodelled bits in an instruction descriptor");
    const int n_step = kind == Kind::i8 ? 16 * ctas : 16;
    MODEL_REQUIRE(m() == 128 * ctas && n() > 0 && n() <= 256 && n() % n_step == 0, "illegal shape");
    const unsigned legal_types = is_packed_fp4()                         ? 0b10
                                 : kind == Kind::tf32                    ? 0b100
                                 : kind == Kind::f16 || kind == Kind::i8 ? 0b11
                                                                         : 0b111011;
    MODEL_REQUIRE(legal_types >> type(false) & legal_types >> type(true) & 1, "illegal type");
    if (is_scaled()) {
      MODEL_REQUIRE((scale_id(false) | scale_id(true)) % scales_per_row() == 0, "illegal scale id");
      MODEL_REQUIRE(field(bits, 23, 1) == (kind != Kind::mxf4nvf4), "illegal scale type");
    } else {
      MODEL_REQUIRE(field(bits, 4, 2) == (kind == Kind::i8 ? 2 : 1), "illegal type of the sums");
    }
  }
};

__device__ inline void check_descriptor(unsigned long long descriptor) {
  constexpr unsigned long long kFields = 0xE0003FFF3FFF3FFF, kVersion = 1ull << 46;
  MODEL_REQUIRE((descriptor & ~kFields) == kVersion, "illegal fixed bits in a shared descriptor");
  MODEL_REQUIRE(SharedMatrix{descriptor}.swizzle_mode() % 2 == 0, "illegal swizzle mode");
}

// What lies at a byte of a row, in the shared memory of CTA `rank`.
template <class T>
__device__ inline T read_shared(SharedMatrix matrix, int rank, int row, int byte) {
  const auto* base = reinterpret_cast<const unsigned char*>(dynamic_shared_memory());
  const int offset = matrix.address(row, byte) - (gemm::ptx::shared_address(base) & 0x3FFFF);
  MODEL_REQUIRE(offset >= 0 && offset < 227 * 1024, "an operand lies outside shared memory");
  const auto* place = reinterpret_cast<const T*>(base + offset);
  return rank ? *gemm::ptx::in_cta(place, rank) : *place;
}

// 16 bytes of a row.
__device__ inline uint4 read_unit(SharedMatrix matrix, int rank, int row, int byte) {
  if (!matrix.transposed) return read_shared<uint4>(matrix, rank, row, byte);
  MODEL_REQUIRE(matrix.swizzle_mode() == 2, "a transposed operand's swizzle is not modelled");
  unsigned words[4] = {};
#pragma unroll 1
  for (int i = 0; i < 8; ++i) {
    words[i / 2] |= unsigned{read_shared<unsigned short>(matrix, rank, row, byte + 2 * i)}
                    << i % 2 * 16;
  }
  return {words[0], words[1], words[2], words[3]};
}

// Of the shared memory that an operation reads.
__device__ __noinline__ inline unsigned checksum(const Operation& operation, int ctas) {
  unsigned sum = 0;
  const auto add = [&](SharedMatrix matrix, int rows, int bytes) {
    for (int i = 0; i < ctas * rows * bytes / 16; ++i) {
      const uint4 unit = read_unit(matrix, i % ctas, i / ctas % rows, i / ctas / rows * 16);
      sum = (((sum * 31 + unit.x) * 31 + unit.y) * 31 + unit.z) * 31 + unit.w;
    }
  };
  if (!operation.b) {
    add({operation.a}, 32, 16);
  } else {
    const Instruction instruction{Kind(operation.kind), operation.instruction};
    add({operation.a, instruction.is_transposed(false)}, kLanes, 32);
    add({operation.b, instruction.is_transposed(true)}, instruction.n() / ctas, 32);
  }
  return sum;
}

// Value `i` of 16 bytes. Fields of fp6 and fp4 are packed at their start, the first one lowest.
template <Kind kKind>
__device__ __forceinline__ float decode(const uint4& unit, unsigned type, int i) {
  using namespace small_floats;
  using gemm::Element;
  const unsigned words[5] = {unit.x, unit.y, unit.z, unit.w, 0};
  const auto code = [&](int bits) {
    return __funnelshift_r(words[i * bits / 32], words[i * bits / 32 + 1], i * bits % 32);
  };
  if constexpr (kKind == Kind::tf32) {
    return __uint_as_float(code(32) & 0xFFFFE000);
  } else if constexpr (kKind == Kind::f16) {
    return type ? gemm::ptx::widen<Element::bf16>(code(16))
                : gemm::ptx::widen<Element::f16>(code(16));
  } else if constexpr (kKind == Kind::i8) {
    return type ? static_cast<signed char>(code(8)) : static_cast<int>(code(8) & 0xFF);
  } else if constexpr (kKind == Kind::mxf4 || kKind == Kind::mxf4nvf4) {
    return E2M1::decode(code(4));
  } else {
    return type == 0   ? E4M3::decode(code(8))
           : type == 1 ? gemm::ptx::widen<Element::f16>(code(8) << 8)
           : type == 3 ? E2M3::decode(code(6))
           : type == 4 ? E3M2::decode(code(6))
                       : E2M1::decode(code(4));
  }
}

// One CTA's 128 rows of an mma. Products are summed in float64, so rounding is not the hardware's.
template <Kind kKind>
class Product {
 public:
  __device__ Product(const Operation& operation, Cta& cta, int rank)
      : operation_(operation), instruction_{kKind, operation.instruction}, cta_(cta), rank_(rank) {}

  __device__ __forceinline__ void run() {
    constexpr int kRows = 16;  // Of A, decoded at a time.
    const int rows_of_b = instruction_.n() / cta_.ctas;
    for (int first = 0; first < kLanes; first += kRows) {
#pragma unroll 1
      for (int i = 0; i < kRows; ++i)
        read_row(cta_.decoded_a[i], false, rank_, first + i, first + i);
      for (int column = 0; column < instruction_.n(); ++column) {
        double b[kDepth];
        read_row(b, true, column / rows_of_b, column % rows_of_b, column);
#pragma unroll 1
        for (int i = 0; i < kRows; ++i) {
          add(cta_.cells[first + i][operation_.target + column], cta_.decoded_a[i], b);
        }
      }
    }
  }

 private:
  static constexpr bool kPackedFp4 = kKind == Kind::mxf4 || kKind == Kind::mxf4nvf4;
  static constexpr int kDepth = kPackedFp4            ? 64
                                : kKind == Kind::tf32 ? 8
                                : kKind == Kind::f16  ? 16
                                                      : 32;

  // The row's values are in CTA `rank`, but its scales, numbered over all of N, are in this one.
  __device__ __forceinline__ void read_row(double* values, bool of_b, int rank, int row,
                                           int scale_row) const {
    const SharedMatrix matrix = {of_b ? operation_.b : operation_.a,
                                 instruction_.is_transposed(of_b)};
    const uint4 units[2] = {read_unit(matrix, rank, row, 0), read_unit(matrix, rank, row, 16)};
    unsigned scales = 0;
    if (instruction_.is_scaled()) {
      const int column =
          (of_b ? operation_.b_scales : operation_.a_scales) + scale_column(scale_row);
      scales = cta_.cells[scale_lane(scale_row, of_b ? 0 : scale_row / 32)][column];
      scales >>= 8 * instruction_.scale_id(of_b);
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      values[k] = decode<kKind>(units[2 * k / kDepth], instruction_.type(of_b), k % (kDepth / 2));
      if constexpr (kKind == Kind::mxf4nvf4) {
        values[k] *= small_floats::UE4M3::decode(scales >> k / 16 * 8 & 0xFF);
      } else if constexpr (kKind == Kind::mxf4 || kKind == Kind::mxf8f6f4) {
        values[k] *= small_floats::UE8M0::decode(scales >> k / 32 * 8 & 0xFF);
      }
    }
  }

  __device__ __forceinline__ void add(unsigned& cell, const double* a, const double* b) const {
    const unsigned old = operation_.accumulates ? cell : 0;
    double sums[2] = {};
#pragma unroll
    for (int k = 0; k < kDepth; ++k) sums[k % 2] += a[k] * b[k];
    if constexpr (kKind == Kind::i8) {
      cell = old + static_cast<int>(sums[0] + sums[1]);
    } else {
      cell = __float_as_uint(static_cast<float>(sums[0] + sums[1] + __uint_as_float(old)));
    }
  }

  const Operation operation_;
  const Instruction instruction_;
  Cta& cta_;
  const int rank_;
};

template <Kind kKind>
__device__ __noinline__ void multiply(const Operation& operation, Cta& cta, int rank) {
  Product<kKind>(operation, cta, rank).run();
}

// 32x128b.warpx4: line i of the source goes to four columns of lane i of every quarter.
__device__ inline void copy_chunk(const Operation& operation, Cta& cta, int rank) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint4 line = read_unit({operation.a}, rank, lane % 32, 0);
    unsigned* cells = &cta.cells[lane][operation.target];
    cells[0] = line.x, cells[1] = line.y, cells[2] = line.z, cells[3] = line.w;
  }
}

}  // namespace model
