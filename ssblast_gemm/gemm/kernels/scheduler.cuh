// Hands tiles of C to CTAs, in an order that keeps the operands in use within the L2 cache.
#pragma once

#include "gemm/kernels/elements.cuh"
#include "gemm/kernels/params.cuh"
#include "gemm/kernels/step_walk.cuh"

namespace gemm {

// Where a tile starts in C. At the edge of a group, it may lie wholly outside C.
struct Tile {
  int row, column;
};

// The order is static, so each warp of a CTA keeps its own copy and none has to tell another.
template <int kTileM, int kTileN, int kTileK>
class TileScheduler {
 public:
  // This CTA's place in its group.
  int rank_m, rank_n, split;
  // Its share of every tile's K, in steps of kTileK.
  int first_step, end_step;

  __device__ TileScheduler(const Product& product, const Schedule& schedule)
      : product_(product), schedule_(schedule) {
    const unsigned tiles_in_group = schedule.cluster_m * schedule.cluster_n;
    const unsigned group_size = tiles_in_group * schedule.splits;
    const unsigned rank = blockIdx.x % group_size;
    rank_m = rank % schedule.cluster_m;
    rank_n = rank % tiles_in_group / schedule.cluster_m;
    split = rank / tiles_in_group;

    const int steps = ceil_div(product.k - product.first_k, kTileK);
    const int share = steps / schedule.splits, extra = steps % schedule.splits;
    first_step = product.first_k / kTileK + split * share + min(split, extra);
    end_step = first_step + share + (split < extra);

    groups_m_ = ceil_div(ceil_div(product.m - product.first_m, kTileM), schedule.cluster_m);
    groups_n_ = ceil_div(ceil_div(product.n - product.first_n, kTileN), schedule.cluster_n);
    position_ = blockIdx.x / group_size;
    stride_ = gridDim.x / group_size;
  }

  // Starts on the steps of a tile.
  template <bool kDigits>
  __device__ StepWalk<kTileK, kDigits> walk(const Params& params) const {
    return {params, first_step, end_step};
  }

  // Sets `tile` to this CTA's next one; false when there is none.
  __device__ bool next(Tile& tile) {
    if (position_ >= groups_m_ * groups_n_) return false;
    const unsigned swizzle = schedule_.swizzle;
    const unsigned band = position_ / (swizzle * groups_n_);
    const unsigned offset = position_ % (swizzle * groups_n_);
    const unsigned height = min(swizzle, groups_m_ - band * swizzle);
    // Odd bands run backwards, and so start on the B tiles that the last band left in the cache.
    const unsigned group_n = band % 2 ? groups_n_ - 1 - offset / height : offset / height;
    const unsigned group_m = band * swizzle + offset % height;
    tile.row = product_.first_m + (group_m * schedule_.cluster_m + rank_m) * kTileM;
    tile.column = product_.first_n + (group_n * schedule_.cluster_n + rank_n) * kTileN;
    position_ += stride_;
    return true;
  }

 private:
  const Product& product_;
  const Schedule& schedule_;
  unsigned groups_m_, groups_n_, position_, stride_;
};

// A position in a ring of stages, with the parity of the barrier phase to wait for there.
template <int kStages>
struct RingPosition {
  int stage = 0;
  unsigned phase = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

}  // namespace gemm
