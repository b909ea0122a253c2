// triangle.cuh's substitution for real float32, with its products on the tensor cores (sm_80).
//
// Each value is split into two tf32 terms, which keep 22 bits as fp16x2 does. A warp takes 16
// lines, a chunk of 32 columns at a time, and waits for no other warp. Runs of 8 columns are solved
// by plain substitution, so nothing is inverted.
#pragma once

#include "gemm/kernels/ptx/mma_sync.cuh"
#include "solver/kernels/triangle.cuh"

namespace solver {

template <int kCount>
struct Tf32Terms {
  unsigned high[kCount], low[kCount];  // the tensor cores ignore the last 13 bits

  __device__ explicit Tf32Terms(const float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      high[i] = __float_as_uint(values[i]) + 0x1000 & 0xFFFFE000;
      low[i] = __float_as_uint(values[i] - __uint_as_float(high[i]));
    }
  }
};

// A 16 x 8 sum. Lane 4g + t holds columns 2t and 2t + 1 of line g, and then of line g + 8.
struct Tf32Sum {
  float large[4] = {}, small[4] = {};

  __device__ __forceinline__ void add(const Tf32Terms<4>& a, const Tf32Terms<2>& b) {
    constexpr auto kTf32 = gemm::Element::tf32;
    gemm::ptx::mma_16x8<kTf32, kTf32>(small, a.low, b.high[0], b.high[1]);
    gemm::ptx::mma_16x8<kTf32, kTf32>(small, a.high, b.low[0], b.low[1]);
    // The tensor cores truncate their sums, which would bias a long one.
    float product[4] = {};
    gemm::ptx::mma_16x8<kTf32, kTf32>(product, a.high, b.high[0], b.high[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) large[i] += product[i];
  }
};

class Tf32Triangle {
  static constexpr int kChunk = 32, kChunks = kPanelWords / kChunk, kRuns = kChunk / 8;
  using Square = float[kChunk * kChunk];

 public:
  template <Line kLine>
  __device__ __forceinline__ void load(const float* corner, long long pitch) {
    const unsigned row = threadIdx.x / 8, column = threadIdx.x % 8 * 4;
#pragma unroll
    for (int to = 0; to < kChunks; ++to) {
#pragma unroll
      for (int from = 0; from <= to; ++from) {
        const int down = kLine == Line::row ? from : to, across = kLine == Line::row ? to : from;
        const auto weights = *reinterpret_cast<const Vector<float>*>(
            corner + (down * kChunk + row) * pitch + across * kChunk + column);
        Square& square = squares_[index(to, from)];
        if constexpr (kLine == Line::row) {
          reinterpret_cast<Vector<float>&>(square[place(row, column)]) = weights;
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) square[place(column + i, row)] = weights.at[i];
        }
      }
    }
  }

  __device__ float diagonal(int i) const {
    return squares_[index(i / kChunk, i / kChunk)][place(i % kChunk, i % kChunk)];
  }

  // Begins and ends with a barrier.
  template <Line kLine, int kLines>
  __device__ __forceinline__ void solve(float (&lines)[kLines][kPanelWords + 1]) const {
    __syncthreads();
    if (threadIdx.x / 32 < kLines / 16) {
      float *upper = lines[threadIdx.x / 32 * 16 + g()], *lower = upper + 8 * (kPanelWords + 1);
#pragma unroll 1
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        Tf32Sum sums[kRuns];
#pragma unroll 1
        for (int from = 0; from < chunk; ++from) {
          add_chunk(sums, upper + from * kChunk, lower + from * kChunk,
                    squares_[index(chunk, from)]);
        }
        solve_chunk<kLine>(sums, upper + chunk * kChunk, lower + chunk * kChunk,
                           squares_[index(chunk, chunk)]);
        __syncwarp();
      }
    }
    __syncthreads();
  }

 private:
  __device__ static unsigned g() { return threadIdx.x % 32 / 4; }
  __device__ static unsigned t() { return threadIdx.x % 4; }
  __device__ static int index(int to, int from) { return to * (to + 1) / 2 + from; }
  // Swizzled, so that lanes whose `from` is 8 apart use different banks.
  __device__ static unsigned place(unsigned from, unsigned to) {
    return from * kChunk + (to ^ from & 24);
  }

  // Lane 4g + t supplies the terms `from` and `from + 1`; their order along K does not matter.
  __device__ static Tf32Terms<2> weights(const Square& square, unsigned from, int run) {
    const float* first = &square[place(from, 8 * run + g())];
    return Tf32Terms<2>({first[0], first[kChunk]});
  }

  __device__ __forceinline__ static void add_chunk(Tf32Sum (&sums)[kRuns], const float* upper,
                                                   const float* lower, const Square& square) {
#pragma unroll
    for (int step = 0; step < kChunk / 8; ++step) {
      const unsigned k = 8 * t() + 2 * step;
      const Tf32Terms<4> x({upper[k], lower[k], upper[k + 1], lower[k + 1]});
#pragma unroll
      for (int run = 0; run < kRuns; ++run) sums[run].add(x, weights(square, k, run));
    }
  }

  template <Line kLine>
  __device__ __forceinline__ static void solve_chunk(Tf32Sum (&sums)[kRuns], float* upper,
                                                     float* lower, const Square& square) {
    float x[kRuns][4];
    const auto entry = [&](int run, int i) -> float& {
      return (i < 2 ? upper : lower)[8 * run + 2 * t() + i % 2];
    };
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) x[i / 4][i % 4] = entry(i / 4, i % 4);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int i = 0; i < 4; ++i) x[run][i] -= sums[run].large[i] + sums[run].small[i];
      solve_run<kLine>(x[run], square, 8 * run);
      const Tf32Terms<4> solved({x[run][0], x[run][2], x[run][1], x[run][3]});
#pragma unroll
      for (int later = run + 1; later < kRuns; ++later) {
        sums[later].add(solved, weights(square, 8 * run + 2 * t(), later));
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) entry(i / 4, i % 4) = x[i / 4][i % 4];
  }

  // The four lanes of a line solve their pairs of columns in turn.
  template <Line kLine>
  __device__ __forceinline__ static void solve_run(float (&x)[4], const Square& square, int first) {
    const unsigned own = first + 2 * t();
    const auto weight = [&](unsigned from, int to) { return square[from * kChunk + 2 * t() + to]; };
    const float coupling = weight(own, 1);
    const float left = kLine == Line::row ? reciprocal(weight(own, 0)) : 1;
    const float right = kLine == Line::row ? reciprocal(weight(own + 1, 1)) : 1;
#pragma unroll
    for (int turn = 0; turn < 4; ++turn) {
      const int from = first + 2 * turn;
      const float weights[2][2] = {{weight(from, 0), weight(from, 1)},
                                   {weight(from + 1, 0), weight(from + 1, 1)}};
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const float one = x[i] * left, other = (x[i + 1] - one * coupling) * right;
        if (turn == 3) {
          x[i] = one, x[i + 1] = other;
          continue;
        }
        const float solved[2] = {__shfl_sync(kAllLanes, one, turn, 4),
                                 __shfl_sync(kAllLanes, other, turn, 4)};
#pragma unroll
        for (int to = 0; to < 2; ++to) {
          const float rest = x[i + to] - solved[0] * weights[0][to] - solved[1] * weights[1][to];
          x[i + to] = t() > turn ? rest : x[i + to];
        }
      }
    }
  }

  alignas(16) Square squares_[kChunks * (kChunks + 1) / 2];
};

}  // namespace solver
