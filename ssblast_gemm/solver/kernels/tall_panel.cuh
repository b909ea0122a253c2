// LU with exact partial pivoting of a panel that has too many rows for panel.cuh's registers.
//
// The rows stay in the column-major copy, and a cooperative grid on all SMs brings one column at a
// time up to date. That reads the copy many times over, which matters little: nearly always the
// shortlist has passed, and this only accepts it.
#pragma once

#include "solver/kernels/panel.cuh"

namespace solver {

// A thread has a bit for each of its rows, and a block has a place in the mailbox.
constexpr int kTallRows = 64, kTallBlocks = kPanelThreads;

template <class T>
class TallPanelFactorization {
  // A size's bits above 1 + its row.
  using Nomination = unsigned long long;
  static constexpr int kWidth = kPanel<T>, kWarps = kPanelThreads / 32;

  struct Shared {
    Nomination of_warp[kWarps];
    T upper[kWidth * (kWidth + 1) / 2];  // by columns
    T pivot_row[kWidth];
    int pivots[kWidth], step_of_row[kWidth];
  };

 public:
  __device__ explicit TallPanelFactorization(const PanelParams& p)
      : p_(p), shared_(shared_as<Shared>()), barrier_(p.mailbox) {}

  __device__ __forceinline__ void run() {
    for (int k = 0; k < kWidth; ++k) {
      const int pivot = choose(update_column(k), k);
      finish_row(k, pivot);
      const T inverse = reciprocal(upper(k, k));
      for_live_rows([&](int r, int row) {
        if (row == pivot) {
          retired_ |= 1ull << r;
        } else {
          store(row, k, load(row, k) * inverse);
        }
      });
    }
    if (blockIdx.x > 0) return;
    list_moves(shared_.pivots[threadIdx.x % kWidth], shared_.step_of_row, p_.moves);
  }

 private:
  __device__ T& upper(int row, int column) const {
    return shared_.upper[column * (column + 1) / 2 + row];
  }
  __device__ float* place(int row, int column) const {
    return p_.columns + column * kWords<T> * p_.column_pitch + row;
  }
  __device__ T load(int row, int column) const {
    WordsOf<T, float> entry;
#pragma unroll
    for (int w = 0; w < kWords<T>; ++w) {
      entry.words[w] = __ldcg(place(row, column) + w * p_.column_pitch);
    }
    return entry.value;
  }
  __device__ void store(int row, int column, T x) const {
    store_words(place(row, column), p_.column_pitch, x);
  }

  template <class Visit>
  __device__ __forceinline__ void for_live_rows(Visit visit) {
    const int first = blockIdx.x * kPanelThreads + threadIdx.x, step = gridDim.x * kPanelThreads;
    for (int r = 0; first + r * step < p_.rows; ++r) {
      if (!(retired_ >> r & 1)) visit(r, first + r * step);
    }
  }

  // Returns the thread's largest entry.
  __device__ __forceinline__ Nomination update_column(int k) {
    Nomination best = 0;
    for_live_rows([&](int, int row) {
      T entry = load(row, k);
#pragma unroll 16
      for (int i = 0; i < k; ++i) entry = multiply_add(-load(row, i), upper(i, k), entry);
      store(row, k, entry);
      best = better(best, Nomination{leading_bits(pivot_size(entry))} << 32 | row + 1);
    });
    return best;
  }

  __device__ static Nomination better(Nomination a, Nomination b) { return a > b ? a : b; }

  __device__ Nomination best_of_block(Nomination best) const {
    for (int bits = 16; bits; bits /= 2)
      best = better(best, __shfl_xor_sync(kAllLanes, best, bits));
    if (threadIdx.x % 32 == 0) shared_.of_warp[threadIdx.x / 32] = best;
    __syncthreads();
    for (const Nomination other : shared_.of_warp) best = better(best, other);
    return best;
  }

  __device__ int choose(Nomination mine, int k) {
    Nomination* of_block = reinterpret_cast<Nomination*>(p_.mailbox + 4) + k % 2 * kTallBlocks;
    const Nomination best = best_of_block(mine);
    if (threadIdx.x == 0) of_block[blockIdx.x] = best;
    barrier_.synchronize();
    const Nomination other = threadIdx.x < gridDim.x ? __ldcg(of_block + threadIdx.x) : 0;
    return static_cast<int>(best_of_block(other)) - 1;
  }

  // Every block works out the pivot's row of U for itself, and the first writes it.
  __device__ __forceinline__ void finish_row(int k, int pivot) {
    const int column = threadIdx.x;
    if (column < kWidth) shared_.pivot_row[column] = load(pivot, column);
    if (column == 0) shared_.pivots[k] = pivot;
    __syncthreads();
    if (column < kWidth) {
      T entry = shared_.pivot_row[column];
      for (int i = 0; i < k && column > k; ++i) {
        entry = multiply_add(-shared_.pivot_row[i], upper(i, column), entry);
      }
      if (column >= k) upper(k, column) = entry;
      if (blockIdx.x == 0) reinterpret_cast<T*>(p_.corner + k * p_.work_pitch)[column] = entry;
    }
    __syncthreads();
  }

  const PanelParams& p_;
  Shared& shared_;
  GridBarrier barrier_;
  unsigned long long retired_ = 0;
};

template <class Field>
__device__ __forceinline__ void factor_tall_panel(const PanelParams& p) {
  using T = typename Field::Work;
  if (p.shortlist && accept_shortlist<kPanel<T>>(p)) return;
  TallPanelFactorization<T>(p).run();
}

}  // namespace solver
