// The units that the PTX wrappers drive: mbarriers, TMA, tensor cores and format conversion.
// All shared memory is named by its 32-bit address.
#pragma once

#include "emulator.h"

namespace emulator {

void mbarrier_init(unsigned barrier, unsigned arrivals);
// Adds to the bytes that the phase still expects, then arrives `arrivals` times.
void mbarrier_update(unsigned barrier, int bytes, unsigned arrivals);
bool mbarrier_test(unsigned barrier, unsigned parity);
void mbarrier_wait(unsigned barrier, unsigned parity);

inline unsigned on_rank(unsigned address, unsigned rank) {
  return rank << kRankShift | address % (1u << kRankShift);
}

struct Corner {
  int x, y, z, rank;
};
// `map` holds what tma.py encodes.
void tma_load(unsigned shared, const void* map, Corner at, unsigned barrier);
void tma_store(const void* map, Corner at, unsigned shared, bool add);

enum class Type { f16, bf16, tf32, s8, u8, e4m3, e5m2 };
float decode(Type type, unsigned bits);
// To f16 or bf16; nearest, ties to even.
unsigned short round_to_16_bits(Type type, float value);

// The sum of products over two rows of `bytes` bytes. It is exact for all but extreme inputs, so it
// does not show a tensor core's truncation.
double dot(Type a_type, const void* a, Type b_type, const void* b, int bytes);

inline void accumulate(float& sum, double term) { sum = static_cast<float>(sum + term); }
inline void accumulate(int& sum, double term) {
  sum += static_cast<unsigned>(static_cast<int>(term));
}

// An operand of wgmma in shared memory.
struct Described {
  unsigned long long descriptor;
  Type type;
  bool transposed;
};

// The running thread's part of an m64 x n wgmma: n / 2 sums, of int if the types are integers.
void wgmma(void* sums, int n, Described a, Described b, bool accumulates);
// The same with A in registers, which must keep their values until the product is done.
void wgmma(void* sums, int n, const unsigned (&a)[4], Described b, bool accumulates);

}  // namespace emulator
