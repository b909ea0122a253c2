#include "hardware.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace emulator {
namespace {

struct Mbarrier {
  static constexpr unsigned kInitialised = 0x15;
  int64_t bytes : 22;
  uint64_t pending : 16, arrivals : 16, parity : 1, mark : 9;
};

Mbarrier& place_of(unsigned barrier) {
  if (barrier % 8) fail("mbarrier 0x%x is misaligned", barrier);
  return *reinterpret_cast<Mbarrier*>(shared_pointer(barrier, sizeof(Mbarrier)));
}

Mbarrier& mbarrier_at(unsigned barrier) {
  Mbarrier& state = place_of(barrier);
  if (state.mark != Mbarrier::kInitialised) fail("mbarrier 0x%x is not initialised", barrier);
  return state;
}

// Swizzles act on address bits: the 16-byte unit is XORed with the number of the 128-byte line.
unsigned swizzled(unsigned address, unsigned width) {
  return width ? address ^ (address >> 3 & (width - 16)) : address;
}

// Mirrored in tma.py. Sizes count elements.
struct TensorMap {
  unsigned char* address;
  uint64_t marked_large;
  int64_t columns, rows, layers, pitch, layer_stride;
  int32_t box_columns, box_rows, element_bytes, swizzle, data_type, rank;
  static constexpr int kFloat32 = 7, kTf32 = 11;

  int box_bytes() const { return box_rows * box_columns * element_bytes; }

