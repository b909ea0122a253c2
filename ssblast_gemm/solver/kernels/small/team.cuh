// The threads that solve one system together: a few lanes of a warp, a block, or several blocks.
//
// The thread of rank i in the crew owns row i and entry i of each vector. The matrix is padded to
// whole strips of kStrip columns. Teams that share a warp take every branch together.
#pragma once

#include "solver/kernels/small/arithmetic.cuh"
#include "solver/kernels/ptx/exchange.cuh"

namespace solver::small {

constexpr int kMostWarps = 16, kMostWords = 6;

// What a team is made of. With kHelped, the first block has a thread for each row, and the others
// only help it with the passes and the updates. kWarps is only ever a part of another team.
enum class Scope { kLanes, kBlock, kHelped, kBlocks, kWarps };

// A row that a warp offers as the next pivot.
template <class T, int kStrip>
struct alignas(16) Candidate {
  T row[kStrip];
  int place;
};

// Lanes of a warp, for a matrix of one strip. Shuffles need a power of two, so some may own no row.
template <class Element, int kWidth>
struct Lanes {
  using T = Element;
  static constexpr int kLanes = kWidth > 16 ? 32 : kWidth > 8 ? 16 : kWidth;
  static constexpr int kStrip = kWidth, kWarpLanes = kLanes, kRowLanes = (kLanes + 7) / 8;
  static constexpr bool kHasOneStrip = true;

  // The start of a team's shared memory.
  struct Head {
    Candidate<T, kStrip> candidates[2];
  };

  unsigned char *shared, *common;
  int rank, index, count;

  __device__ explicit Lanes(int shared_bytes)
      : shared(dynamic_shared_memory() + threadIdx.x / kLanes * shared_bytes),
        common(shared + kLaunchedSharedBytes),
        rank(threadIdx.x % kLanes),
        index(blockIdx.x * (blockDim.x / kLanes) + threadIdx.x / kLanes),
        count(gridDim.x * (blockDim.x / kLanes)) {}

  __device__ int threads() const { return kLanes; }
  __device__ int first_in_warp() const { return 0; }
  __device__ void sync() const { __syncwarp(); }
  __device__ bool is_in_crew() const { return true; }
  __device__ Lanes crew() const { return *this; }

  __device__ auto& candidate(int, int turn) const {
    return reinterpret_cast<Head*>(shared)->candidates[turn];
  }
  template <int kCount>
  __device__ void merge_warps(unsigned (&)[kCount], int) const {
    sync();
  }
};

// One block; or up to 16 of kMostWarps in a cooperative launch, which meet in global memory.
template <class Element, int kWidth, Scope kTeamScope>
struct Blocks {
  using T = Element;
  static constexpr Scope kScope = kTeamScope;
  static constexpr int kStrip = kWidth, kWarpLanes = 32, kRowLanes = kWidth / 4;
  static constexpr bool kHasOneStrip = false;
  static constexpr bool kSpans = kScope == Scope::kHelped || kScope == Scope::kBlocks;

  // What kMostWarps warps tell the team. Two sets take turns, so a pivot costs one barrier.
  struct Board {
    Candidate<T, kStrip> candidates[2][kMostWarps];
    unsigned words[2][kMostWords][kMostWarps];
  };
  // The start of each block's shared memory.
  union Head {
    Board board;
    T triangle[kStrip][kStrip];
  };

  // The block's own memory, and where the team keeps its vectors.
  unsigned char *shared, *common;
  Board* boards;
  unsigned* arrivals;
  int blocks, rank, index, count;
  // The warps of each block that belong to the team.
  unsigned warps = blockDim.x / 32;

  // Each team's part of `scratch` is a zeroed line for `arrivals`, a head a block, and the vectors.
  __device__ Blocks(int team_blocks, unsigned char* scratch, int scratch_bytes)
      : shared(dynamic_shared_memory()),
        common(shared + kLaunchedSharedBytes),
        boards(&head().board),
        blocks(kSpans ? team_blocks : 1),
        rank(threadIdx.x),
        index(blockIdx.x / blocks),
        count(gridDim.x / blocks) {
    if constexpr (kSpans) {
      scratch += static_cast<size_t>(index) * scratch_bytes;
      arrivals = reinterpret_cast<unsigned*>(scratch);
      boards = reinterpret_cast<Board*>(scratch + 128);
      common = scratch + 128 + blocks * kLaunchedSharedBytes;
      // Ranks go round the blocks four warps at a time, so that a little work takes every SM.
      rank = (threadIdx.x / 128 * blocks + blockIdx.x % blocks) * 128 + threadIdx.x % 128;
    }
  }

