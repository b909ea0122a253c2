// The warpgroups of the Hopper kernel that multiply the stages.
#pragma once

#include "gemm/kernels/wgmma_reader.cuh"
#include "gemm/kernels/wgmma_writer.cuh"

namespace gemm {

// A warpgroup owns kSlabs slabs of the tile, each 64 rows by its full width.
template <class Config>
class WgmmaConsumer {
 public:
  static constexpr int kSlabs = Config::kTileM / 64 / Config::kConsumers;
  static constexpr int kSums = Config::kTileN / 2;  // In each slab, for each thread.

  // `warp` counts from the first consumer warp.
  __device__ WgmmaConsumer(const Params& params, WgmmaStages<Config>& shared, int warp, int lane)
      : params_(params),
        shared_(shared),
        warp_(warp),
        lane_(lane),
        reader_(params.schedule, shared, lane),
        a_start_(descriptor_start(shared.stages[0].a[0].rows[slab_row(0)])),
        b_start_(descriptor_start(shared.stages[0].b[0].rows)),
        writer_(params, shared, warp, lane, warp_row(0)) {}

  __device__ __forceinline__ void run() {
    WgmmaScheduler<Config> scheduler(params_.product, params_.schedule);
    const int steps = scheduler.end_step - scheduler.first_step;
    for (Tile tile; scheduler.next(tile);) {
      if (Config::kStacking == Stacking::groups && tile.row + slab_row(0) >= tile.end_row) {
        pass(steps);
        continue;
      }
      writer_.prefetch(tile, lane_);
      if constexpr (Config::kDigits) {
        long long sums[kSlabs][kSums];
        multiply_digits(sums, steps);
        writer_.write(sums, tile);
      } else {
        Accumulator sums[kSlabs][kSums] = {};
        if constexpr (kPromotes) {
          multiply_and_promote(sums, steps);
        } else {
          multiply<true>(sums, steps);
        }
        if constexpr (kSplittable<Config>) {
          const int split = scheduler.split, splits = params_.schedule.splits;
          if (splits > 1 &&
              !gather_splits<Config>(sums[0], shared_.stages, warp_, lane_, split, splits))
            continue;
        }
        writer_.write(sums, tile);
      }
    }
    writer_.finish();
  }

 private:
  using Accumulator = Sum<Config::kA>;
  static constexpr bool kTransposedA = Config::kTransposedA, kTransposedB = Config::kTransposedB;
  // The tensor cores truncate their sums, to about 14 bits for fp8. Where that would cost more
  // than the operands' own rounding, each stage starts from zero and is added up in float32.
  static constexpr bool kPromotes = is_fp8(Config::kA) || Config::kPlanes == 2;
  // Two warpgroups hide each other's promotion with no time to spare, so they wait for the next
  // stage while their last product runs. A third warpgroup leaves slack.
  static constexpr bool kWaitsEarly = Config::kConsumers <= 2;

  __device__ int slab_row(int slab) const { return (warp_ / 4 * kSlabs + slab) * 64; }
  __device__ int warp_row(int slab) const { return slab_row(slab) + warp_ % 4 * 16; }

  // Starts sums (+)= one plane of the slab's A times one plane of B, over the current stage.
  __device__ __forceinline__ void issue(Accumulator (&sums)[kSums], int slab, int a_plane,
                                        int b_plane, bool accumulate) const {
    const unsigned a = a_start_ + (a_plane * Config::kTileM + slab * 64) * 128 / 16;
    const unsigned b = b_start_ + b_plane * Config::kTileN * 128 / 16;
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      ptx::wgmma<Config::kTileN, Config::kA, Config::kB, kTransposedA, kTransposedB>(
          sums, wgmma_descriptor<kTransposedA>(a + slice * kSliceStride<kTransposedA>),
          wgmma_descriptor<kTransposedB>(b + slice * kSliceStride<kTransposedB>),
          accumulate || slice > 0);
    }
  }

  // The starts move by addition. The compiler would put a product off until the next wgmma needs
  // it.
  __device__ void advance() {
    constexpr int kStride = sizeof shared_.stages[0] / 16;
    reader_.advance();
    const int move = reader_.stage() > 0 ? kStride : (1 - Config::kStages) * kStride;
    a_start_ += move;
    b_start_ += move;
  }

