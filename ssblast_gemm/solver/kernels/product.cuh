// Float64 products of the scaled A, or of its transpose, with kVectors vectors in one pass over A.
//
// Runs of kRun terms are summed plainly and the runs with compensation, so the error does not grow
// with n. |A||x| and the rows' checksums can be taken in the same pass.
#pragma once

#include "solver/kernels/scalar.cuh"

namespace solver {

struct ProductParams {
  const void* matrix;
  const void* vectors;         // [count][inputs]
  const double* input_scale;   // or null
  const double* output_scale;  // or null
  void* products;              // [split][count][outputs]; only the transposed product is split
  double* magnitudes;          // likewise
  const unsigned long long* weights;  // these two only where the checksum is taken
  unsigned long long* checksums;
  long long pitch;
  int inputs, outputs;  // the vectors' lengths, which differ for a strip of A's rows
  int count;
  const int* demand;  // if not null and zero, there is nothing to do
};

constexpr int kProductRows = 2, kRun = 8;

template <class Wide, int kVectors, bool kMagnitudes>
class DotProducts {
 public:
  __device__ __forceinline__ void add(Wide a, const Wide (&x)[kVectors],
                                      const double (&sizes)[kVectors]) {
    const double size = kMagnitudes ? rough_magnitude(a) : 0.0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      run_[v] = multiply_add(a, x[v], run_[v]);
      if (kMagnitudes) magnitudes_[v] += size * sizes[v];
    }
  }

  // Kahan's summation: the next run starts from what this addition lost.
  __device__ __forceinline__ void end_run() {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Wide sum = sums_[v] + run_[v];
      run_[v] = run_[v] - (sum - sums_[v]);
      sums_[v] = sum;
    }
  }

  // Knuth's exact sum keeps what each addition loses. Where one term carries a row, as a dominant
  // diagonal does, five more roundings of it would often cost another cycle of refinement.
  __device__ __forceinline__ void sum_over_warp() {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      for (int step = 16; step; step /= 2) {
        const Wide own = sums_[v], other = from_lane(own, step), sum = own + other;
        const Wide taken = sum - own, lost = (own - (sum - taken)) + (other - taken);
        sums_[v] = sum;
        run_[v] = run_[v] + from_lane(run_[v], step) + lost;
      }
      if (kMagnitudes) magnitudes_[v] = warp_sum(magnitudes_[v]);
    }
  }

  __device__ __forceinline__ void store(const ProductParams& p, int split, int i) const {
    const double scale = p.output_scale ? p.output_scale[i] : 1.0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int vector = blockIdx.z * kVectors + v;
      if (vector >= p.count) break;
      const long long place = (static_cast<long long>(split) * p.count + vector) * p.outputs + i;
      static_cast<Wide*>(p.products)[place] = (sums_[v] + run_[v]) * scale;
      if (kMagnitudes) p.magnitudes[place] = magnitudes_[v] * scale;
    }
  }

 private:
  Wide sums_[kVectors] = {}, run_[kVectors] = {};
  double magnitudes_[kVectors] = {};
};

// Adds terms first, first + step, ... below `end` to each of kLines dot products, and
// shows them to `visit`.
template <class Wide, int kVectors, bool kMagnitudes, int kLines, class Element, class Visit>
__device__ __forceinline__ void sum_terms(const ProductParams& p,
                                          DotProducts<Wide, kVectors, kMagnitudes> (&dots)[kLines],
                                          int first, int step, int end, Element element,
                                          Visit visit) {
  const Wide* vectors[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const long long vector = min(static_cast<int>(blockIdx.z) * kVectors + v, p.count - 1);
    vectors[v] = static_cast<const Wide*>(p.vectors) + vector * p.inputs;
  }
  for (int start = first; start < end; start += kRun * step) {
    Wide a[kRun][kLines];
#pragma unroll
    for (int t = 0; t < kRun * kLines; ++t) {
      const int j = start + t / kLines * step;
      a[t / kLines][t % kLines] = j < end ? element(t % kLines, j) : Wide{};
    }
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      const int j = min(start + t * step, end - 1);
      const double scale = p.input_scale ? p.input_scale[j] : 1.0;
      Wide x[kVectors];
      double sizes[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        x[v] = vectors[v][j] * scale;
        sizes[v] = kMagnitudes ? rough_magnitude(x[v]) : 0.0;
      }
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        dots[line].add(a[t][line], x, sizes);
        visit(line, j, a[t][line]);
      }
    }
#pragma unroll
    for (int line = 0; line < kLines; ++line) dots[line].end_run();
  }
}

// A warp takes kProductRows rows.
template <class Field, int kVectors, bool kMagnitudes, bool kChecksum = false>
__device__ __forceinline__ void multiply(const ProductParams& p) {
  using Wide = typename Field::Wide;
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * kProductRows;
  follow_previous_kernel();
  if (first >= p.outputs || (p.demand && !*p.demand)) return;
  DotProducts<Wide, kVectors, kMagnitudes> dots[kProductRows];
  unsigned long long checksums[kProductRows] = {};
  const auto element = [&](int r, int j) {
    return static_cast<const Wide*>(p.matrix)[min(first + r, p.outputs - 1) * p.pitch + j];
  };
  sum_terms(p, dots, threadIdx.x % 32, 32, p.inputs, element, [&](int r, int j, Wide a) {
    if constexpr (kChecksum) checksums[r] += checksum_term(a, p.weights, j);
  });
#pragma unroll
  for (int r = 0; r < kProductRows; ++r) {
    dots[r].sum_over_warp();
    if constexpr (kChecksum) checksums[r] = warp_sum(checksums[r]);
    if (threadIdx.x % 32 != 0 || first + r >= p.outputs) continue;
    dots[r].store(p, 0, first + r);
    if constexpr (kChecksum) p.checksums[first + r] = checksums[r];
  }
}

// A thread takes one column, over the rows of split blockIdx.y.
template <class Field, int kVectors, bool kMagnitudes>
__device__ __forceinline__ void multiply_transposed(const ProductParams& p) {
  using Wide = typename Field::Wide;
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  follow_previous_kernel();
  if (column >= p.outputs || (p.demand && !*p.demand)) return;
  const int rows = (p.inputs + gridDim.y - 1) / gridDim.y, first = blockIdx.y * rows;
  DotProducts<Wide, kVectors, kMagnitudes> dots[1];
  sum_terms(
      p, dots, first, 1, min(first + rows, p.inputs),
      [&](int, int i) { return static_cast<const Wide*>(p.matrix)[i * p.pitch + column]; },
      [](int, int, Wide) {});
  dots[0].store(p, blockIdx.y, column);
}

}  // namespace solver
