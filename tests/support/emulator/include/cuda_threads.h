// CUDA's barriers, warp intrinsics, atomics and memory hints.
#pragma once

#include "cuda_types.h"

extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t) noexcept;
extern "C" void* memset(void*, int, size_t) noexcept;

[[noreturn]] inline void __trap() { emulator::fail("trap"); }
[[noreturn]] inline void __assertfail(const char* text, const char* file, unsigned line,
                                      const char*, size_t) {
  emulator::fail("%s:%u: %s", file, line, text);
}
inline long long clock64() { return emulator::nanoseconds(); }
inline size_t __cvta_generic_to_shared(const void* p) { return emulator::shared_address(p); }
inline void* __cvta_shared_to_generic(size_t a) { return emulator::shared_pointer(a, 0); }

inline void __syncthreads() { emulator::block_barrier(0, 0, false); }
inline int __syncthreads_count(int vote) { return emulator::block_barrier(0, 0, vote).ayes; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return !__syncthreads_or(!vote); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::warp_exchange(mask, nullptr, 0); }

// One host thread runs everything, so memory is sequentially consistent and fences go untested.
inline void __threadfence() { asm volatile("" ::: "memory"); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) {
  static const char never_changes = 0;
  emulator::poll(&never_changes, 1);
}

namespace emulator {

inline int lane() { return thread_rank() % 32; }

// What each lane of `mask` passed.
template <class T>
class Lanes {
 public:
  Lanes(unsigned mask, const T& own) : all_(warp_exchange(mask, &own, sizeof(T))) {
    static_assert(sizeof(T) <= Exchange::kMaxBytes);
  }
  bool has(int lane) const { return all_.present >> lane & 1; }
  // The GPU gives garbage for an absent lane, which is harmless until it is used.
  T operator[](int lane) const {
    T value;
    has(lane) ? memcpy(&value, all_.lanes[lane], sizeof(T)) : memset(&value, 0xFF, sizeof(T));
    return value;
  }

 private:
  const Exchange& all_;
};

template <class T>
T shuffle(unsigned mask, T value, int source, bool in_range) {
  return Lanes<T>(mask, value)[in_range ? source : lane()];
}

template <class T, class Combine>
T reduce(unsigned mask, T value, Combine combine) {
  const Lanes<T> lanes(mask, value);
  for (int other = 0; other < 32; ++other) {
    if (other != lane() && lanes.has(other)) value = combine(value, lanes[other]);
  }
  return value;
}

// Keeps an argument out of template deduction, so that it converts as with CUDA's overloads.
template <class T>
struct Identity {
  using Type = T;
};
template <class T>
using Like = typename Identity<T>::Type;

template <class T>
T exchange(T* address, Like<T> value) {
  const T old = *address;
  *address = value;
  return old;
}

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)), true);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane - delta, lane % width >= delta);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane + delta, lane % width + delta < width);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane ^ flip, (lane ^ flip) < (lane & -width) + width);
}

#define EMULATOR_REDUCE(name, expression)                                      \
  template <class T>                                                           \
  T __reduce_##name##_sync(unsigned mask, T value) {                           \
    return emulator::reduce(mask, value, [](T a, T b) { return expression; }); \
  }
EMULATOR_REDUCE(add, a + b)
EMULATOR_REDUCE(min, a < b ? a : b)
EMULATOR_REDUCE(max, a > b ? a : b)
EMULATOR_REDUCE(and, a& b)
EMULATOR_REDUCE(or, a | b)
EMULATOR_REDUCE(xor, a ^ b)
#undef EMULATOR_REDUCE

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return __reduce_or_sync(mask, vote ? 1u << emulator::lane() : 0u);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return !__any_sync(mask, !vote); }
template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  const emulator::Lanes<T> lanes(mask, value);
  unsigned same = 0;
  for (int lane = 0; lane < 32; ++lane)
    same |= unsigned(lanes.has(lane) && lanes[lane] == value) << lane;
  return same;
}

// An atomic may be the load of a spin loop, so it polls.
#define EMULATOR_ATOMIC(name, expression)               \
  template <class T>                                    \
  T atomic##name(T* address, emulator::Like<T> value) { \
    emulator::poll(address, sizeof(T));                 \
    [[maybe_unused]] const T old = *address;            \
    return emulator::exchange(address, expression);     \
  }
EMULATOR_ATOMIC(Add, old + value)
EMULATOR_ATOMIC(Sub, old - value)
EMULATOR_ATOMIC(Exch, value)
EMULATOR_ATOMIC(Min, old < value ? old : value)
EMULATOR_ATOMIC(Max, old > value ? old : value)
EMULATOR_ATOMIC(And, old& value)
EMULATOR_ATOMIC(Or, old | value)
EMULATOR_ATOMIC(Xor, old ^ value)
EMULATOR_ATOMIC(Inc, old >= value ? 0 : old + 1)
#undef EMULATOR_ATOMIC

template <class T>
T atomicCAS(T* address, emulator::Like<T> expected, emulator::Like<T> value) {
  emulator::poll(address, sizeof(T));
  return emulator::exchange(address, *address == expected ? value : *address);
}

#define EMULATOR_LOAD(name)  \
  template <class T>         \
  T name(const T* address) { \
    return *address;         \
  }
#define EMULATOR_STORE(name)                       \
  template <class T>                               \
  void name(T* address, emulator::Like<T> value) { \
    *address = value;                              \
  }
EMULATOR_LOAD(__ldg)
EMULATOR_LOAD(__ldca)
EMULATOR_LOAD(__ldcg)
EMULATOR_LOAD(__ldcs)
EMULATOR_LOAD(__ldlu)
EMULATOR_STORE(__stwb)
EMULATOR_STORE(__stcg)
EMULATOR_STORE(__stcs)
EMULATOR_STORE(__stwt)
#undef EMULATOR_LOAD
#undef EMULATOR_STORE

template <class T>
T __ldcv(const T* address) {
  emulator::poll(address, sizeof(T));
  return *address;
}