  // Lets a tile go by whose rows, for this warpgroup, all lie past the end of their group.
  __device__ __forceinline__ void pass(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, advance()) {
      reader_.wait();
      __syncwarp();
      reader_.release(reader_.stage());
    }
  }

  // Adds the next `steps` stages. With kWrites, the last tile's deferred pieces leave meanwhile,
  // `lead` steps sooner than evenly spread.
  template <bool kWrites>
  __device__ __forceinline__ void multiply(Accumulator (&sums)[kSlabs][kSums], int steps,
                                           int lead = 0) {
    int previous_stage = 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) pin(sums[slab]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, advance()) {
      reader_.wait();
      ptx::wgmma_fence();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) issue(sums[slab], slab, 0, 0, true);
      ptx::wgmma_commit();
      // One stage stays in flight, so the tensor cores never wait for this thread.
      ptx::wgmma_wait<1>();
      if (step > 0) reader_.release(previous_stage);
      previous_stage = reader_.stage();
      if constexpr (kWrites) writer_.continue_at(step + lead, steps);
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) pin(sums[slab]);
    reader_.release(previous_stage);
  }

  // `steps` are those of one pair of planes. While one warpgroup shifts, another multiplies.
  __device__ __forceinline__ void multiply_digits(long long (&whole)[kSlabs][kSums], int steps) {
    int sums[kSlabs][kSums];
    LowBytes<kSlabs, kSums> low;
    low.start(sums, params_.digits);
    // The least diagonal needs no low bytes yet, so the last tile's deferred pieces have their
    // registers. A piece waits for C, and so the warpgroups take turns.
    const int first_steps = params_.digits * steps;
    const int lead = warp_ / 4 * writer_.steps_between_pieces(first_steps) / Config::kConsumers;
    multiply<true>(sums, first_steps, lead);
    writer_.catch_up();
#pragma unroll 1
    for (int pairs = params_.digits - 1; pairs > 0; --pairs) {
      low.shift(sums);
      multiply<false>(sums, pairs * steps);
    }
    low.join(whole, sums);
  }

  // While one warpgroup promotes, the tensor cores work for another.
  __device__ __forceinline__ void multiply_and_promote(float (&sums)[kSlabs][kSums], int steps) {
    float partial[kSums];
    if constexpr (kWaitsEarly) reader_.wait();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if constexpr (!kWaitsEarly) reader_.wait();
      const int stage = reader_.stage();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        pin(partial);
        ptx::wgmma_fence();
        if constexpr (Config::kPlanes == 2) {
          // The small products come first, while the sum is still small enough to hold them.
          issue(partial, slab, 1, 0, false);
          issue(partial, slab, 0, 1, true);
        }
        issue(partial, slab, 0, 0, Config::kPlanes == 2);
        ptx::wgmma_commit();
        if (slab == 0) writer_.continue_at(step, steps);
        if (slab == kSlabs - 1) {
          advance();
          if (kWaitsEarly && step + 1 < steps) reader_.wait();
        }
        if constexpr (Config::kScalesAlongK) {
          promote_scaled(sums[slab], partial, slab, stage);
        } else {
          ptx::wgmma_wait<0>();
          pin(partial);
          if (slab == kSlabs - 1) reader_.release(stage);
#pragma unroll
          for (int i = 0; i < kSums; ++i) sums[slab][i] += partial[i];
        }
      }
    }
  }

  // Waits for `partial`, adds it with the stage's scales, and releases the stage after its last
  // use.
  __device__ __forceinline__ void promote_scaled(float (&sums)[kSums], float (&partial)[kSums],
                                                 int slab, int stage) const {
    // As many of B's scales as there are registers for are read while the product is under way.
    constexpr int kGroups = kSums / 8;
    constexpr int kEarly = kSlabs * kSums <= 64 && Config::kConsumers <= 2 ? kGroups : 1;
    const auto& scales = shared_.scales[stage];
    const float* a = scales.a + warp_row(slab) + MmaLayout::first_row(lane_);
    const float4* b = reinterpret_cast<const float4*>(scales.b) + lane_ % 4;
    const float row_scales[2] = {a[0], a[8]};
    float4 early[kEarly];
#pragma unroll
    for (int group = 0; group < kEarly; ++group) early[group] = b[4 * group];
    ptx::wgmma_wait<0>();
    pin(partial);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float4 four = group < kEarly ? early[group % kEarly] : b[4 * group];
      const float column_scales[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale = row_scales[i / 2 % 2] * column_scales[i / 4 * 2 + i % 2];
        sums[8 * group + i] = fmaf(partial[8 * group + i], scale, sums[8 * group + i]);
      }
    }
    if (slab == kSlabs - 1) {
      __syncwarp();
      reader_.release(stage);
    }
  }

  const Params& params_;
  WgmmaStages<Config>& shared_;
  const int warp_, lane_;
  StageReader<Config> reader_;
  // Of this warpgroup's operands in the current stage.
  unsigned a_start_, b_start_;
  WgmmaWriter<Config> writer_;
};

}  // namespace gemm
