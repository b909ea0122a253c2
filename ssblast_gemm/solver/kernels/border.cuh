// Finishes the border of a factored diagonal block, L below it and U to its right, and packs both
// for the updates. Also inverts the diagonal blocks for the triangular solves.
#pragma once

#include "solver/kernels/lines.cuh"
#include "solver/kernels/pack.cuh"

namespace solver {

// As gpu/operations.py numbers them.
enum class Method : int { pivoted, unpivoted, cholesky };

struct BorderParams {
  float* corner;  // of the diagonal block: in the work array, unless another rank has sent it
  float* beside;  // where U starts in the work array; null if Cholesky is not to store it
  const float* columns;  // where the pivoting panel left L
  unsigned* alarm;       // set if a multiplier that no search has bounded is over the limit
  long long corner_pitch, work_pitch;
  int column_pitch;
  int upper_tiles;  // those of L follow them in the grid
  Method method;
  float multiplier_limit;
  Packed lower, upper;
};

template <class Format>
concept HasLineScales = requires(Packed to) { Format::scale_so_far(to, 0); };

template <class Field, class Format, int kLines>
class Border {
  using T = typename Field::Work;
  using Real = typename Field::Real;
  using Tile = LineTile<T, kLines>;
  static constexpr int kWidth = kPanel<T>;
  static constexpr bool kIsComplex = sizeof(T) > sizeof(Real);

 public:
  __device__ Border(const BorderParams& p, int tile)
      : p_(p), tile_(shared_as<Tile>()), first_(tile * kLines) {}

  __device__ __forceinline__ void finish_upper() {
    Tile::template for_each<Line::column>([&](int n, int i) { tile_.at[n][i] = right(n, i); });
    tile_.template solve<Line::column>(p_.corner, p_.corner_pitch);
    Tile::template for_each<Line::column>([&](int n, int i) { right(n, i) = tile_.at[n][i]; });
    pack<Line::column>([&](int n, int i) { return tile_.at[n][i]; });
  }

  __device__ __forceinline__ void finish_lower() {
    if (p_.method == Method::pivoted) {
      Tile::template for_each<Line::column>([&](int n, int i) {
        const float* plane = p_.columns + i * kWords<T> * p_.column_pitch;
        tile_.at[n][i] = load_words<T>(plane + kWidth + first_ + n, p_.column_pitch);
      });
      __syncthreads();
    } else {
      Tile::template for_each<Line::row>([&](int n, int i) { tile_.at[n][i] = below(n, i); });
      tile_.template solve<Line::row>(p_.corner, p_.work_pitch);
    }
    bool too_large = false;
    Tile::template for_each<Line::row>([&](int n, int i) {
      below(n, i) = tile_.at[n][i];
      too_large |= !(pivot_size(tile_.at[n][i]) <= p_.multiplier_limit);
    });
    if (too_large && p_.method != Method::pivoted) *p_.alarm = 1;
    if (p_.method == Method::cholesky) return mirror();
    pack<Line::row>([&](int n, int i) { return tile_.at[n][i]; });
  }

 private:
  __device__ T& below(int line, int i) const {
    return reinterpret_cast<T*>(p_.corner + (kWidth + first_ + line) * p_.work_pitch)[i];
  }
  __device__ T& right(int line, int i) const {
    return reinterpret_cast<T*>(p_.beside + i * p_.work_pitch)[first_ + line];
  }

  // The factors are stored as L and U = D L^H, so the solves are those of LU. The updates use the
  // Cholesky factor L D^1/2, whose entries are bounded.
  __device__ __forceinline__ void mirror() {
    const auto pivot = [&](int i) { return real_part(tile_.triangle.diagonal(i)); };
    if (p_.beside) {
      Tile::template for_each<Line::column>(
          [&](int n, int i) { right(n, i) = conjugate(tile_.at[n][i]) * pivot(i); });
    }
    constexpr int kVector = Tile::kVector;
    Real roots[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) roots[i] = sqrt(pivot(threadIdx.x % 32 * kVector + i));
    const auto factor = [&](int n, int i) { return tile_.at[n][i] * roots[i % kVector]; };
    pack<Line::row>(factor);
    // For a real matrix, both operands are the same array.
    if (kIsComplex) pack<Line::column>([&](int n, int i) { return conjugate(factor(n, i)); });
  }

