// LU of a tall panel with exact partial pivoting, in one launch of at most 16 blocks.
//
// The panel is factored a strip of columns at a time, left-looking. Each thread keeps kRows rows of
// the strip in registers, so a column costs one exchange between the blocks and no wait on global
// memory. Rows never move here: a pivot row is retired, and swap.cuh moves them all afterwards.
#pragma once

#include "solver/kernels/panel_params.cuh"
#include "solver/kernels/panel_team.cuh"

namespace solver {

// Copies 32 rows to the column-major array.
__device__ inline void transpose_rows(const PanelParams& p, int first) {
  auto& tile = shared_as<float[32][kPanelWords + 1]>();
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int turn = 0; turn < 16; ++turn) {
    const int row = 2 * turn + threadIdx.x / kPanelWords, column = threadIdx.x % kPanelWords;
    tile[row][column] = p.corner[(first + row) * p.work_pitch + column];
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < 16; ++turn) {
    const int column = 8 * turn + threadIdx.x / 32;
    p.columns[column * p.column_pitch + first + lane] = tile[lane][column];
  }
}

// Makes that copy on all SMs, so that the few of the team read in bursts.
__device__ inline void transpose_panel(const PanelParams& p) {
  follow_previous_kernel();
  transpose_rows(p, blockIdx.x * 32);
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.mailbox = 0;
}

template <class T, int kRows, int kStrip, template <class> class Team>
class PanelFactorization {
  static constexpr int kWidth = kPanel<T>, kWarps = kPanelThreads / 32;
  static constexpr int kStrips = kWidth / kStrip, kVector = Vector<T>::kSize;

  struct alignas(16) Candidate {
    unsigned key;  // 0 for no row; else 1 + the bits of the entry's size
    int row;
    Vector<T> values[kStrip / kVector];
  };

  struct alignas(16) Shared {
    // For strip s, the s * kStrip rows of U above it.
    T upper[kStrip * kStrips * (kStrips - 1) / 2][kStrip];
    // The current strip's pivot rows, across the whole panel.
    T pivot_rows[kStrip][kWidth];
    Candidate of_warp[2][kWarps];
    Inbox<Candidate> inbox;
    int pivots[kWidth], step_of_row[kWidth];
  };

 public:
  __device__ explicit PanelFactorization(const PanelParams& p)
      : p_(p),
        shared_(shared_as<Shared>()),
        team_(shared_.inbox, p.mailbox),
        first_row_(blockIdx.x * kPanelThreads + threadIdx.x),
        row_step_(gridDim.x * kPanelThreads) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) live_ |= unsigned{row(r) < p.rows} << r;
  }

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int start = 0; start < kWidth; start += kStrip) {
      load_strip(start);
      // Each elimination shifts the strip left by a column, which keeps the loop rolled and its
      // code in the instruction cache. The second half needs only half of the registers' columns.
#pragma unroll 1
      for (int j = 0; j < kStrip / 2; ++j) eliminate<kStrip>(start, j);
#pragma unroll 1
      for (int j = kStrip / 2; j < kStrip; ++j) eliminate<(kStrip >= 8 ? kStrip / 2 : 4)>(start, j);
      team_.synchronize();
      finish_pivot_rows(start);
    }
    if (blockIdx.x == 0) {
      list_moves(shared_.pivots[threadIdx.x % kWidth], shared_.step_of_row, p_.moves);
    }
  }

 private:
  __device__ int row(int r) const { return first_row_ + r * row_step_; }
  __device__ bool is_live(int r) const { return live_ >> r & 1; }

  __device__ float* place(int row, int column) const {
    return p_.columns + (column * kWords<T> * p_.column_pitch + row);
  }
  // The copy has room for every thread's rows, so retired and absent ones are read harmlessly.
  __device__ T load(int row, int column) const {
    return load_words<T>(place(row, column), p_.column_pitch);
  }

  __device__ T& upper(int k, int column) const {
    const int strip = column / kStrip;
    return shared_.upper[kStrip * strip * (strip - 1) / 2 + k][column % kStrip];
  }

  __device__ static int lane_with_largest(unsigned key) {
    return __ffs(__ballot_sync(kAllLanes, key == warp_max(key))) - 1;
  }

  // Reads the strip, and applies all the earlier strips to it.
  __device__ __forceinline__ void load_strip(int start) {
    constexpr int kWanted = 32 / (kRows * kWords<T>);
    constexpr int kAhead = kWanted < kStrip ? kWanted : kStrip;
    T ahead[kAhead][kRows];
    const auto read_ahead = [&](int k, int slot) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) ahead[slot][r] = load(row(r), k);
    };
