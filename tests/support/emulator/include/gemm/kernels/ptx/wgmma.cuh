#pragma once

#include "emulated_type.h"

namespace gemm::ptx {

inline void wgmma_fence() {}
inline void wgmma_commit() { emulator::commit_group(emulator::Engine::wgmma); }

// Each thread reads its own operands here, so they meet before, for one thread's wait on a barrier
// to cover all, and after, for one thread to release the operands for all.
template <int kPending>
void wgmma_wait() {
  emulator::warpgroup_barrier();
  emulator::wait_for_groups(emulator::Engine::wgmma, kPending);
  emulator::warpgroup_barrier();
}

template <class T>
void pin_register(T&) {}
template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}

template <int kN, Element kA, Element kB, bool kTransposedA, bool kTransposedB>
void wgmma(Sum<kA> (&d)[kN / 2], unsigned long long a, unsigned long long b, bool accumulate) {
  emulator::wgmma(d, kN, emulator::Described{a, emulated(kA), kTransposedA},
                  {b, emulated(kB), kTransposedB}, accumulate);
}

template <int kN, Element kElement>
void wgmma(float (&d)[kN / 2], const unsigned (&a)[4], unsigned long long b, bool accumulate) {
  emulator::wgmma(d, kN, a, {b, emulated(kElement), false}, accumulate);
}

}  // namespace gemm::ptx
