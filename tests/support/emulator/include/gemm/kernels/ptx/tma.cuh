#pragma once

#include "gemm/kernels/params.cuh"
#include "hardware.h"

namespace gemm::ptx {

inline void prefetch_tensor_map(const TensorMap&) {}
inline void tma_prefetch(const TensorMap&, int, int) {}
inline void fence_async_proxy() {}

inline void tma_load_multicast(void* shared, const TensorMap& map, int x, int y,
                               unsigned long long* barrier, unsigned short ranks) {
  for (unsigned rank = 0; rank < 16; ++rank) {
    if (!(ranks >> rank & 1)) continue;
    emulator::tma_load(emulator::on_rank(emulator::shared_address(shared), rank), &map, x, y,
                       emulator::on_rank(emulator::shared_address(barrier), rank));
  }
}

inline void tma_load(void* shared, const TensorMap& map, int x, int y,
                     unsigned long long* barrier) {
  tma_load_multicast(shared, map, x, y, barrier, 1 << emulator::cluster_rank());
}

inline void tma_store(const TensorMap& map, int x, int y, const void* shared) {
  emulator::tma_store(&map, x, y, emulator::shared_address(shared), false);
}

inline void tma_add(const TensorMap& map, int x, int y, const void* shared) {
  emulator::tma_store(&map, x, y, emulator::shared_address(shared), true);
}

inline void commit_tma_stores() { emulator::commit_group(emulator::Engine::bulk_store); }

template <int kPending>
void wait_for_tma_reads() {
  emulator::wait_for_groups(emulator::Engine::bulk_store, kPending);
}

}  // namespace gemm::ptx