#pragma unroll
    for (int c = 0; c < kStrip; ++c) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) strip_[r][c] = load(row(r), start + c);
    }
    if (start == 0) return;
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) read_ahead(slot, slot);
    const auto* above = reinterpret_cast<const Vector<T>*>(&upper(0, start));
#pragma unroll 1
    for (int k = 0; k < start; k += kAhead) {
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) {
#pragma unroll
        for (int c = 0; c < kStrip; c += kVector) {
          const Vector<T> u = *above++;
#pragma unroll
          for (int i = 0; i < kVector; ++i) {
#pragma unroll
            for (int r = 0; r < kRows; ++r) {
              strip_[r][c + i] = multiply_add(-ahead[slot][r], u.at[i], strip_[r][c + i]);
            }
          }
        }
        if (k + kAhead < start) read_ahead(k + kAhead + slot, slot);
      }
    }
  }

  // Writes the warp's best row for the strip's leading column.
  template <int kColumns>
  __device__ __forceinline__ void nominate(Candidate& candidate) const {
    unsigned key = 0;
    int best = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const unsigned own = is_live(r) ? leading_bits(pivot_size(strip_[r][0])) + 1 : 0;
      if (own > key) key = own, best = r;
    }
    if (lane_with_largest(key) != threadIdx.x % 32) return;
    candidate.key = key;
    candidate.row = row(best);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r != best) continue;