  // Calls visit(shared, global) for each element of a box; global is null outside the tensor.
  template <class Visit>
  void for_each_element(unsigned shared, Corner at, Visit visit) const {
    unsigned char* box = shared_pointer(shared, box_bytes());
    unsigned next = shared;
    for (int64_t row = at.y; row < at.y + box_rows; ++row) {
      for (int64_t column = at.x; column < at.x + box_columns; ++column, next += element_bytes) {
        const bool inside =
            0 <= row && row < rows && 0 <= column && column < columns && 0 <= at.z && at.z < layers;
        visit(box + static_cast<int>(swizzled(next, swizzle) - shared),
              inside ? address + at.z * layer_stride + row * pitch + column * element_bytes
                     : nullptr);
      }
    }
  }
};

// Maps lie in the kernel's argument, which outlives all deferred work.
const TensorMap& checked_map(const void* opaque, unsigned shared, Corner at) {
  const TensorMap& map = *static_cast<const TensorMap*>(opaque);
  if (!map.element_bytes) fail("the tensor map was never encoded");
  if (map.rank != at.rank) fail("a map of rank %d is used with rank %d", map.rank, at.rank);
  const int64_t span = (map.layers - 1) * map.layer_stride + (map.rows - 1) * map.pitch +
                       map.columns * map.element_bytes;
  if (bool(map.marked_large) != (span >= 128 << 10)) fail("bit 85 is wrong for %ld bytes", span);
  if (shared % 128) fail("TMA box 0x%x is not aligned to 128 bytes", shared);
  if (int64_t{at.x} * map.element_bytes % 16)
    fail("TMA column %d is not a multiple of 16 bytes", at.x);
  return map;
}

void round_to_tf32(uint32_t& bits) {
  if (!std::isnan(std::bit_cast<float>(bits))) bits = (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFF;
}

float decode_float(unsigned bits, int exponent_bits, int mantissa_bits, bool has_infinity) {
  const int top = (1 << exponent_bits) - 1, unit = 1 << mantissa_bits;
  const int exponent = bits >> mantissa_bits & top, mantissa = bits & (unit - 1);
  float value =
      std::ldexp(mantissa + (exponent ? unit : 0), std::max(exponent, 1) - top / 2 - mantissa_bits);
  if (exponent == top && has_infinity) value = mantissa ? NAN : INFINITY;
  if (exponent == top && mantissa == unit - 1) value = NAN;
  return bits >> (exponent_bits + mantissa_bits) & 1 ? -value : value;
}

std::vector<float> decode_all(int exponent_bits, int mantissa_bits, bool has_infinity) {
  std::vector<float> values(2 << (exponent_bits + mantissa_bits));
  for (unsigned bits = 0; bits < values.size(); ++bits) {
    values[bits] = decode_float(bits, exponent_bits, mantissa_bits, has_infinity);
  }
  return values;
}

const std::vector<float> kF16 = decode_all(5, 10, true), kE4M3 = decode_all(4, 3, false);

int bytes_of(Type type) {
  return type == Type::tf32 ? 4 : type == Type::f16 || type == Type::bf16 ? 2 : 1;
}

// Up to 32 bytes of one operand row, decoded.
struct Row {
  float values[32];
  int count;

  Row(Type type, const void* data, int bytes) : count(bytes / bytes_of(type)) {
    for (int i = 0; i < count; ++i) {
      values[i] = decode(type, bytes_of(type) == 1   ? static_cast<const uint8_t*>(data)[i]
                               : bytes_of(type) == 2 ? static_cast<const uint16_t*>(data)[i]
                                                     : static_cast<const uint32_t*>(data)[i]);
    }
  }

  double dot(const Row& other) const {
    double sum = 0;
    for (int i = 0; i < count; ++i) sum += double{values[i]} * other.values[i];
    return sum;
  }
};

// A row of the matrix that a wgmma descriptor points to.
Row described_row(Described matrix, int row) {
  constexpr unsigned kWidths[] = {0, 128, 64, 32};
  const auto field = [&](int bit) { return unsigned(matrix.descriptor >> bit & 0x3FFF) * 16; };
  const unsigned width = kWidths[matrix.descriptor >> 62];
  alignas(4) unsigned char bytes[32];
  const auto read = [&](int first, unsigned address, int count) {
    memcpy(bytes + first, shared_pointer(on_rank(swizzled(address, width), cluster_rank()), count),
           count);
  };
  if (matrix.transposed) {
    if (width != 128 || bytes_of(matrix.type) != 2) fail("this transposed operand is not emulated");
    const unsigned start = field(0) + row / 64 * field(16) + row % 64 * 2;
    for (int k = 0; k < 16; ++k) read(2 * k, start + k / 8 * field(32) + k % 8 * 128, 2);
  } else {
    const unsigned start = field(0) + row / 8 * field(32) + row % 8 * (width ? width : 16);
    for (int half = 0; half < 2; ++half)
      read(16 * half, start + half * (width ? 16 : field(16)), 16);
  }
  return Row(matrix.type, bytes, 32);
}

void check_descriptor(Described matrix) {
  constexpr uint64_t kKnownBits = 0xC0003FFF3FFF3FFF;
  if (matrix.descriptor & ~kKnownBits) fail("descriptor %016llx has stray bits", matrix.descriptor);
}

// Adds this thread's two rows of A times its rows of B.
void multiply_rows(void* sums, int n, const Row (&a_rows)[2], Described b, bool accumulates) {
  if (!accumulates) memset(sums, 0, n / 2 * sizeof(float));
  for (int j = 0; j < n / 4; ++j) {
    const Row b_row = described_row(b, j / 2 * 8 + thread_rank() % 4 * 2 + j % 2);
    for (int half = 0; half < 2; ++half) {
      const int i = j / 2 * 4 + half * 2 + j % 2;
      if (b.type == Type::s8 || b.type == Type::u8) {
        accumulate(static_cast<int*>(sums)[i], a_rows[half].dot(b_row));
      } else {
        accumulate(static_cast<float*>(sums)[i], a_rows[half].dot(b_row));
      }
    }
  }
}

}  // namespace

void mbarrier_init(unsigned barrier, unsigned arrivals) {
  if (arrivals == 0 || arrivals > 0xFFFF) fail("an mbarrier cannot await %u arrivals", arrivals);
  place_of(barrier) = {0, arrivals, arrivals, 0, Mbarrier::kInitialised};
}

void mbarrier_update(unsigned barrier, int bytes, unsigned arrivals) {
  Mbarrier& state = mbarrier_at(barrier);
  if (arrivals > state.pending) fail("too many arrivals at mbarrier 0x%x", barrier);
  state.bytes += bytes;
  state.pending -= arrivals;
  if (state.pending || state.bytes) return;
  state.pending = state.arrivals;
  state.parity ^= 1;
  wake(&state);
}

bool mbarrier_test(unsigned barrier, unsigned parity) {
  if (barrier >> kRankShift != cluster_rank()) fail("cannot wait on another block's mbarrier");
  return mbarrier_at(barrier).parity != parity % 2;
}

void mbarrier_wait(unsigned barrier, unsigned parity) {
  while (!mbarrier_test(barrier, parity)) sleep_on(&place_of(barrier), "an mbarrier");
}

void tma_load(unsigned shared, const void* opaque, Corner at, unsigned barrier) {
  const TensorMap& map = checked_map(opaque, shared, at);
  // From now on the old contents may be gone.
  memset(shared_pointer(shared, map.box_bytes()), 0xFF, map.box_bytes());
  defer([=, &map] {
    map.for_each_element(shared, at, [&](void* to, const void* from) {
      from ? memcpy(to, from, map.element_bytes) : memset(to, 0, map.element_bytes);
      if (map.data_type == map.kTf32) round_to_tf32(*static_cast<uint32_t*>(to));
    });
    mbarrier_update(barrier, -map.box_bytes(), 0);
  });
}

void tma_store(const void* opaque, Corner at, unsigned shared, bool add) {
  const TensorMap& map = checked_map(opaque, shared, at);
  if (add && map.element_bytes != 4) fail("only 32-bit TMA reductions are emulated");
  add_to_group(Engine::bulk_store, [=, &map] {
    map.for_each_element(shared, at, [&](const void* from, void* to) {
      if (!to) return;
      if (!add) {
        memcpy(to, from, map.element_bytes);
      } else if (map.data_type == map.kFloat32) {
        *static_cast<float*>(to) += *static_cast<const float*>(from);
      } else {
        *static_cast<unsigned*>(to) += *static_cast<const unsigned*>(from);
      }
    });
  });
}

float decode(Type type, unsigned bits) {
  switch (type) {
    case Type::f16:
      return kF16[bits & 0xFFFF];
    case Type::bf16:
      return std::bit_cast<float>(bits << 16);
    case Type::tf32:
      return std::bit_cast<float>(bits & 0xFFFFE000);
    case Type::s8:
      return static_cast<int8_t>(bits);
    case Type::u8:
      return static_cast<uint8_t>(bits);
    case Type::e4m3:
      return kE4M3[bits & 0xFF];
    case Type::e5m2:
      return kF16[bits << 8 & 0xFFFF];
  }
  fail("unknown element type");
}

unsigned short round_to_16_bits(Type type, float value) {
  if (std::isnan(value)) return 0x7FFF;
  if (type == Type::f16) return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  const unsigned bits = std::bit_cast<unsigned>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

double dot(Type a_type, const void* a, Type b_type, const void* b, int bytes) {
  return Row(a_type, a, bytes).dot(Row(b_type, b, bytes));
}

void wgmma(void* sums, int n, Described a, Described b, bool accumulates) {
  check_descriptor(a);
  check_descriptor(b);
  add_to_group(Engine::wgmma, [=] {
    const int row = thread_rank() % 128 / 32 * 16 + thread_rank() % 32 / 4;
    multiply_rows(sums, n, {described_row(a, row), described_row(a, row + 8)}, b, accumulates);
  });
}

void wgmma(void* sums, int n, const unsigned (&a)[4], Described b, bool accumulates) {
  check_descriptor(b);
  const Exchange& all = warp_exchange(~0u, a, sizeof a);
  struct {
    unsigned words[2][8];
  } rows;
  for (int word = 0; word < 8; ++word) {
    const auto* theirs = all.lanes[thread_rank() % 32 / 4 * 4 + word % 4];
    for (int half = 0; half < 2; ++half) {
      memcpy(&rows.words[half][word], theirs + 4 * (word / 4 * 2 + half), 4);
    }
  }
  add_to_group(Engine::wgmma, [=, &a] {
    for (int i = 0; i < 4; ++i) {
      if (a[i] != rows.words[i % 2][i / 2 * 4 + thread_rank() % 4]) {
        fail("the registers of a wgmma changed while it ran");
      }
    }
    const Row a_rows[] = {{b.type, rows.words[0], 32}, {b.type, rows.words[1], 32}};
    multiply_rows(sums, n, a_rows, b, accumulates);
  });
}

}  // namespace emulator
