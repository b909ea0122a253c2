// Both triangular solves, with the row permutation, in one launch.
//
// A block computes one panel of one triangle's solution for kColumns right-hand sides. It streams
// its row of tiles as the panels before it appear, then multiplies by the inverted diagonal block.
// A word of the solution is its own flag: it is kPending until it is written.
//
// With kWidens, the second solve applies float32 factors in float64. A small singular value makes
// its result large, and rounding that to float32 would renew the error at each step of GMRES, which
// can otherwise remove it once.
#pragma once

#include "gemm/kernels/elements.cuh"
#include "solver/kernels/ptx/exchange.cuh"
#include "solver/kernels/scalar.cuh"

namespace solver {

constexpr int kSubstituteThreads = 512;
constexpr unsigned kPending = 0xFFFFFFFFu;

struct SubstituteParams {
  const float* work;
  const float* inverses;
  const int* order;  // row i of the factors is row order[i] of the matrix
  const void* input;
  void* output;  // like the input, float64 with one right-hand side to a row
  // All kPending: a ticket counter, then [solve][group][panel][column][row], in each solve's type.
  unsigned* progress;
  long long work_pitch;
  int n, panels, columns;
  const int* demand;  // if not null and zero, there is nothing to do
};

template <class T>
using Seen = WordsOf<T, unsigned>;

template <class T>
__device__ __forceinline__ Seen<T> peek(const unsigned* place) {
  Seen<T> seen;
#pragma unroll
  for (int w = 0; w < kWords<T>; ++w) seen.words[w] = ptx::poll(place + w);
  return seen;
}

template <class T>
__device__ __forceinline__ T await(const unsigned* place, Seen<T> seen) {
  for (;; seen = peek<T>(place)) {
    bool is_pending = false;
#pragma unroll
    for (int w = 0; w < kWords<T>; ++w) is_pending |= seen.words[w] == kPending;
    if (!is_pending) return seen.value;
  }
}

// A word that would read as pending is a NaN, or ends a float64 that loses its last bit.
template <class T>
__device__ __forceinline__ void publish(unsigned* place, T x) {
  const Seen<T> element{x};
#pragma unroll
  for (int w = 0; w < kWords<T>; ++w) ptx::publish(place + w, min(element.words[w], kPending - 1));
}

// What a block is to do.
struct Turn {
  int groups, group;
  bool backward;
  int steps;  // the panels before its own

  // Tickets go out in dependency order, so a block waits only for blocks that are running.
  __device__ Turn(const SubstituteParams& p, int columns) {
    unsigned& ticket = shared_as<unsigned>();
    if (threadIdx.x == 0) ticket = atomicAdd(p.progress, 1u) + 1;
    __syncthreads();
    groups = (p.columns + columns - 1) / columns, group = ticket % groups;
    backward = ticket / groups >= p.panels, steps = ticket / groups % p.panels;
    __syncthreads();
  }
};

template <class Field, int kColumns, bool kTransposed, bool kWidens>
class Substitution {
  using T = typename Field::Work;
  using Wide = typename Field::Wide;
  using Sum = typename gemm::Choose<kWidens, Wide, T>::Type;
  static constexpr int kWidth = kPanel<T>, kVector = Vector<T>::kSize, kSlices = 16;
  static constexpr int kLoads = kWidth / kSlices;
  // Each thread looks after this many elements of a panel of the solution.
  static constexpr int kOwned = (kColumns * kWidth + kSubstituteThreads - 1) / kSubstituteThreads;

  struct alignas(16) Sums {
    Sum at[kVector];
  };
  struct Shared {
    Sums known[2][kColumns][32];
    Sums partial[kSlices][kColumns * 32 + 1];
  };
  struct Tile {
    Vector<T> part[kLoads];
  };

 public:
  __device__ Substitution(const SubstituteParams& p, const Turn& turn)
      : p_(p), turn_(turn), shared_(shared_as<Shared>()) {}

  __device__ __forceinline__ void run() {
    Tile next = load_tile(0);
    Sum right_side[kOwned];
    for_owned([&](int o, int index) { right_side[o] = read_right_side(index); });
    Seen<Sum> early[kOwned];
    const auto look_ahead = [&](int step) {
      for_owned([&](int o, int index) {
        early[o] = peek<Sum>(slot(turn_.backward, panel(step), index));
      });
    };
    look_ahead(0);
#pragma unroll 1
    for (int step = 0; step < turn_.steps; ++step) {
      const Tile tile = next;
      if (step + 2 <= turn_.steps) prefetch_tile(step + 2);
      next = load_tile(step + 1);
      for_owned([&](int o, int index) {
        known(step)[index] = await(slot(turn_.backward, panel(step), index), early[o]);
      });
      look_ahead(step + 1);
      __syncthreads();
      accumulate(tile, step);
    }
    reduce([&](int o, int index, Sum sum) { known(turn_.steps)[index] = right_side[o] - sum; });
    __syncthreads();
    accumulate(next, turn_.steps);
    reduce([&](int, int index, Sum x) { write(index, x); });
  }

 private:
  // The panel that is used at a step; the last, turn_.steps, is the block's own.
  __device__ int panel(int step) const { return turn_.backward ? p_.panels - 1 - step : step; }
  __device__ Sum* known(int step) const { return reinterpret_cast<Sum*>(shared_.known[step % 2]); }

