// Hopper's GEMM: persistent and warp-specialised, with TMA loads and wgmma.
//
// Beside what params.cuh lists, Config gives:
//   kRowBytes        the bytes of A's K in one stage: 128, or 256 with quantised weights
//   kStages          the stages in the ring
//   kConsumers       the warpgroups that multiply; one more loads
//   kBoxes           each warp's buffers for TMA stores, or 0 to store from registers
//   kDeferred        the pieces of C that wait in registers; see WgmmaWriter
#pragma once

#include "gemm/kernels/wgmma_consumer.cuh"
#include "gemm/kernels/wgmma_weights.cuh"

namespace gemm {

template <class Config>
__device__ __forceinline__ void wgmma_gemm(const Params& params) {
  using Stages = WgmmaStages<Config>;
  using Consumer = typename Choose<kHasWeights<Config>, WgmmaWeightsConsumer<Config>,
                                   WgmmaConsumer<Config>>::Type;
  static_assert(sizeof(Stages) == Config::kSharedBytes);
  static_assert(!Config::kScalesAlongK || (is_fp8(Config::kB) && Stages::kTileK == kScaleBlock));
  // The loaders hand most of their registers over: an SM has 512 for each lane of a warpgroup.
  constexpr int kLoaderRegisters = Config::kConsumers == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = (512 - kLoaderRegisters) / Config::kConsumers / 8 * 8;

  Stages& shared = *reinterpret_cast<Stages*>(dynamic_shared_memory());
  const Schedule& schedule = params.schedule;
  const int sharers = schedule.cluster_m * schedule.cluster_n;
  // The shuffle shows the compiler that the index is the same across the warp.
  const int warp = __shfl_sync(0xFFFFFFFFu, static_cast<int>(threadIdx.x / 32), 0);
  const int lane = threadIdx.x % 32;

  if (warp == 0 && ptx::elect_one()) {
    for (int plane = 0; plane < Config::kPlanes; ++plane) {
      ptx::prefetch_tensor_map(params.a_maps[plane]);
      ptx::prefetch_tensor_map(params.b_maps[plane]);
    }
    if constexpr (Config::kValuesPerMicroscale > 0) ptx::prefetch_tensor_map(params.b_maps[1]);
    if constexpr (Config::kBoxes > 0 || Config::kDigits) ptx::prefetch_tensor_map(params.c_map);
  } else if (warp == 1 && lane < Config::kStages) {
    ptx::initialize_barrier(&shared.full[lane], Stages::kHoldsScales ? 1 + 2 * 32 : 1);
    ptx::initialize_barrier(&shared.empty[lane], Stages::kConsumerWarps * sharers);
    ptx::fence_barrier_initialization();
  }
  __syncwarp();
  if (sharers > 1) {
    ptx::cluster_sync();
  } else {
    __syncthreads();
  }
  // Up to here the kernel may run while the previous one finishes, and from here the next one may
  // start. The first warp has more to prepare, and waits in load_operands.
  if (!params.overlap && warp != 0) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
  }

  // No CTA may exit while another can still signal it or read its sums.
  const auto leave = [&] {
    if (sharers > 1 || schedule.splits > 1) ptx::cluster_sync();
    // Whatever waits for this kernel then also waits for the one it ran beside.
    if (params.overlap) ptx::wait_for_previous_kernel();
  };
  if (warp < 4) {
    if constexpr (Config::kConsumers > 1) ptx::shrink_registers<kLoaderRegisters>();
    if (warp == 0 && ptx::elect_one()) load_operands(params, shared);
    if constexpr (Stages::kHoldsScales) {
      if (warp == 1) load_scales<Config, true>(params, shared, lane);
      if (warp == 2) load_scales<Config, false>(params, shared, lane);
    }
    if (warp == 3) Epilogue<Config>::clear_rest(params.product, lane);
    __syncwarp();
    if (schedule.splits > 1) let_splits_gather();
    leave();
  } else {
    if constexpr (Config::kConsumers > 1) ptx::grow_registers<kConsumerRegisters>();
    Consumer(params, shared, warp - 4, lane).run();
    __syncwarp();
    leave();
  }
}

}  // namespace gemm
