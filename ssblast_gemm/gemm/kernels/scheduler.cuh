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

// The order is static, so each warp of a CTA keeps its own copy and none has to tell another.
//
// Members follow each other. A group's tiles start at its first row, rounded down to kRowMultiple.
// Its end is taken to be at least the one before and at most m, so no value can lead outside C.
template <class Config, int kTileK, int kRowMultiple = 1>
class TileScheduler {
 public:
  // This CTA's place in its team.
  int rank_m, rank_n, split;
  // Its share of every tile's K, in steps of kTileK.
  int first_step, end_step;

  __device__ TileScheduler(const Product& product, const Schedule& schedule)
      : product_(product), schedule_(schedule) {
    const unsigned tiles_in_team = schedule.cluster_m * schedule.cluster_n;
    const unsigned team_size = tiles_in_team * schedule.splits;
    const unsigned rank = blockIdx.x % team_size;
    rank_m = rank % schedule.cluster_m;
    rank_n = rank % tiles_in_team / schedule.cluster_m;
    split = rank / tiles_in_team;

    const int steps = ceil_div(product.k - product.first_k, kTileK);
    const int share = steps / schedule.splits, extra = steps % schedule.splits;
    first_step = product.first_k / kTileK + split * share + min(split, extra);
    end_step = first_step + share + (split < extra);

    const int rows = kGroups ? 0 : product.m - product.first_m;
    teams_m_ = ceil_div(ceil_div(rows, kTileM), schedule.cluster_m);
    teams_n_ = ceil_div(ceil_div(product.n - product.first_n, kTileN), schedule.cluster_n);
    position_ = blockIdx.x / team_size;
    stride_ = gridDim.x / team_size;
  }

  // Starts on the steps of a tile.
  __device__ StepWalk<kTileK, Config::kDigits> walk(const Params& params) const {
    return {params, first_step, end_step};
  }

  // Sets `tile` to this CTA's next one; false when there is none.
  __device__ bool next(Tile& tile) {
    if (!find_member()) return false;
    const unsigned swizzle = schedule_.swizzle;
    const unsigned band = position_ / (swizzle * teams_n_);
    const unsigned offset = position_ % (swizzle * teams_n_);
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
    position_ += stride_;
    return true;
  }

 private:
  static constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN;
  static constexpr bool kGroups = Config::kStacking == Stacking::groups;

  __device__ int top_of_group() const { return first_row_ / kRowMultiple * kRowMultiple; }

  // Moves on to the member that holds the position, which then counts from that member's start.
  __device__ __forceinline__ bool find_member() {
    if constexpr (kGroups) {
      while (position_ >= teams_m_ * teams_n_) {
        if (member_ + 1 >= product_.stack.members) return false;
        position_ -= teams_m_ * teams_n_;
        first_row_ = end_row_;
        end_row_ = min(max(product_.stack.ends[++member_], first_row_), product_.m);
        const unsigned rows = end_row_ > first_row_ ? end_row_ - top_of_group() : 0;
        const int halves = schedule_.cluster_m - 1;  // A division would take most of this loop.
        teams_m_ = ((rows + kTileM - 1) / kTileM + halves) >> halves;
      }
      return true;
    } else if constexpr (Config::kStacking == Stacking::batch) {
      member_ += position_ / (teams_m_ * teams_n_);
      position_ %= teams_m_ * teams_n_;
      return member_ < product_.stack.members;
    } else {
      return position_ < teams_m_ * teams_n_;
    }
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
};

}  // namespace gemm
