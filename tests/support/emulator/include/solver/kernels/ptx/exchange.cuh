#pragma once

#include "gemm/kernels/ptx/cluster.cuh"

namespace solver::ptx {

inline void meet() { emulator::block_barrier(1, 0, false); }

inline void send_to_cta(float4* place, float4 value, unsigned long long* barrier, unsigned rank) {
  const unsigned target = emulator::on_rank(emulator::shared_address(place), rank);
  const unsigned counter = emulator::on_rank(emulator::shared_address(barrier), rank);
  if (target % 16) emulator::fail("st.async to 0x%x is misaligned", target);
  // From now on the old contents may be gone.
  memset(emulator::shared_pointer(target, 16), 0xFF, 16);
  emulator::defer([=] {
    memcpy(emulator::shared_pointer(target, 16), &value, 16);
    emulator::mbarrier_update(counter, -16, 0);
  });
}

inline unsigned poll(const unsigned* place) { return __ldcv(place); }
inline void publish(unsigned* place, unsigned value) { *place = value; }
inline void prefetch(const void* place) { *static_cast<const volatile char*>(place); }

}  // namespace solver::ptx
