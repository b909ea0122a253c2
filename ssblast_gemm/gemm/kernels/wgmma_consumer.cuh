// The warpgroups of the Hopper kernel that multiply the stages.
#pragma once

#include "gemm/kernels/ptx/wgmma.cuh"
#include "gemm/kernels/wgmma_producer.cuh"
#include "gemm/kernels/wgmma_writer.cuh"

namespace gemm {

// A warpgroup owns kSlabs slabs of the tile, each 64 rows by its full width.
template <class Config>
class WgmmaConsumer {
 public:
  static constexpr int kSlabs = Config::kTileM / 64 / Config::kConsumers;
  static constexpr int kSums = Config::kTileN / 2;  // In each slab, for each thread.
  // Wider tiles have no registers to spare for gathering another CTA's sums.
  static constexpr bool kSplittable = Config::kTileM * Config::kTileN <= 128 * 128;

  // `warp` counts from the first consumer warp.
  __device__ WgmmaConsumer(const Params& params, WgmmaStages<Config>& shared, int warp, int lane)
      : params_(params),
        shared_(shared),
        warp_(warp),
        lane_(lane),
        signals_(lane < params.schedule.cluster_m * params.schedule.cluster_n),
        // A cluster shares either its loads or its K, never both.
        signalled_rank_(lane + blockIdx.x % params.schedule.splits),
        a_start_(descriptor_start(shared.stages[0].a[0].rows[slab_row(0)])),
        b_start_(descriptor_start(shared.stages[0].b[0].rows)),
        writer_(params, shared, warp, lane, warp_row(0)) {}

  __device__ __forceinline__ void run() {
    WgmmaScheduler<Config> scheduler(params_.product, params_.schedule);
    const int steps = scheduler.end_step - scheduler.first_step;
    for (Tile tile; scheduler.next(tile);) {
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
        if constexpr (kSplittable) {
          if (params_.schedule.splits > 1 && !gather_splits(sums[0], scheduler.split)) continue;
        }
        writer_.write(sums, tile);
      }
    }
    writer_.finish();
  }

 private:
  using Accumulator = Sum<Config::kA>;
  static constexpr int kRowBytes = Config::kRowBytes;
  // The tensor cores truncate their sums, to about 14 bits for fp8. Where that would cost more
  // than the operands' own rounding, each stage starts from zero and is added up in float32.
  static constexpr bool kPromotes = is_fp8(Config::kA) || Config::kPlanes == 2;
  // Two warpgroups hide each other's promotion with no time to spare, so they wait for the next
  // stage while their last product runs. A third warpgroup leaves slack.
  static constexpr bool kWaitsEarly = Config::kConsumers <= 2;

  __device__ int slab_row(int slab) const { return (warp_ / 4 * kSlabs + slab) * 64; }
  __device__ int warp_row(int slab) const { return slab_row(slab) + warp_ % 4 * 16; }

  __device__ static void pin(Accumulator (&sums)[kSums]) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) ptx::pin_register(sums[i]);
  }

  // Starts sums (+)= one plane of the slab's A times one plane of B, over the current stage.
  __device__ __forceinline__ void issue(Accumulator (&sums)[kSums], int slab, int a_plane,
                                        int b_plane, bool accumulate) const {
    const unsigned a = a_start_ + (a_plane * Config::kTileM + slab * 64) * kRowBytes / 16;
    const unsigned b = b_start_ + b_plane * Config::kTileN * kRowBytes / 16;
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += 32) {
      ptx::wgmma<Config::kTileN, Config::kA, Config::kB>(
          sums, wgmma_descriptor<kRowBytes>(a + byte / 16),
          wgmma_descriptor<kRowBytes>(b + byte / 16), accumulate || byte > 0);
    }
  }

  __device__ void wait_for_stage() const {
    ptx::wait_for_phase(&shared_.full[ring_.stage], ring_.phase);
  }

  // The starts move by addition. The compiler would put a product off until the next wgmma needs
  // it.
  __device__ void advance() {
    constexpr int kStride = sizeof shared_.stages[0] / 16;
    ring_.advance();
    const int move = ring_.stage > 0 ? kStride : (1 - Config::kStages) * kStride;
    a_start_ += move;
    b_start_ += move;
  }

  // Tells every CTA that loads into this one's stages that this warp is done with `stage`.
  __device__ void release(int stage) const {
    if (signals_) ptx::arrive_in_cta(&shared_.empty[stage], signalled_rank_);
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
      wait_for_stage();
      ptx::wgmma_fence();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) issue(sums[slab], slab, 0, 0, true);
      ptx::wgmma_commit();
      // One stage stays in flight, so the tensor cores never wait for this thread.
      ptx::wgmma_wait<1>();
      if (step > 0) release(previous_stage);
      previous_stage = ring_.stage;
      if constexpr (kWrites) writer_.continue_at(step + lead, steps);
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) pin(sums[slab]);
    release(previous_stage);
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
    if constexpr (kWaitsEarly) wait_for_stage();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if constexpr (!kWaitsEarly) wait_for_stage();
      const int stage = ring_.stage;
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
          if (kWaitsEarly && step + 1 < steps) wait_for_stage();
        }
        if constexpr (Config::kScalesAlongK) {
          promote_scaled(sums[slab], partial, slab, stage);
        } else {
          ptx::wgmma_wait<0>();
          pin(partial);
          if (slab == kSlabs - 1) release(stage);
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
      release(stage);
    }
  }

  // Adds up the cluster's splits of K in a fixed order. Each warp's rows are finished by one CTA;
  // returns whether it is this one. The cluster has no other tile, so the stages are free to use.
  __device__ __forceinline__ bool gather_splits(Accumulator (&sums)[kSums], int split) const {
    using Four = Run<is_integer(Config::kA) ? Element::s32 : Element::f32, 4>;
    static_assert(sizeof shared_.stages >= Config::kTileM * Config::kTileN * sizeof(Accumulator));
    Four* slots = reinterpret_cast<Four*>(shared_.stages) + warp_ * kSums * 8 + lane_;
    const int splits = params_.schedule.splits;
    const bool finishes = warp_ % splits == split;
    ptx::cluster_sync();
    if (!finishes) {
#pragma unroll
      for (int i = 0; i < kSums; i += 4) slots[8 * i] = Four::rounded_from(sums + i);
    }
    ptx::cluster_sync();
    for (int peer = 0; finishes && peer < splits; ++peer) {
      if (peer == split) continue;
      const Four* theirs = ptx::in_cta(slots, peer);
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        const Four four = theirs[8 * i];
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i + j] = wrapping_add(sums[i + j], four[j]);
      }
    }
    return finishes;
  }

  const Params& params_;
  WgmmaStages<Config>& shared_;
  const int warp_, lane_;
  const bool signals_;
  const unsigned signalled_rank_;
  RingPosition<Config::kStages> ring_;
  // Of this warpgroup's operands in the current stage.
  unsigned a_start_, b_start_;
  WgmmaWriter<Config> writer_;
};

}  // namespace gemm
