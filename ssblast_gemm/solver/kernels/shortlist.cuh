// Seeks a panel's pivots in a shortlist of its rows (a pivot window), which one block can factor.
//
// The list is twice as long as the panel is wide. It has the row of each column's largest entry,
// and rows of large norm. The panel itself is only read, so that all of its rows can still be
// searched if a multiplier turns out too large.
#pragma once

#include "solver/kernels/lines.cuh"
#include "solver/kernels/panel_params.cuh"
#include "solver/kernels/register_lu.cuh"

namespace solver {

// The rows that a block reads at a time.
constexpr int kNominatedRows = 64;

template <class T>
class ShortlistSearch {
  using Lu = RegisterLu<T>;
  using Nomination = unsigned long long;
  static constexpr int kWidth = kPanel<T>, kVector = Vector<T>::kSize, kListed = Lu::kRows;

  struct Shared {
    union {
      Nomination of_warp[kLuWarps][kWidth];
      Nomination of_class[kListed];
      typename Lu::Shared lu;
    };
    alignas(16) int winners[kWidth];
    int rows[kListed], step_of_listed[kListed], step_of_row[kWidth];
  };

 public:
  __device__ explicit ShortlistSearch(const PanelParams& p)
      : p_(p), list_(*p.shortlist), shared_(shared_as<Shared>()) {}

  // All blocks nominate, and the last to finish goes on alone.
  __device__ __forceinline__ void run() {
    nominate();
    if (!arrives_last()) return;
    select();
    Lu lu(shared_.lu);
    lu.load([&](int i) { return row(max(shared_.rows[i], 0)); },
            [&](int i) { return shared_.rows[i] >= 0; });
    lu.factor();
    const int i = threadIdx.x, listed = lu.pivot(i % kWidth);
    if (i < kWidth) shared_.step_of_listed[listed] = i;
    __syncthreads();
    lu.store(list_.factored[0], kPanelWords, [&](int i) { return shared_.step_of_listed[i]; });
    list_moves(shared_.rows[listed], shared_.step_of_row, p_.moves);
  }

 private:
  __device__ const float* row(int i) const { return p_.corner + i * p_.work_pitch; }
  __device__ static Nomination nomination(unsigned size, int row) {
    return Nomination{size} << 32 | row + 1;
  }
  __device__ static int row_of(Nomination nominated) { return static_cast<int>(nominated) - 1; }
  __device__ static Nomination better(Nomination a, Nomination b) { return a > b ? a : b; }

  // A row's class is its number modulo kListed, and each class nominates its row of largest norm.
  __device__ __forceinline__ void nominate() {
    constexpr int kEach = kNominatedRows / kLuWarps;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first = blockIdx.x * kNominatedRows + warp * kEach;
    Nomination of_column[kVector] = {}, of_class = 0;
    for (int start = first; start < p_.rows; start += gridDim.x * kNominatedRows) {
      Vector<T> entries[kEach];
#pragma unroll
      for (int r = 0; r < kEach; ++r) {
        entries[r] = reinterpret_cast<const Vector<T>*>(row(start + r))[lane];
      }
#pragma unroll
      for (int r = 0; r < kEach; ++r) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          const auto size = pivot_size(entries[r].at[i]);
          of_column[i] = better(of_column[i], nomination(leading_bits(size), start + r));
          squares += converted<float>(size) * converted<float>(size);
        }
        const Nomination by_norm = nomination(leading_bits(warp_sum(squares)), start + r);
        if (lane == r) of_class = better(of_class, by_norm);
      }
    }
    if (of_class) atomicMax(&list_.of_class[(first + lane) % kListed], of_class);
#pragma unroll
    for (int i = 0; i < kVector; ++i) shared_.of_warp[warp][lane * kVector + i] = of_column[i];
    __syncthreads();
    if (threadIdx.x >= kWidth) return;
    Nomination best = 0;
#pragma unroll
    for (int w = 0; w < kLuWarps; ++w) best = better(best, shared_.of_warp[w][threadIdx.x]);
    atomicMax(&list_.of_column[threadIdx.x], best);
  }

  __device__ bool arrives_last() {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      is_last = atomicInc(&list_.arrivals, gridDim.x - 1) == gridDim.x - 1;
      __threadfence();
    }
    return __syncthreads_or(is_last);
  }

  // The first column that this row has won, or kWidth.
  __device__ __forceinline__ int first_win(int row) const {
    int column = kWidth;
#pragma unroll
    for (int c = kWidth - 1; c >= 0; --c) column = shared_.winners[c] == row ? c : column;
    return column;
  }

  // Column c has two places, and the classes c and c + kWidth to fill what its winner leaves free.
  // No row is listed twice, and a panel that fits is listed whole.
  __device__ __forceinline__ void select() {
    const int i = threadIdx.x;
    const Nomination of_class = i < kListed ? __ldcg(&list_.of_class[i]) : 0;
    const int winner = i < kWidth && p_.rows > kListed ? row_of(__ldcg(&list_.of_column[i])) : -1;
    if (i < kWidth) shared_.winners[i] = winner, list_.of_column[i] = 0;
    if (i < kListed) shared_.step_of_listed[i] = -1, list_.of_class[i] = 0;
    if (i == 0) list_.has_failed = 0, *p_.mailbox = 0;
    __syncthreads();
    if (i < kListed) shared_.of_class[i] = first_win(row_of(of_class)) < kWidth ? 0 : of_class;
    const bool has_winner = winner >= 0 && first_win(winner) == i;
    __syncthreads();
    if (i < kWidth) {
      const Nomination one = shared_.of_class[i], other = shared_.of_class[i + kWidth];
      shared_.rows[i] = has_winner ? winner : row_of(one);
      shared_.rows[i + kWidth] = row_of(has_winner ? better(one, other) : other);
    }
    __syncthreads();
  }

  const PanelParams& p_;
  Shortlist& list_;
  Shared& shared_;
};

// While shortlists keep failing, they are tried ever more rarely. The others count as failed.
__device__ inline bool is_skipped(const PanelParams& p) {
  const unsigned failures = *p.alarm;
  return failures & failures - 1;
}

template <class Field>
__device__ __forceinline__ void factor_shortlist(const PanelParams& p) {
  follow_previous_kernel();
  if (!is_skipped(p)) return ShortlistSearch<typename Field::Work>(p).run();
  if (blockIdx.x == 0 && threadIdx.x == 0) p.shortlist->has_failed = 1, *p.mailbox = 0;
}

// Solves for kLines rows of L with the shortlist's U, and checks them against the limit.
template <class Field, int kLines>
__device__ __forceinline__ void check_shortlist(const PanelParams& p) {
  using T = typename Field::Work;
  using Tile = LineTile<T, kLines>;
  Tile& tile = shared_as<Tile>();
  const int first = blockIdx.x * kLines;
  follow_previous_kernel();
  if (is_skipped(p)) return;
  Tile::template for_each<Line::row>([&](int n, int i) {
    tile.at[n][i] = reinterpret_cast<const T*>(p.corner + (first + n) * p.work_pitch)[i];
  });
  tile.template solve<Line::row>(p.shortlist->factored[0], kPanelWords);
  bool too_large = false;
  Tile::template for_each<Line::column>([&](int n, int i) {
    store_words(p.columns + i * kWords<T> * p.column_pitch + first + n, p.column_pitch,
                tile.at[n][i]);
    too_large |= !(pivot_size(tile.at[n][i]) <= p.multiplier_limit);
  });
  if (too_large) p.shortlist->has_failed = 1;
}

}  // namespace solver