  // A thread sums one slice of the tile into one vector of the result.
  __device__ static int slice() { return kTransposed ? threadIdx.x / 32 : threadIdx.x % kSlices; }
  __device__ static int result() { return kTransposed ? threadIdx.x % 32 : threadIdx.x / kSlices; }

  template <class Visit>
  __device__ __forceinline__ static void for_owned(Visit visit) {
#pragma unroll
    for (int o = 0; o < kOwned; ++o) {
      const int index = o * kSubstituteThreads + threadIdx.x;
      if (index < kColumns * kWidth) visit(o, index);
    }
  }

  template <class Number = Sum>
  __device__ unsigned* slot(bool backward, int panel, int index) const {
    const long long first = backward ? turn_.groups * p_.panels : 0;
    const long long row = turn_.group * p_.panels + panel;
    return p_.progress + 32 + first * kColumns * kPanelWords +
           (row * kColumns * kWidth + index) * kWords<Number>;
  }

  __device__ Sum read_right_side(int index) const {
    if (turn_.backward) {
      const unsigned* place = slot<T>(false, panel(turn_.steps), index);
      return converted<Sum>(await(place, peek<T>(place)));
    }
    const long long column = turn_.group * kColumns + index / kWidth;
    const int i = panel(turn_.steps) * kWidth + index % kWidth, row = kTransposed ? i : p_.order[i];
    if (column >= p_.columns || row >= p_.n) return Sum{};
    return converted<Sum>(static_cast<const Wide*>(p_.input)[column * p_.n + row]);
  }

  __device__ void write(int index, Sum x) const {
    publish(slot(turn_.backward, panel(turn_.steps), index), x);
    if (!turn_.backward) return;
    const long long column = turn_.group * kColumns + index / kWidth;
    const int i = panel(turn_.steps) * kWidth + index % kWidth, row = kTransposed ? p_.order[i] : i;
    if (column < p_.columns && row < p_.n) {
      static_cast<Wide*>(p_.output)[column * p_.n + row] = converted<Wide>(x);
    }
  }

  struct Place {
    const float* corner;
    long long pitch;
  };

  __device__ __forceinline__ Place place_of_tile(int step) const {
    const int own = panel(turn_.steps), other = panel(step);
    if (step == turn_.steps) {
      const int inverse = 2 * own + (turn_.backward != kTransposed);
      return {p_.inverses + inverse * kWidth * kPanelWords, kPanelWords};
    }
    const int down = kTransposed ? other : own, across = kTransposed ? own : other;
    return {p_.work + down * kWidth * p_.work_pitch + across * kPanelWords, p_.work_pitch};
  }

  // Registers hold only one tile ahead, which does not cover the latency of the GPU's memory.
  __device__ __forceinline__ void prefetch_tile(int step) const {
    const auto [corner, pitch] = place_of_tile(step);
    const int row = threadIdx.x / 4;
    if (row < kWidth) ptx::prefetch(corner + row * pitch + threadIdx.x % 4 * 32);
  }

  __device__ __forceinline__ Tile load_tile(int step) const {
    const auto [corner, pitch] = place_of_tile(step);
    Tile tile;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row = kTransposed ? slice() * kLoads + i : result() * kVector + i / 2;
      const int vector = kTransposed ? result() : slice() + i % 2 * kSlices;
      tile.part[i] = reinterpret_cast<const Vector<T>*>(corner + row * pitch)[vector];
    }
    return tile;
  }

  __device__ __forceinline__ void accumulate(const Tile& tile, int step) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Sums x =
            shared_.known[step % 2][c][kTransposed ? 2 * slice() + half : slice() + half * kSlices];
#pragma unroll
        for (int i = 0; i < kVector * kVector; ++i) {
          const int from = i / kVector, to = i % kVector;
          const T a = kTransposed ? tile.part[half * kVector + from].at[to]
                                  : tile.part[2 * to + half].at[from];
          sums_[c].at[to] = multiply_add(converted<Sum>(a), x.at[from], sums_[c].at[to]);
        }
      }
    }
  }

  // Adds up the slices, hands each owned element to `use`, and clears the sums.
  template <class Use>
  __device__ __forceinline__ void reduce(Use use) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      shared_.partial[slice()][c * 32 + result()] = sums_[c];
      sums_[c] = {};
    }
    __syncthreads();
    for_owned([&](int o, int index) {
      Sum sums[2] = {};
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
        sums[s % 2] = sums[s % 2] + shared_.partial[s][index / kVector].at[index % kVector];
      }
      use(o, index, sums[0] + sums[1]);
    });
  }

  const SubstituteParams& p_;
  const Turn turn_;
  Shared& shared_;
  Sums sums_[kColumns] = {};
};

template <class Field, int kColumns, bool kTransposed, bool kWidens>
__device__ __forceinline__ void substitute(const SubstituteParams& p) {
  follow_previous_kernel();
  if (p.demand && !*p.demand) return;
  const Turn turn(p, kColumns);
  if (kWidens && turn.backward) {
    Substitution<Field, kColumns, kTransposed, kWidens>(p, turn).run();
  } else {
    Substitution<Field, kColumns, kTransposed, false>(p, turn).run();
  }
}

}  // namespace solver
