// Turns sums held in registers into elements of C: alpha, scales, bias, activation, beta, rounding
// and edges.
#pragma once

#include "gemm/kernels/activation.cuh"
#include "gemm/kernels/digits.cuh"
#include "gemm/kernels/layouts.cuh"
#include "gemm/kernels/ptx/async_copy.cuh"
#include "gemm/kernels/run.cuh"
#include "gemm/kernels/scheduler.cuh"

namespace gemm {

// Rows and columns are those of the sums throughout. A gate makes C only half as wide.
//
// A float64 C takes the fixed-point sums of digits.cuh. Beta is then 1, alpha and the scales, one
// for each row, are powers of two, and the rows of C are whole, aligned pairs of elements.
template <class Config>
class Epilogue {
 public:
  static constexpr Element kOut = Config::kOut;
  using Value = Sum<kOut>;
  // The sums that make one element of C.
  static constexpr int kFold = Config::kActivation == Activation::silu_gate ? 2 : 1;
  static constexpr bool kGroups = Config::kStacking == Stacking::groups;

  // `first_row` shifts C down: each split of K has its own matrix of partial sums.
  __device__ explicit Epilogue(const Product& product, long long first_row = 0)
      : product_(product),
        c_(static_cast<Single*>(product.c.data) + first_row * product.c.row_stride),
        factor_(uniform_factor()) {}

  // Must come before the first use for a tile.
  __device__ __forceinline__ void move_to(const Tile& tile) {
    if constexpr (Config::kStacking != Stacking::none) {
      member_ = tile.member;
      end_row_ = tile.end_row;
      factor_ = uniform_factor();
    }
  }

  // Brings a tile's bias into the L1 cache, as a miss would queue behind the next tile's operands.
  // A warp copies a word of each sector to `sink`, since PTX's own prefetch gains nothing.
  __device__ __forceinline__ void prefetch_bias(const Tile& tile, int lane, unsigned* sink) const {
    constexpr int kInWord = 4 / bytes_of(Config::kBias);
    const int offset = lane * 8 * kInWord;
    const bool is_inside = offset < Config::kTileN && tile.column + offset + kInWord <= product_.n;
    const auto* own = bias(tile.member) + tile.column + offset;
    if (!product_.bias.along_rows && is_inside && is_aligned(own, 4)) ptx::copy_4_async(sink, own);
  }

  __device__ Value beta() const {
    if constexpr (kInteger) {
      return product_.integer_beta;
    } else {
      return product_.beta;
    }
  }

  __device__ int end_row() const { return kGroups ? end_row_ : product_.m; }

  __device__ bool contains(int row, int column) const {
    return (row < end_row()) & (column < product_.n);
  }

  // Where the box that starts at these sums starts in C's tensor map.
  __device__ Corner<Config::kStacking> corner(int row, int column) const {
    return {column / kFold, row, kGroups ? 0 : member_};
  }

  // Whether the tile has one factor throughout, and any bias can be read in pairs of columns.
  __device__ bool is_simple(const Tile& tile) const {
    if (kScalesA && product_.a.scale.row_stride) return false;
    if (kScalesB && product_.b.scale.row_stride) return false;
    if constexpr (Config::kBias == Element::none) {
      return true;
    } else {
      return !product_.bias.along_rows && Config::kTileN <= product_.n - tile.column &&
             is_aligned(bias(member_), 2 * bytes_of(Config::kBias));
    }
  }

  // Does all but beta's part to sums, of which the first belongs at (row, column). kSimple promises
  // that their tile `is_simple`.
  template <class Layout, bool kSimple = false, int kCount, class Accumulator>
  __device__ __forceinline__ void finish(Value (&values)[kCount], const Accumulator* sums, int row,
                                         int column) const {
    Value scaled[kCount * kFold];
    scale<Layout, kSimple>(scaled, sums, row, column);
    if constexpr (Config::kBias != Element::none) add_bias<Layout, kSimple>(scaled, row, column);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = scaled[i * kFold];
      if constexpr (Config::kActivation != Activation::none) {
        values[i] = activate<Config::kActivation>(values[i]);
      }
      if constexpr (kFold == 2) values[i] *= scaled[2 * i + 1];
    }
  }

  // Updates C from kCount sums.
  template <class Layout, int kCount, class Accumulator>
  __device__ __forceinline__ void store(const Accumulator* sums, int row, int column) const {
    Value values[kCount / kFold];
    finish<Layout>(values, sums, row, column);
    store_finished<Layout, kCount / kFold>(values, row, column);
  }

