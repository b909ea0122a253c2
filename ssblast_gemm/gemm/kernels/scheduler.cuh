// Hands tiles of C to CTAs, in an order that keeps the operands in use within the L2 cache.
#pragma once

#include "gemm/kernels/elements.cuh"
#include "gemm/kernels/params.cuh"
#include "gemm/kernels/step_walk.cuh"

namespace gemm {

// Where a tile starts in C. At the edge of a team, it may lie wholly outside C.
struct Tile {
  int row, column;
  int member;
  int first_row, end_row;  // Of its group, if it is in one.
};

// Which part of a tile's K a CTA has under stream-K.
struct Share {
  int tile = -1;  // Counts the streamed tiles. Negative for any other.
  int tail = -1;  // Negative for the head.

  __device__ bool is_head() const { return tile >= 0 && tail < 0; }
  __device__ bool is_tail() const { return tail >= 0; }
};

// The order is static, so each warp of a CTA keeps its own copy and none has to tell another.
//
// Members follow each other. A group's tiles start at its first row, rounded down to kRowMultiple.
// Its end is taken to be at least the one before and at most m, so no value can lead outside C.
//
// With kStreams, the teams that the last wave would leave idle take the tails of its tiles' K in
// turn, and each other team takes one head. All heads start at the same step, and so do the tails
// of one number: unlike even shares of all steps, that lets tiles share their operands in the L2
// cache. Tails go to the first teams, which start first and wait for none, so a launch cannot
// deadlock even if only some of its CTAs fit on the GPU.
template <class Config, int kTileK, int kRowMultiple = 1, bool kStreams = false>
class TileScheduler {
 public:
  // This CTA's place in its team.
  int rank_m, rank_n, split = 0;
  // Its share of the latest tile's K, in steps of kTileK. Without stream-K, it never changes.
  int first_step, end_step;
  Share share;

  __device__ TileScheduler(const Product& product, const Schedule& schedule)
      : product_(product), schedule_(schedule) {
    // The first load waits for this, so it shifts where it can, rather than divides.
    const int halves_m = schedule.cluster_m - 1, halves_n = schedule.cluster_n - 1;
    rank_m = blockIdx.x & halves_m;
    rank_n = blockIdx.x >> halves_m & halves_n;
    position_ = blockIdx.x >> halves_m + halves_n;
    stride_ = gridDim.x >> halves_m + halves_n;

    int steps = ceil_div(product.k - product.first_k, kTileK);
    first_step = product.first_k / kTileK;
    if (const unsigned splits = schedule.splits; !kStreams && splits > 1) {
      split = position_ % splits;
      position_ /= splits;
      stride_ /= splits;
      const int each = steps / splits, extra = steps % splits;
      first_step += split * each + min(split, extra);
      steps = each + (split < extra);
    }
    end_step = first_step + steps;

    const int rows = kGroups ? 0 : product.m - product.first_m;
    teams_m_ = ceil_div(rows, kTileM) + halves_m >> halves_m;
    teams_n_ = ceil_div(product.n - product.first_n, kTileN) + halves_n >> halves_n;
  }

  // Starts on the steps of a tile.
  __device__ StepWalk<Config, kTileK> walk(const Params& params) const {
    return {params, first_step, end_step};
  }

  // Sets `tile` to this CTA's next one; false when there is none.
  __device__ bool next(Tile& tile) {
    unsigned index;
    if (!(kGroups ? next_in_groups(index) : next_in_batch(index))) return false;
    const unsigned swizzle = schedule_.swizzle;
    const unsigned band = index / (swizzle * teams_n_);
    const unsigned offset = index % (swizzle * teams_n_);
    const unsigned height = min(swizzle, teams_m_ - band * swizzle);
    // Odd bands run backwards, and so start on the B tiles that the last band left in the cache.
    const unsigned team_n = band % 2 ? teams_n_ - 1 - offset / height : offset / height;
    const unsigned team_m = band * swizzle + offset % height;
    const int top = kGroups ? top_of_group() : product_.first_m;
    tile.row = top + (team_m * schedule_.cluster_m + rank_m) * kTileM;
    tile.column = product_.first_n + (team_n * schedule_.cluster_n + rank_n) * kTileN;
    tile.member = member_;
    tile.first_row = first_row_;
    tile.end_row = end_row_;
    return true;
  }

 private:
  static constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN;
  static constexpr bool kGroups = Config::kStacking == Stacking::groups;

  __device__ int top_of_group() const { return first_row_ / kRowMultiple * kRowMultiple; }

  // Each of these finds the next tile's member, and its `index` among that member's teams. Here the
  // position counts from the start of the current group.
  __device__ __forceinline__ bool next_in_groups(unsigned& index) {
    while (position_ >= teams_m_ * teams_n_) {
      if (member_ + 1 >= product_.stack.members) return false;
      position_ -= teams_m_ * teams_n_;
      first_row_ = end_row_;
      end_row_ = min(max(product_.stack.ends[++member_], first_row_), product_.m);
      const unsigned rows = end_row_ > first_row_ ? end_row_ - top_of_group() : 0;
      const int halves = schedule_.cluster_m - 1;  // A division would take most of this loop.
      teams_m_ = ((rows + kTileM - 1) / kTileM + halves) >> halves;
    }
    index = position_;
    position_ += stride_;
    return true;
  }

  // A plain product is a batch of one.
  __device__ __forceinline__ bool next_in_batch(unsigned& index) {
    constexpr bool kBatch = Config::kStacking == Stacking::batch;
    const unsigned in_member = teams_m_ * teams_n_;
    const unsigned all = in_member * (kBatch ? product_.stack.members : 1);
    const unsigned whole = all - (kStreams ? schedule_.streamed : 0);
    if (position_ < whole) {
      index = position_;
      position_ += stride_;
    } else if (kStreams && next_share(position_ - whole)) {
      index = whole + share.tile;
    } else {
      return false;
    }
    if constexpr (kBatch) {
      member_ = index / in_member;
      index %= in_member;
    }
    return true;
  }

  // The whole tiles fill whole waves, so `turn` starts at the number of this CTA's team.
  __device__ __forceinline__ bool next_share(unsigned turn) {
    const unsigned streamed = schedule_.streamed, tail_teams = stride_ - streamed;
    const int head_end = ceil_div(product_.k, kTileK) - schedule_.tails * schedule_.tail_steps;
    if (share.is_head() || streamed == 0) return false;
    if (!share.is_tail() && turn >= tail_teams) {
      share.tile = turn - tail_teams;
      end_step = head_end;
      return true;
    }
    if (turn >= streamed * schedule_.tails) return false;
    share.tile = turn % streamed;
    share.tail = turn / streamed;
    first_step = head_end + share.tail * schedule_.tail_steps;
    end_step = first_step + schedule_.tail_steps;
    position_ += tail_teams;
    return true;
  }

  const Product& product_;
  const Schedule& schedule_;
  unsigned teams_m_, teams_n_, position_, stride_;
  int member_ = kGroups ? -1 : 0, first_row_ = 0, end_row_ = 0;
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

  __device__ void skip(unsigned count) {
    phase ^= (stage + count) / kStages % 2;
    stage = (stage + count) % kStages;
  }
};

}  // namespace gemm