#pragma unroll
      for (int c = 0; c < kColumns; ++c)
        candidate.values[c / kVector].at[c % kVector] = strip_[r][c];
    }
  }

  template <int kColumns>
  __device__ __forceinline__ void eliminate(int start, int j) {
    const int column = start + j, lane = threadIdx.x % 32;
    Candidate* of_warp = shared_.of_warp[j % 2];
    nominate<kColumns>(of_warp[threadIdx.x / 32]);
    __syncthreads();
    const Candidate* of_block = team_.template exchange<1 + kColumns / kVector>(
        of_warp[lane_with_largest(of_warp[lane % kWarps].key)], column);
    const Candidate& pivot = of_block[lane_with_largest(lane < gridDim.x ? of_block[lane].key : 0)];

    Vector<T> u[kColumns / kVector];
#pragma unroll
    for (int v = 0; v < kColumns / kVector; ++v) u[v] = pivot.values[v];
    const int pivot_row = pivot.row;
    const T inverse = reciprocal(u[0].at[0]);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const T multiplier = strip_[r][0] * inverse;
      if (row(r) == pivot_row) live_ &= ~(1u << r);
      if (is_live(r)) store_words(place(row(r), column), p_.column_pitch, multiplier);
#pragma unroll
      for (int c = 1; c < kColumns; ++c) {
        strip_[r][c - 1] = multiply_add(-multiplier, u[c / kVector].at[c % kVector], strip_[r][c]);
      }
    }
    if (threadIdx.x < kStrip - j) {
      shared_.pivot_rows[j][column + lane] = pivot.values[lane / kVector].at[lane % kVector];
      if (lane == 0) shared_.pivots[column] = pivot_row;
    }
  }

  // Completes the strip's rows of the diagonal block. Every block does, as each needs U.
  __device__ __forceinline__ void finish_pivot_rows(int start) {
    constexpr int kEach = (kStrip * kWidth + kPanelThreads - 1) / kPanelThreads;
    const int column = threadIdx.x % kWidth, first = threadIdx.x / kWidth * kEach;
    const bool has_rows = kStrip * kWidth >= kPanelThreads || first < kStrip;
    const bool is_right = has_rows && column >= start + kStrip;
    auto& rows = shared_.pivot_rows;

    T values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (has_rows) values[i] = load(shared_.pivots[start + first + i], column);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (has_rows && column < start + first + i) rows[first + i][column] = values[i];
    }
    __syncthreads();
    if (is_right) {
#pragma unroll 1
      for (int k = 0; k < start; k += kVector) {
#pragma unroll
        for (int v = 0; v < kVector; ++v) {
          const T u = upper(k + v, column);
#pragma unroll
          for (int i = 0; i < kEach; ++i) {
            const auto& l = reinterpret_cast<const Vector<T>&>(rows[first + i][k]);
            values[i] = multiply_add(-l.at[v], u, values[i]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) rows[first + i][column] = values[i];
    }
    __syncthreads();
    if (is_right && first == 0) substitute_column(start, column);
    __syncthreads();
    for (int i = blockIdx.x; i < kStrip; i += gridDim.x) {
      T* out = reinterpret_cast<T*>(p_.corner + (start + i) * p_.work_pitch);
      if (first == 0) out[column] = rows[i][column];
    }
  }

  __device__ __forceinline__ void substitute_column(int start, int column) {
    auto& rows = shared_.pivot_rows;
    T x[kStrip];
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      const auto* l = reinterpret_cast<const Vector<T>*>(&rows[i][start]);
      x[i] = rows[i][column];
#pragma unroll
      for (int k = 0; k < i; ++k) x[i] = multiply_add(-l[k / kVector].at[k % kVector], x[k], x[i]);
    }
#pragma unroll
    for (int i = 0; i < kStrip; ++i) rows[i][column] = upper(start + i, column) = x[i];
  }

  const PanelParams& p_;
  Shared& shared_;
  Team<Candidate> team_;
  const int first_row_, row_step_;
  unsigned live_ = 0;  // a bit for each of the thread's rows that exists and is no pivot yet
  T strip_[kRows][kStrip];
};

// Takes a shortlist's diagonal block if it has passed. If not, each block copies its own rows.
template <int kWidth>
__device__ __forceinline__ bool accept_shortlist(const PanelParams& p) {
  const bool has_failed = p.shortlist->has_failed;
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.alarm = has_failed ? *p.alarm + 1 : 0;
  if (has_failed) {
    for (int run = blockIdx.x * kPanelThreads; run < p.rows; run += gridDim.x * kPanelThreads) {
      for (int first = run; first < min(run + kPanelThreads, p.rows); first += 32) {
        transpose_rows(p, first);
        __syncthreads();
      }
    }
    return false;
  }
  // A team has at least two blocks.
  constexpr int kEach = kWidth * 32 / (2 * kPanelThreads);
  if (blockIdx.x >= 2) return true;
  const int first = (blockIdx.x * kPanelThreads + threadIdx.x) / 32 * kEach,
            lane = threadIdx.x % 32;
  float4 rows[kEach];
#pragma unroll
  for (int r = 0; r < kEach; ++r) {
    rows[r] = reinterpret_cast<const float4*>(p.shortlist->factored[first + r])[lane];
  }
#pragma unroll
  for (int r = 0; r < kEach; ++r) {
    reinterpret_cast<float4*>(p.corner + (first + r) * p.work_pitch)[lane] = rows[r];
  }
  return true;
}

template <class Field, int kRows, int kStrip, template <class> class Team>
__device__ __forceinline__ void factor_panel(const PanelParams& p) {
  follow_previous_kernel();
  if (p.shortlist && accept_shortlist<kPanel<typename Field::Work>>(p)) return;
  PanelFactorization<typename Field::Work, kRows, kStrip, Team>(p).run();
}

}  // namespace solver
