// Substitution with a float64 triangle for a few vectors, which also looks for NaN and Inf.
//
// A block solves for one panel of one vector, and streams its tiles as the panels before it
// appear. Unlike substitute.cuh it inverts no diagonal block, as no refinement follows.
#pragma once

#include "solver/kernels/substitute.cuh"
#include "solver/kernels/tiles/view.cuh"

namespace solver {

constexpr int kVectorThreads = 256;

struct VectorParams {
  View matrix, source;  // the latter has a line for each vector
  // All kPending: x by rows, whose words are their own flags; a ticket counter; and a word that is
  // cleared if x is not finite.
  unsigned* words;
  int n, vectors, is_upper, is_unit;
  int checks_all;  // whether that word also speaks for the entries that are not read
};

class VectorPanel {
  static constexpr int kSide = kTileColumns, kParts = kVectorThreads / kSide;
  static constexpr int kEach = kSide / kParts;
  using Entries = double[kEach];

  struct Shared {
    double weights[kSide][kSide + 4];  // entry (k, j) takes unknown k to unknown j > k, or is zero
    double known[2][kSide], inverses[kSide], rest[kSide];
    int ticket;
  };

 public:
  // Tickets go out in dependency order, so a block waits only for blocks that are running.
  __device__ explicit VectorPanel(const VectorParams& p) : p_(p), shared_(shared_as<Shared>()) {
    if (threadIdx.x == 0) shared_.ticket = atomicAdd(counter(), 1u) + 1;
    __syncthreads();
    step_ = shared_.ticket / p.vectors, vector_ = shared_.ticket % p.vectors;
  }

  __device__ __forceinline__ void run() {
    load_weights();
    const int row = index(step_, line());
    double sums[2] = {part() == 0 && row < p_.n ? p_.source(vector_, row) : 0};
    for (int step = 0; step < step_; ++step) {
      Entries entries;
      load(entries, step);
      double* known = shared_.known[step % 2];
      if (threadIdx.x < kSide) known[threadIdx.x] = unknown(index(step, threadIdx.x));
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kEach; ++i) sums[i % 2] = fma(-entries[i], known[column(i)], sums[i % 2]);
    }
    double rest = sums[0] + sums[1];
    for (int bit = 1; bit < kParts; bit *= 2) rest += from_lane(rest, bit);
    if (part() == 0) shared_.rest[line()] = rest;
    __syncthreads();
    if (__shfl_sync(kAllLanes, threadIdx.x / 32, 0) == 0) substitute();
    __syncthreads();  // the others' loads would hold up that warp
    if (p_.checks_all && vector_ == 0) check_unread();
  }

 private:
  // Whichever of the matrix's strides is 1, a warp then reads whole sectors.
  __device__ static int line() { return threadIdx.x / kParts; }
  __device__ static int part() { return threadIdx.x % kParts; }
  __device__ static int column(int i) { return i * kParts + part(); }

  __device__ int steps() const { return (p_.n + kSide - 1) / kSide; }
  __device__ unsigned* slot(int i) const { return p_.words + 2 * (i * p_.vectors + vector_); }
  __device__ unsigned* counter() const { return p_.words + 2 * p_.n * p_.vectors; }

  // Finds a step's unknown i in the matrix. Padding is at n and beyond.
  __device__ int index(int step, int i) const {
    return p_.is_upper ? (steps() - step) * kSide - 1 - i : step * kSide + i;
  }
  __device__ void note_not_finite() const { counter()[1] = 0; }

  __device__ __forceinline__ void load(Entries& entries, int step) const {
    const int row = index(step_, line());
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int k = index(step, column(i));
      entries[i] = max(row, k) < p_.n ? p_.matrix(row, k) : 0;
    }
  }

  __device__ __forceinline__ void load_weights() const {
    Entries entries;
    load(entries, step_);
    double pivot = 1;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      shared_.weights[column(i)][line()] = line() > column(i) ? entries[i] : 0;
      if (column(i) == line() && !p_.is_unit && index(step_, line()) < p_.n) pivot = entries[i];
    }
    if (line() % kParts == part()) shared_.inverses[line()] = pivot_inverse(pivot);
  }

  __device__ __forceinline__ double unknown(int i) const {
    return i < p_.n ? await(slot(i), peek<double>(slot(i))) : 0;
  }

  // A lane has one unknown in each half of the panel.
  __device__ __forceinline__ void substitute() const {
    const int lane = threadIdx.x;
    double rest[2] = {shared_.rest[lane], shared_.rest[32 + lane]};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const double inverse = shared_.inverses[32 * half + lane];
#pragma unroll
      for (int k = 0; k < 32; ++k) {
        const double* weights = shared_.weights[32 * half + k] + lane;
        const double x = of_lane(rest[half] * inverse, k);
#pragma unroll
        for (int h = half; h < 2; ++h) rest[h] = fma(-x, weights[32 * h], rest[h]);
      }
      rest[half] *= inverse;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = index(step_, 32 * half + lane);
      if (i >= p_.n) continue;
      publish(slot(i), rest[half]);
      if (!isfinite(rest[half])) note_not_finite();
    }
  }

  __device__ __forceinline__ void check_unread() const {
    bool is_finite = true;
    for (int step = step_; step < steps(); ++step) {
      Entries entries;
      load(entries, step);
#pragma unroll
      for (int i = 0; i < kEach; ++i) is_finite &= isfinite(entries[i]);
    }
    if (!is_finite) note_not_finite();
  }

  const VectorParams& p_;
  Shared& shared_;
  int step_, vector_;
};

__device__ __forceinline__ void solve_vector(const VectorParams& p) { VectorPanel(p).run(); }

}  // namespace solver
