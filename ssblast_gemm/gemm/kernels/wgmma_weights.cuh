// The warpgroups of the Hopper kernel that multiply quantised weights: see weights.cuh.
#pragma once

#include "gemm/kernels/wgmma_reader.cuh"

namespace gemm {

// Each of two warpgroups owns 64 columns of the tile, and all of its rows.
template <class Config>
class WgmmaWeightsConsumer {
 public:
  // `warp` counts from the first consumer warp.
  __device__ WgmmaWeightsConsumer(const Params& params, WgmmaStages<Config>& shared, int warp,
                                  int lane)
      : params_(params),
        shared_(shared),
        warp_(warp),
        lane_(lane),
        reader_(params.schedule, shared, lane),
        decoder_(params.product, warp, lane) {}

  __device__ __forceinline__ void run() {
    WgmmaScheduler<Config> scheduler(params_.product, params_.schedule);
    Epilogue<Config> epilogue(params_.product);
    for (Tile tile; scheduler.next(tile);) {
      epilogue.move_to(tile);
      float sums[kSums] = {};
      if constexpr (Decoder::kPromotes) {
        multiply_and_promote(sums, tile, scheduler.first_step, scheduler.end_step);
      } else {
        multiply(sums, tile, scheduler.first_step, scheduler.end_step);
      }
      if constexpr (kSplittable<Config>) {
        const int split = scheduler.split, splits = params_.schedule.splits;
        if (splits > 1 && !gather_splits<Config>(sums, shared_.stages, warp_, lane_, split, splits))
          continue;
      }
      decoder_.store(epilogue, sums, tile);
    }
  }

 private:
  using Decoder = WeightDecoder<Config>;
  using Fragments = typename Decoder::Fragments;
  using Scales = typename Decoder::Scales;
  static constexpr int kSums = Decoder::kSums;
  static_assert(Config::kTileN == 128 && Config::kConsumers == 2);

  __device__ __forceinline__ Scales wait_for_stage(const Tile& tile, int step) const {
    reader_.wait();
    return decoder_.scales_of(shared_.stages[reader_.stage()].b, tile, step);
  }

  // Decodes a span of the current stage, and starts sums (+)= its product.
  __device__ __forceinline__ void issue(float (&sums)[kSums], Fragments& fragments,
                                        const Scales& scales, int span, bool accumulate) const {
    auto& stage = shared_.stages[reader_.stage()];
    decoder_.decode(fragments, stage.b, scales, span);
#pragma unroll
    for (int i = 0; i < Decoder::kSlices; ++i) pin(fragments[i]);
    ptx::wgmma_fence();
    const unsigned start = descriptor_start(stage.a);
#pragma unroll
    for (int i = 0; i < Decoder::kSlices; ++i) {
      const int slice = span * Decoder::kSlices + i;
      const unsigned offset = slice / 4 * sizeof stage.a[0] / 16 + slice % 4 * kSliceStride<false>;
      ptx::wgmma<Config::kTileM, Config::kA>(
          sums, fragments[i], wgmma_descriptor<false>(start + offset), accumulate || i > 0);
    }
    ptx::wgmma_commit();
  }

  // Each span has its own registers, so it is decoded while the one before is multiplied.
  __device__ __forceinline__ void multiply(float (&sums)[kSums], const Tile& tile, int first_step,
                                           int end_step) {
    Fragments fragments[Decoder::kSpans];
    int previous_stage = 0;
    pin(sums);
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step, reader_.advance()) {
      const Scales scales = wait_for_stage(tile, step);
#pragma unroll
      for (int span = 0; span < Decoder::kSpans; ++span) {
        issue(sums, fragments[span], scales, span, true);
        ptx::wgmma_wait<Decoder::kSpans - 1>();
        if (span == 0 && step > first_step) reader_.release(previous_stage);
      }
      previous_stage = reader_.stage();
    }
    ptx::wgmma_wait<0>();
    pin(sums);
    reader_.release(previous_stage);
  }

  // While one warpgroup decodes or promotes, the tensor cores work for the other.
  __device__ __forceinline__ void multiply_and_promote(float (&sums)[kSums], const Tile& tile,
                                                       int first_step, int end_step) {
    Fragments fragments;
    float partial[kSums];
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step, reader_.advance()) {
      const Scales scales = wait_for_stage(tile, step);
#pragma unroll
      for (int span = 0; span < Decoder::kSpans; ++span) {
        pin(partial);
        issue(partial, fragments, scales, span, false);
        ptx::wgmma_wait<0>();
        pin(partial);
        if (span == Decoder::kSpans - 1) reader_.release(reader_.stage());
        Decoder::promote(sums, partial, scales, span);
      }
    }
  }

  const Params& params_;
  WgmmaStages<Config>& shared_;
  const int warp_, lane_;
  StageReader<Config> reader_;
  const Decoder decoder_;
};

}  // namespace gemm