  // A complex column of U becomes two real ones, which give the product's real and imaginary parts.
  template <Line kLine, class Read>
  __device__ __forceinline__ void pack(Read read) const {
    const Packed& to = kLine == Line::row ? p_.lower : p_.upper;
    const unsigned first = threadIdx.x % 32 * Tile::kVector;
    const auto value = [&](int n, unsigned i) { return read(n, first + i) * to.outer_scale; };
    constexpr int kRows = kIsComplex && kLine == Line::column ? 2 : 1;
    const auto row_of = [&](int turn) {
      const int n = turn / kRows * kLineWarps + threadIdx.x / 32;
      return kRows * (to.first_row + first_ + n) + turn % kRows;
    };
    float scales = 0;
    if constexpr (HasLineScales<Format>) {
      scales = Format::scale_so_far(to, row_of(threadIdx.x % (kRows * kLines / kLineWarps)));
    }
#pragma unroll 2
    for (int line = 0; line < kLines / kLineWarps; ++line) {
      const int n = line * kLineWarps + threadIdx.x / 32;
      Vector<Real> reals, turned;
#pragma unroll
      for (int i = 0; i < Tile::kVector; ++i) {
        if constexpr (!kIsComplex) {
          reals.at[i] = value(n, i);
        } else {
          const T z = value(n, i);
          reals.at[2 * i] = z.re, reals.at[2 * i + 1] = kLine == Line::row ? z.im : -z.im;
          turned.at[2 * i] = z.im, turned.at[2 * i + 1] = z.re;
        }
      }
      pack_row(to, row_of(kRows * line), reals, scales, kRows * line);
      if constexpr (kRows == 2) pack_row(to, row_of(2 * line + 1), turned, scales, 2 * line + 1);
    }
  }

  // Lane `turn` holds the row's scale so far. No lambda: NVRTC 12 would check both branches.
  __device__ __forceinline__ static void pack_row(const Packed& to, int row, Vector<Real> reals,
                                                  float scales, int turn) {
    if constexpr (HasLineScales<Format>) {
      Format::pack(to, row, operand(reals), __shfl_sync(kAllLanes, scales, turn));
    } else {
      Format::pack(to, row, operand(reals));
    }
  }

  __device__ static float4 operand(Vector<float> v) { return {v.at[0], v.at[1], v.at[2], v.at[3]}; }
  __device__ static double2 operand(Vector<double> v) { return {v.at[0], v.at[1]}; }

  const BorderParams& p_;
  Tile& tile_;
  const int first_;
};

template <class Field, class Format, int kLines>
__device__ __forceinline__ void finish_border(const BorderParams& p) {
  const bool is_upper = blockIdx.x < p.upper_tiles;
  Border<Field, Format, kLines> border(p, is_upper ? blockIdx.x : blockIdx.x - p.upper_tiles);
  follow_previous_kernel();
  if (is_upper) {
    border.finish_upper();
  } else {
    border.finish_lower();
  }
}

struct InvertParams {
  const float* work;
  float* inverses;  // for each diagonal block, the inverse of its L and then of its U, row-major
  const int* order;
  int* kept_order;  // a copy that outlasts the factorization's scratch
  long long work_pitch;
};

template <class T, Line kLine>
__device__ __forceinline__ void invert_triangle(const InvertParams& p) {
  using Tile = LineTile<T, 32>;
  constexpr int kWidth = kPanel<T>;
  Tile& tile = shared_as<Tile>();
  const int block = blockIdx.x, first = blockIdx.y * 32;
  Tile::template for_each<kLine>(
      [&](int n, int i) { tile.at[n][i] = T{first + n == i ? 1.f : 0.f}; });
  tile.template solve<kLine>(p.work + block * (kWidth * p.work_pitch + kPanelWords), p.work_pitch);
  auto& inverse = reinterpret_cast<T(*)[kWidth][kWidth]>(p.inverses)[2 * block + blockIdx.z];
  Tile::template for_each<kLine>([&](int n, int i) {
    (kLine == Line::row ? inverse[first + n][i] : inverse[i][first + n]) = tile.at[n][i];
  });
}

// The grid is (diagonal blocks, tiles of 32 lines, 2).
template <class Field>
__device__ __forceinline__ void invert_diagonal(const InvertParams& p) {
  const int row = (blockIdx.x * gridDim.y + blockIdx.y) * 32 + threadIdx.x;
  follow_previous_kernel();
  if (blockIdx.z == 0) {
    if (threadIdx.x < 32) p.kept_order[row] = p.order[row];
    invert_triangle<typename Field::Work, Line::column>(p);
  } else {
    invert_triangle<typename Field::Work, Line::row>(p);
  }
}

}  // namespace solver