  // The same, from kCount results of `finish`, which it overwrites.
  template <class Layout, int kCount>
  __device__ __forceinline__ void store_finished(Value* values, int row, int column) const {
    if constexpr (kWide) {
      add<Layout, kCount>(values, row, column);
    } else if (contains(row, column)) {
      update_from<Folded<Layout, kFold>, kCount>(values, row, column / kFold);
    }
  }

  // Where a byte of a line lies in a box: swizzled rows of kRowBytes, for TMA to store.
  template <int kRowBytes>
  __device__ static int in_box(int line, int byte) {
    return line * kRowBytes + (byte ^ (kRowBytes == 128 ? line & 7 : line >> 1 & 3) * 16);
  }

  // Writes results of `finish` to a box.
  template <class Layout, int kCount, int kRowBytes>
  __device__ __forceinline__ static void stage(const Value* values, unsigned char* box, int box_row,
                                               int box_column) {
    using Place = Folded<Layout, kFold>;
    using Stored = Run<kOut, Place::kRun>;
#pragma unroll
    for (int i = 0; i < kCount; i += Place::kRun) {
      const int byte = (box_column / kFold + Place::column(i)) * bytes_of(kOut);
      *reinterpret_cast<Stored*>(box + in_box<kRowBytes>(box_row + Place::row(i), byte)) =
          Stored::rounded_from(values + i);
    }
  }

  // In TMA's place, a warp stores those rows of a box that lie in the group. Beta must be 0.
  template <int kRowBytes>
  __device__ __forceinline__ void store_box(const unsigned char* box, int row, int column,
                                            int first_line, int lines) const {
    constexpr int kUnits = kRowBytes / 16;
    const int lane = threadIdx.x % 32, byte = lane % kUnits * 16;
    const int own_column = column / kFold + byte / bytes_of(kOut);
    const int end_line = own_column < product_.n / kFold ? min(lines, end_row_ - row) : 0;
#pragma unroll 1
    for (int line = first_line + lane / kUnits; line < end_line; line += 32 / kUnits) {
      *reinterpret_cast<uint4*>(c_ + (row + line) * product_.c.row_stride + own_column) =
          *reinterpret_cast<const uint4*>(box + in_box<kRowBytes>(line, byte));
    }
  }

  // One warp of every CTA calls this, to clear the rows of a new C that no group has.
  __device__ __forceinline__ static void clear_rest(const Product& product, int lane) {
    if (!kGroups || !product.stack.clears_rest) return;
    int end = 0;
    for (int i = lane; i < product.stack.members; i += 32) end = max(end, product.stack.ends[i]);
    for (int flip = 1; flip < 32; flip *= 2) end = max(end, __shfl_xor_sync(~0u, end, flip));
    for (long long row = 1ll * end + blockIdx.x; row < product.m; row += gridDim.x) {
      Single* first = static_cast<Single*>(product.c.data) + row * product.c.row_stride;
      for (int i = lane; i < product.n / kFold; i += 32) first[i * product.c.column_stride] = {};
    }
  }

 private:
  using Single = Run<kOut, 1>;
  static constexpr bool kInteger = is_integer(kOut), kWide = kOut == Element::f64;
  // With scales along K, the main loop has applied those of each 8-bit operand.
  static constexpr bool kScalesB = !Config::kScalesAlongK && !kInteger && !kWide;
  static constexpr bool kScalesA = kScalesB || kHasWeights<Config>;

  __device__ static bool is_aligned(const void* address, int bytes) {
    return reinterpret_cast<unsigned long long>(address) % bytes == 0;
  }

  __device__ static const float* factors(const Scale& scale, int member) {
    return scale.data + member * scale.member_stride;
  }

  __device__ const Run<Config::kBias, 1>* bias(int member) const {
    return static_cast<const Run<Config::kBias, 1>*>(product_.bias.data) +
           member * product_.bias.member_stride;
  }

  __device__ Value uniform_factor() const {
    if constexpr (kInteger) return product_.integer_alpha;
    const auto part = [&](const Scale& scale) {
      return scale.data && !scale.row_stride ? *factors(scale, member_) : 1.0f;
    };
    float factor = product_.alpha;
    if constexpr (kScalesA) factor *= part(product_.a.scale);
    if constexpr (kScalesB) factor *= part(product_.b.scale);
    return factor;
  }