  __device__ Head& head() const { return *reinterpret_cast<Head*>(shared); }
  __device__ int threads() const { return blocks * blockDim.x; }
  // The shuffle shows the compiler that a branch on this does not split the warp.
  __device__ int first_in_warp() const { return __shfl_sync(kAllLanes, rank, 0); }

  __device__ void sync() const {
    if constexpr (kScope == Scope::kWarps) return ptx::meet();
    __syncthreads();
    if (!kSpans) return;
    if (threadIdx.x == 0) {
      __threadfence();
      const unsigned ticket = atomicAdd(arrivals, 1u), all = (ticket / blocks + 1) * blocks;
      for (unsigned seen = ticket + 1; seen < all;) seen = ptx::poll(arrivals);
      __threadfence();
    }
    __syncthreads();
  }

  // The first block as a team of its own, whose barriers are far quicker. In the other blocks, the
  // ranks are past its end.
  __device__ bool is_in_first_block() const { return blockIdx.x % blocks == 0; }
  __device__ auto first_block() const {
    Blocks<T, kStrip, Scope::kBlock> block(1, nullptr, 0);
    block.rank += blockIdx.x % blocks * blockDim.x;
    return block;
  }

  // A block's warps that so many rows need. The others must still take part in each `sync`.
  __device__ auto first_warps(int rows) const {
    Blocks<T, kStrip, Scope::kWarps> first(1, nullptr, 0);
    first.warps = (rows + 31) / 32;
    return first;
  }

  // The threads that own the rows.
  __device__ bool is_in_crew() const { return kScope != Scope::kHelped || is_in_first_block(); }
  __device__ auto crew() const {
    if constexpr (kScope == Scope::kHelped) {
      return first_block();
    } else {
      return *this;
    }
  }

  __device__ Board& board_of(unsigned warp) const { return boards[kSpans ? warp / kMostWarps : 0]; }
  __device__ auto& candidate(unsigned of_rank, int turn) const {
    return board_of(of_rank / 32).candidates[turn][of_rank / 32 % kMostWarps];
  }

  // Turns each warp's largest words into the team's.
  template <int kCount>
  __device__ __forceinline__ void merge_warps(unsigned (&words)[kCount], int turn) const {
    static_assert(kCount <= kMostWords);
    const unsigned warp = rank / 32, lane = threadIdx.x % 32;
    for (int k = 0; k < kCount; ++k) {
      if (lane == 0) board_of(warp).words[turn][k][warp % kMostWarps] = words[k];
    }
    sync();
    for (int k = 0; k < kCount; ++k) {
      unsigned word = 0;
      if (!kSpans && lane < warps) word = boards->words[turn][k][lane];
      if (kSpans && lane < 2 * blocks) {
        const unsigned* half = boards[lane / 2].words[turn][k] + lane % 2 * 8;
        for (int v = 0; v < 2; ++v) {
          const uint4 four = reinterpret_cast<const uint4*>(half)[v];
          word = max(max(word, four.x), max(max(four.y, four.z), four.w));
        }
      }
      words[k] = warp_max(word);
    }
  }
};

// Whether any team in the warp has the condition, which must be the same for all of a team.
__device__ inline bool any_team(bool condition) { return __any_sync(kAllLanes, condition); }

// Replaces each word by the largest in the team. It is a barrier too.
template <class Team, int kCount>
__device__ __forceinline__ void keep_largest(const Team& team, unsigned (&words)[kCount]) {
  for (unsigned& word : words) word = warp_max<Team::kWarpLanes>(word);
  team.merge_warps(words, 0);
  team.sync();
}

template <class Team>
__device__ __forceinline__ unsigned largest(const Team& team, unsigned word) {
  unsigned words[] = {word};
  keep_largest(team, words);
  return words[0];
}

// A word whose low bits name the thread, so that the largest also says who has it. Seven bits of
// the fraction are left, and ties go to the lowest rank. It is never 0.
constexpr unsigned kRankBits = 0x1FFF;
__device__ inline unsigned key_of(unsigned word, int rank) { return (word | kRankBits) - rank; }
__device__ inline int rank_in(unsigned key) { return ~key & kRankBits; }

}  // namespace solver::small
