#pragma once

#include "hardware.h"

namespace gemm::ptx {

inline void prefetch_to_l2(const void*) {}

template <class Word>
void copy_async(void* shared, const void* global, int bytes) {
  const unsigned address = emulator::shared_address(shared);
  if ((address | reinterpret_cast<size_t>(global)) % sizeof(Word)) {
    emulator::fail("cp.async from %p to 0x%x is misaligned", global, address);
  }
  if (bytes < 0 || bytes > sizeof(Word)) emulator::fail("cp.async cannot copy %d bytes", bytes);
  memset(emulator::shared_pointer(address, sizeof(Word)), 0xFF, sizeof(Word));
  emulator::add_to_group(emulator::Engine::copy, [=] {
    memset(shared, 0, sizeof(Word));
    memcpy(shared, global, bytes);
  });
}

inline void copy_16_async(void* shared, const void* global, int bytes) {
  copy_async<uint4>(shared, global, bytes);
}

inline void copy_16_async_if(bool wanted, void* shared, const void* global) {
  if (wanted) copy_async<uint4>(shared, global, 16);
}

inline void copy_4_async(void* shared, const void* global) {
  copy_async<unsigned>(shared, global, 4);
}

inline void commit_copies() { emulator::commit_group(emulator::Engine::copy); }

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_groups(emulator::Engine::copy, kPending);
}

inline void arrive_after_copies(unsigned long long* barrier) {
  emulator::defer_groups(emulator::Engine::copy);
  emulator::defer([=] { emulator::mbarrier_update(emulator::shared_address(barrier), 0, 1); });
}

}  // namespace gemm::ptx