  template <class Layout, bool kSimple, int kCount, class Accumulator>
  __device__ __forceinline__ void scale(Value (&values)[kCount], const Accumulator* sums, int row,
                                        int column) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kInteger) {
        values[i] = multiply_add(sums[i], factor_, 0);
      } else if constexpr (kWide) {
        const float a = product_.a.scale.data[min(row + Layout::row(i), product_.m - 1)];
        const float b = product_.b.scale.data[min(column + Layout::column(i), product_.n - 1)];
        const unsigned steps = exponent_step(product_.alpha) + exponent_step(a) + exponent_step(b);
        values[i] = scaled_fixed_point(sums[i], steps);
      } else {
        static_assert(sizeof(Accumulator) == 4, "only a float64 C takes fixed-point sums");
        values[i] = static_cast<float>(sums[i]) * factor_;
      }
    }
    if (const Scale& a = product_.a.scale; kScalesA && !kSimple && a.row_stride) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] *= factors(a, member_)[min(row + Layout::row(i), product_.m - 1) * a.row_stride];
      }
    }
    if (const Scale& b = product_.b.scale; kScalesB && !kSimple && b.row_stride) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int own_column = min(column + Layout::column(i), product_.n - 1);
        values[i] *= factors(b, member_)[own_column * b.row_stride];
      }
    }
  }

  template <class Layout, bool kSimple, int kCount>
  __device__ __forceinline__ void add_bias(float (&values)[kCount], int row, int column) const {
    constexpr int kWidth = Layout::kRun >= 2 ? 2 : 1;
    using Pair = Run<Config::kBias, kWidth>;
    const auto* all = bias(member_);
    const bool is_inside = column + Layout::column(kCount - 1) < product_.n;
    if (!kSimple && product_.bias.along_rows) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] += all[min(row + Layout::row(i), product_.m - 1)][0];
    } else if (kSimple || (is_inside && is_aligned(all, sizeof(Pair)))) {
#pragma unroll
      for (int i = 0; i < kCount; i += kWidth) {
        const Pair pair = *reinterpret_cast<const Pair*>(all + column + Layout::column(i));
#pragma unroll
        for (int j = 0; j < kWidth; ++j) values[i + j] += pair[j];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] += all[min(column + Layout::column(i), product_.n - 1)][0];
      }
    }
  }

  // Adds to a float64 C, in a converged warp.
  template <class Layout, int kCount>
  __device__ __forceinline__ void add(const double* values, int row, int column) const {
    const long long row_stride = product_.c.row_stride;
    Single* first = c_ + row * row_stride + column;
    const auto pair = [&](int i) {
      return reinterpret_cast<double2*>(first + Layout::row(i) * row_stride + Layout::column(i));
    };
    const int rows = product_.m - row, columns = product_.n - column;
    const auto is_inside = [&](int i) {
      return Layout::row(i) < rows && Layout::column(i) < columns;
    };
    double2 old[kCount / 2] = {};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if (is_inside(i)) old[i / 2] = *pair(i);
    }
    // Short of registers, the assembler would otherwise put some loads off until after a store.
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      // Marked to leave the cache first: the operands are read again long before C is.
      if (is_inside(i)) __stcs(pair(i), {old[i / 2].x + values[i], old[i / 2].y + values[i + 1]});
    }
  }

  // From here on, layouts and columns are those of C.
  template <class Layout, int kCount>
  __device__ __forceinline__ void update_from(Value* values, int row, int column) const {
    const Output& c = product_.c;
    Single* first = c_ + member_ * c.member_stride + row * c.row_stride + column * c.column_stride;
    const int rows = end_row() - row, columns = product_.n / kFold - column;
    const bool inside = Layout::row(kCount - 1) < rows && Layout::column(kCount - 1) < columns;
    const bool aligned = c.column_stride == 1 && c.row_stride % Layout::kRun == 0 &&
                         is_aligned(first, sizeof(Run<kOut, Layout::kRun>));
    if (inside && aligned) {
      update<Layout, kCount, Layout::kRun>(values, first, 1, [](int) { return true; });
    } else {
      update<Layout, kCount, 1>(values, first, c.column_stride, [=](int i) {
        return Layout::row(i) < rows && Layout::column(i) < columns;
      });
    }
  }

  template <class Layout, int kCount, int kWidth, class Predicate>
  __device__ __forceinline__ void update(Value* values, Single* first, long long column_stride,
                                         Predicate is_inside) const {
    using Stored = Run<kOut, kWidth>;
    const auto place = [&](int i) {
      return reinterpret_cast<Stored*>(first + Layout::row(i) * product_.c.row_stride +
                                       Layout::column(i) * column_stride);
    };
    // All loads come before any store, so that their latencies overlap.
    if (beta() != 0) {
      Stored old[kCount / kWidth] = {};
#pragma unroll
      for (int i = 0; i < kCount; i += kWidth) {
        if (is_inside(i)) old[i / kWidth] = *place(i);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] = multiply_add(beta(), old[i / kWidth][i % kWidth], values[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; i += kWidth) {
      if (is_inside(i)) *place(i) = Stored::rounded_from(values + i);
    }
  }

  const Product& product_;
  Single* c_;
  int member_ = 0, end_row_ = 0;
  Value factor_;
};

}  // namespace gemm
