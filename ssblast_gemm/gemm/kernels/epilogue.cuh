// Turns sums held in registers into elements of C: alpha, scales, beta, rounding and edges.
//
// A Layout says where a thread's values lie: value i is row(i) rows and column(i) columns from the
// first, and they come in runs of kRun consecutive columns. The last value is the farthest in both.
#pragma once

#include "gemm/kernels/digits.cuh"
#include "gemm/kernels/elements.cuh"
#include "gemm/kernels/params.cuh"
#include "gemm/kernels/ptx/convert.cuh"

namespace gemm {

// The accumulators of mma.sync and wgmma: 16 rows to a warp, four values to 8 columns.
struct MmaLayout {
  static constexpr int kRun = 2;
  __host__ __device__ static constexpr int row(int i) { return i / 2 % 2 * 8; }
  __host__ __device__ static constexpr int column(int i) { return i / 4 * 8 + i % 2; }
  __device__ static int first_row(int lane) { return lane / 4; }
  __device__ static int first_column(int lane) { return lane % 4 * 2; }
};

// Consecutive columns of one row.
template <int kRunLength>
struct RowLayout {
  static constexpr int kRun = kRunLength;
  __host__ __device__ static constexpr int row(int) { return 0; }
  __host__ __device__ static constexpr int column(int i) { return i; }
};

// kCount consecutive elements of C, moved as one.
template <Element kOut, int kCount>
struct alignas(kCount* bytes_of(kOut)) Run {
  using Value = Sum<kOut>;
  static constexpr bool kIs16Bit = bytes_of(kOut) == 2;
  static constexpr bool kPaired = kIs16Bit && kCount % 2 == 0;
  using Word = typename Choose<kIs16Bit && !kPaired, unsigned short, unsigned>::Type;

  typename Choose<kIs16Bit, Word, Value>::Type words[kPaired ? kCount / 2 : kCount];

  __device__ static Run rounded_from(const Value* values) {
    Run run;
#pragma unroll
    for (int i = 0; i < kCount; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        run.words[i / 2] = ptx::round_pair<kOut>(values[i], values[i + 1]);
      } else if constexpr (kIs16Bit) {
        run.words[i] = static_cast<Word>(ptx::round_pair<kOut>(values[i], 0.0f));
      } else {
        run.words[i] = values[i];
      }
    }
    return run;
  }

  __device__ Value operator[](int i) const {
    if constexpr (kIs16Bit) {
      return ptx::widen<kOut>(kPaired ? words[i / 2] >> i % 2 * 16 : words[i]);
    } else {
      return words[i];
    }
  }
};

// kAppliesScales is false where the main loop has applied scale_a and scale_b already.
//
// A float64 C takes the fixed-point sums of digits.cuh. Beta is then 1, alpha and the scales, one
// for each row, are powers of two, and the rows of C are whole, aligned pairs of elements.
template <Element kOut, bool kAppliesScales>
class Epilogue {
 public:
  using Value = Sum<kOut>;

  // `first_row` shifts C down: each split of K has its own matrix of partial sums.
  __device__ explicit Epilogue(const Product& product, long long first_row = 0)
      : product_(product),
        c_(static_cast<Single*>(product.c.data) + first_row * product.c.row_stride) {
    if constexpr (kInteger) {
      factor_ = product.integer_alpha;
    } else if constexpr (kAppliesScales && !kDigits) {
      factor_ = product.alpha * uniform_part(product.a.scale) * uniform_part(product.b.scale);
    } else {
      factor_ = product.alpha;
    }
  }

  __device__ Value beta() const {
    if constexpr (kInteger) {
      return product_.integer_beta;
    } else {
      return product_.beta;
    }
  }

  __device__ bool contains(int row, int column) const {
    return row < product_.m && column < product_.n;
  }

  // Applies alpha and the scales to sums, of which the first belongs at (row, column).
  template <class Layout, int kCount, class Accumulator>
  __device__ __forceinline__ void scale(Value (&values)[kCount], const Accumulator* sums, int row,
                                        int column) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kInteger) {
        values[i] = multiply_add(sums[i], factor_, 0);
      } else if constexpr (kDigits) {
        const float a = product_.a.scale.data[min(row + Layout::row(i), product_.m - 1)];
        const float b = product_.b.scale.data[min(column + Layout::column(i), product_.n - 1)];
        const unsigned steps = exponent_step(product_.alpha) + exponent_step(a) + exponent_step(b);
        values[i] = scaled_fixed_point(sums[i], steps);
      } else {
        values[i] = static_cast<float>(sums[i]) * factor_;
      }
    }
    if constexpr (kAppliesScales && !kInteger && !kDigits) {
      if (const Scale& a = product_.a.scale; a.row_stride) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          values[i] *= a.data[min(row + Layout::row(i), product_.m - 1) * a.row_stride];
        }
      }
      if (const Scale& b = product_.b.scale; b.row_stride) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          values[i] *= b.data[min(column + Layout::column(i), product_.n - 1) * b.row_stride];
        }
      }
    }
  }

  // Updates C from kCount sums.
  template <class Layout, int kCount, class Accumulator>
  __device__ __forceinline__ void store(const Accumulator* sums, int row, int column) const {
    Value values[kCount];
    scale<Layout>(values, sums, row, column);
    store_scaled<Layout, kCount>(values, row, column);
  }

  // The same, from the results of `scale`, which it overwrites.
  template <class Layout, int kCount>
  __device__ __forceinline__ void store_scaled(Value* values, int row, int column) const {
    if constexpr (kDigits) {
      add<Layout, kCount>(values, row, column);
    } else if (contains(row, column)) {
      update_from<Layout, kCount>(values, row, column);
    }
  }

  // Writes results of `scale` to a box for TMA to store: rows of 128 bytes, swizzled.
  template <class Layout, int kCount>
  __device__ __forceinline__ static void stage(const Value* values, unsigned char* box, int box_row,
                                               int box_column) {
    using Stored = Run<kOut, Layout::kRun>;
#pragma unroll
    for (int i = 0; i < kCount; i += Layout::kRun) {
      const int line = box_row + Layout::row(i);
      const int byte = (box_column + Layout::column(i)) * bytes_of(kOut);
      *reinterpret_cast<Stored*>(box + line * 128 + (byte ^ (line & 7) * 16)) =
          Stored::rounded_from(values + i);
    }
  }

 private:
  using Single = Run<kOut, 1>;
  static constexpr bool kInteger = is_integer(kOut), kDigits = kOut == Element::f64;

  __device__ static float uniform_part(const Scale& scale) {
    return scale.data && !scale.row_stride ? *scale.data : 1.0f;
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

  template <class Layout, int kCount>
  __device__ __forceinline__ void update_from(Value* values, int row, int column) const {
    const Output& c = product_.c;
    Single* first = c_ + row * c.row_stride + column * c.column_stride;
    const int rows = product_.m - row, columns = product_.n - column;
    const bool inside = Layout::row(kCount - 1) < rows && Layout::column(kCount - 1) < columns;
    const bool aligned =
        c.column_stride == 1 && c.row_stride % Layout::kRun == 0 &&
        reinterpret_cast<unsigned long long>(first) % sizeof(Run<kOut, Layout::kRun>) == 0;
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
  Value factor_;
};

}  // namespace gemm
