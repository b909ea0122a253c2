// Blackwell's GEMM: persistent and warp-specialised, with TMA loads and sums in tensor memory.
//
// A CTA's tile is 128 rows by 32 to 256 columns. Beside what params.cuh lists, Config gives:
//   kCtas            1, or 2 for a pair in a cluster, whose tiles lie one above the other
//   kStages          the stages in the ring
//   kBoxes           1 to store C by TMA, 0 to store from registers
#pragma once

#include "gemm/kernels/tcgen05_main_loop.cuh"
#include "gemm/kernels/tcgen05_writer.cuh"

namespace gemm {

template <class Config>
__device__ __forceinline__ void tcgen05_gemm(const Params& params) {
  using namespace tcgen05;
  using G = Geometry<Config>;
  static_assert(sizeof(Stages<Config>) == Config::kSharedBytes);
  static_assert(!Config::kScalesAlongK || G::kTileK == kScaleBlock);
  constexpr int kCtas = Config::kCtas;
  constexpr int kLoadWarp = 0, kMultiplyWarp = 1, kAllocateWarp = 2, kClearWarp = 3,
                kFirstWriterWarp = 4;

  auto& shared = *reinterpret_cast<Stages<Config>*>(dynamic_shared_memory());
  // The shuffle shows the compiler that the index is the same across the warp.
  const int warp = __shfl_sync(0xFFFFFFFFu, static_cast<int>(threadIdx.x / 32), 0);
  const bool leads = blockIdx.x % kCtas == 0;
  const bool is_split = kSplittable<Config> && params.schedule.splits > 1;
  const auto synchronize = [](bool whole_cluster) {
    __syncwarp();
    fence_before_signal();
    whole_cluster ? ptx::cluster_sync() : __syncthreads();
    fence_after_wait();
  };

  // A pair allocates together, so both must have started.
  if constexpr (kCtas == 2) ptx::cluster_sync();
  if (warp == kLoadWarp && ptx::elect_one()) {
    for (int i = 0; i < (G::kMicroscaled ? 2 : Config::kPlanes); ++i) {
      ptx::prefetch_tensor_map(params.a_maps[i]);
      ptx::prefetch_tensor_map(params.b_maps[i]);
    }
  } else if (warp == kMultiplyWarp && ptx::elect_one()) {
    for (int i = 0; i < Config::kStages; ++i) {
      ptx::initialize_barrier(&shared.full[i], leads ? kCtas : 1);
      ptx::initialize_barrier(&shared.empty[i], 1);
    }
    for (int i = 0; i < G::kAccumulators; ++i) {
      ptx::initialize_barrier(&shared.summed[i], 1);
      ptx::initialize_barrier(&shared.drained[i], kCtas * kWriterWarps);
    }
    ptx::fence_barrier_initialization();
  } else if (warp == kAllocateWarp) {
    allocate<kCtas>(&shared.tensor_memory, kTensorColumns);
  }
  synchronize(kCtas == 2);
  // Up to here the kernel may run while the previous one finishes; from here the next may start.
  if (!params.overlap) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
  }

  if (warp < kFirstWriterWarp) {
    shrink_registers<56>();
    if (warp == kLoadWarp && ptx::elect_one()) {
      MainLoop<Config>(params, shared).load();
    } else if (warp == kMultiplyWarp && ptx::elect_one()) {
      MainLoop<Config> loop(params, shared);
      leads ? loop.multiply() : loop.relay();
    } else if (warp == kClearWarp) {
      Epilogue<Config>::clear_rest(params.product, threadIdx.x % 32);
    }
    if (is_split) {
      __syncwarp();
      let_splits_gather();
    }
  } else {
    grow_registers<224>();
    Writer<Config>(params, shared, warp - kFirstWriterWarp, threadIdx.x % 32).run();
  }

  // No CTA may exit while another can still signal it or read its sums.
  synchronize(kCtas == 2 || is_split);
  if (warp == kAllocateWarp) deallocate<kCtas>(shared.tensor_memory, kTensorColumns);
  // Whatever waits for this kernel then also waits for the one it ran beside.
  if (params.overlap) ptx::wait_for_previous_kernel();
}

}  // namespace gemm
