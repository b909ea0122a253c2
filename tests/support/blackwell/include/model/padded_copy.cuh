// TMA's 16U4_ALIGN16B and 16U6_ALIGN16B loads, which Hopper lacks, done by the calling thread.
#pragma once

#include "model/tensor_memory.cuh"

namespace model {

// What tests.support.blackwell puts in place of such a tensor map. A box is 128 values wide and
// swizzled.
struct PaddedMap {
  const unsigned char* address;
  long long pitch, layer_stride;
  int columns, rows, box_rows, bits;
};

__device__ inline void complete_bytes(unsigned long long* barrier, int bytes) {
  const unsigned address = gemm::ptx::shared_address(barrier);
#ifdef SSBLAST_EMULATOR
  emulator::mbarrier_update(address, -bytes, 0);
#else
  __threadfence();
  asm volatile("mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address),
               "r"(bytes)
               : "memory");
#endif
}

__device__ __noinline__ inline void padded_copy(unsigned char* box, const PaddedMap map, int x,
                                                int y, int z, unsigned long long* barrier) {
  MODEL_REQUIRE(gemm::ptx::shared_address(box) % 1024 == 0 && x % 128 == 0, "misaligned box");
  const int unit_bytes = 2 * map.bits;
  for (int row = 0; row < map.box_rows; ++row) {
    for (int unit = 0; unit < 8; ++unit) {
      const int column = x + 16 * unit;
      const bool inside = y + row < map.rows && column < map.columns;
      const auto* from = reinterpret_cast<const unsigned*>(
          map.address + z * map.layer_stride + (y + row) * map.pitch + column * map.bits / 8);
      auto* to = reinterpret_cast<unsigned*>(box + 128 * row + 16 * (unit ^ row % 8));
      for (int i = 0; i < 4; ++i) to[i] = 4 * i >= unit_bytes ? kGarbage : inside ? from[i] : 0;
    }
  }
  complete_bytes(barrier, map.box_rows * 8 * unit_bytes);
}

}  // namespace model
