// Cholesky's factor, a triangle's solve or inverse, or a product of triangles, in one launch.
//
// A block makes one tile of the result. It takes the products with the tiles before it in its
// lines, as other blocks finish them, and then substitutes with the diagonal block. So an entry is
// written once, no zeros are multiplied, and the diagonal blocks overlap the products of later
// tiles. The order of each sum is fixed.
#pragma once

#include "solver/kernels/ptx/exchange.cuh"
#include "solver/kernels/tiles/corner.cuh"
#include "solver/kernels/tiles/product.cuh"

namespace solver {

// With S for the source, X for the result and R for the right operand:
enum class Task {
  solve,   // X R^T = S for a triangle R
  invert,  // X R^T = I for a lower triangle R
  factor,  // X X^T = S from the lower triangle of S, where R is X
  square,  // X = R R^T for an upper triangle R
};

struct TileParams {
  View source, right, result;
  // All -1: a ticket counter; a word that is cleared if the result is not finite; and then for each
  // tile of lines the last step that is done.
  unsigned* progress;
  int lines, columns;
  int group;  // so many steps run side by side, and share their lines in the L2 cache
  int is_upper, is_unit;
  int checks_all;  // whether that word also speaks for the triangle of S that is not read
};

template <Task kTask, int kLines, bool kTransposed, bool kRightTransposed>
class Tile {
  using Product = TileProduct<kLines, kTransposed, kRightTransposed>;
  static constexpr int kPerStep = kTileColumns / kStageDepth;
  static constexpr bool kIsLower = kTask == Task::factor || kTask == Task::square;

  struct Shared {
    union {
      typename Product::Operands ring[kStages];
      Corner<kLines> corner;
    };
    unsigned word;
  };

 public:
  // Tickets go out in dependency order, so a block waits only for blocks that are running.
  __device__ explicit Tile(const TileParams& p) : p_(p), shared_(shared_as<Shared>()) {
    const int ticket = from_first_thread([&] { return atomicAdd(p.progress, 1u) + 1; });
    const int in_group = (p.lines + kLines - 1) / kLines * p.group;
    step_ = ticket / in_group * p.group + ticket % p.group;
    line_ = ticket % in_group / p.group * kLines;
    column_ = (is_backward() ? steps() - 1 - step_ : step_) * kTileColumns;
  }

  __device__ __forceinline__ void run() {
    if (step_ >= steps()) return;
    if (kIsLower ? column_ >= line_ + kLines : kTask == Task::invert && column_ < line_) {
      if (kTask != Task::square) clear();
      return;
    }
    multiply();
    if (kTask == Task::square) return store_mirrored();
    if (kTask == Task::factor && column_ >= line_) {
      __syncthreads();
      shared_.corner.factor(column_ - line_);
    } else {
      if (kTask == Task::factor) await(column_, step_);
      load_weights();
      shared_.corner.solve();
      __syncthreads();
    }
    store();
  }

 private:
  __device__ int steps() const { return (p_.columns + kTileColumns - 1) / kTileColumns; }
  __device__ bool is_backward() const { return kTask == Task::solve && p_.is_upper; }
  // The columns of a tile are kept in the order in which they are solved.
  __device__ int in_order(int c) const { return is_backward() ? kTileColumns - 1 - c : c; }
  __device__ unsigned* last_step(int line) const { return p_.progress + 2 + line / kLines; }

  template <class Read>
  __device__ __forceinline__ int from_first_thread(Read read) const {
    if (threadIdx.x == 0) shared_.word = read();
    __syncthreads();
    const int word = shared_.word;
    __syncthreads();
    return word;
  }

  // Waits until that step is done for the line, and for the block's own lines if it is an earlier
  // step than the block's. Returns how many are.
  __device__ __forceinline__ int await(int line, int step) const {
    return from_first_thread([&] {
      int done;
      do {
        done = ptx::poll(last_step(line));
        if (step < step_ && line != line_) done = min(done, int(ptx::poll(last_step(line_))));
      } while (done < step);
      __threadfence();
      return done + 1;
    });
  }

  // Leaves what is to be solved in the corner's tile.
  __device__ __forceinline__ void multiply() {
    Product product;
    product.for_each([&](double& sum, int i, int c) { sum = -source(line_ + i, column_ + c); });
    const View& left = kTask == Task::square ? p_.right : p_.result;
    const auto fetch = [&](typename Product::Operands& operands, int stage) {
      const int k = (is_backward() ? steps() * kPerStep - 1 - stage : stage) * kStageDepth;
      operands.left.fetch(left, line_, p_.lines, k, p_.columns);
      operands.right.fetch(p_.right, column_, p_.columns, k, p_.columns);
    };
    const bool skips_zeros = kTask == Task::invert || kTask == Task::square;
    const int end = kTask == Task::square ? steps() : step_;
    for (int step = skips_zeros ? line_ / kTileColumns : 0, ready = end; step < end; step = ready) {
      if (kTask != Task::square) ready = min(await(kIsLower ? column_ : line_, step), end);
      product.add(shared_.ring, step * kPerStep, ready * kPerStep, fetch);
    }
    product.for_each([&](double sum, int i, int c) {
      shared_.corner.tile[in_order(c)][i] = kTask == Task::square ? sum : 0 - sum;
    });
  }

  __device__ __forceinline__ double source(int line, int column) const {
    const bool is_given = kTask == Task::solve || (kTask == Task::factor && line >= column);
    if (is_given && line < p_.lines && column < p_.columns) return p_.source(line, column);
    return kTask != Task::square && kTask != Task::solve && line == column;
  }

  // Ends with a barrier.
  __device__ __forceinline__ void load_weights() const {
    constexpr int kAtOnce = kTileThreads / kTileColumns, kEach = kTileColumns / kAtOnce;
    const int along = threadIdx.x % kTileColumns, run = threadIdx.x / kTileColumns;
    const auto entry = [&](int k, int j) {
      const int line = column_ + in_order(j), column = column_ + in_order(k);
      const bool is_given = j >= k + p_.is_unit && max(line, column) < p_.columns;
      return is_given ? __ldcg(&p_.right(line, column)) : j == k;
    };
    const double pivot = entry(along, along);
    double found[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int other = i * kAtOnce + run;
      found[i] = kRightTransposed ? entry(other, along) : entry(along, other);
    }
    if (run == 0) shared_.corner.inverses[along] = pivot_inverse(pivot);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int other = i * kAtOnce + run;
      auto& weights = shared_.corner.weights;
      (kRightTransposed ? weights[other][along] : weights[along][other]) = found[i];
    }
    __syncthreads();
  }

  // Calls visit(line, column, entry) for the thread's share of the tile, as far as it is inside the
  // result. Neighbouring threads take neighbouring lines, or else columns.
  template <bool kAcrossLines, class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    constexpr int kRun = kAcrossLines ? kLines : kTileColumns;
#pragma unroll 16
    for (int turn = 0; turn < kLines * kTileColumns / kTileThreads; ++turn) {
      const int along = threadIdx.x % kRun, run = threadIdx.x / kRun + turn * (kTileThreads / kRun);
      const int i = kAcrossLines ? along : run, c = kAcrossLines ? run : along;
      if (line_ + i < p_.lines && column_ + c < p_.columns) {
        visit(line_ + i, column_ + c, shared_.corner.tile[in_order(c)][i]);
      }
    }
  }

  __device__ __forceinline__ void clear() const {
    for_each<kTransposed>([&](int line, int column, double) { p_.result(line, column) = 0; });
    check_unread();
  }

  __device__ __forceinline__ void check_unread() const {
    if (kTask != Task::factor || !p_.checks_all) return;
    bool is_finite = true;
    const auto check = [&](int line, int column, double) {
      is_finite &= isfinite(p_.source(line, column));
    };
    p_.source.line_pitch == 1 ? for_each<true>(check) : for_each<false>(check);
    if (!is_finite) p_.progress[1] = 0;
  }

  __device__ __forceinline__ void store() const {
    bool is_finite = true;
    for_each<kTransposed>([&](int line, int column, double x) {
      if (kTask == Task::factor && line < column) x = 0;
      p_.result(line, column) = x;
      is_finite &= isfinite(x);
    });
    __syncthreads();
    if (threadIdx.x == 0) __threadfence(), ptx::publish(last_step(line_), step_);
    if (!is_finite) p_.progress[1] = 0;
    if (column_ >= line_) check_unread();
  }

  __device__ __forceinline__ void store_mirrored() const {
    __syncthreads();
    for_each<false>([&](int line, int column, double x) {
      if (line >= column) p_.result(line, column) = x;
    });
    for_each<true>([&](int line, int column, double x) {
      if (line > column) p_.result(column, line) = x;
    });
  }

  const TileParams& p_;
  Shared& shared_;
  int step_, line_, column_;  // the last two are where the tile starts
};

// The flags say which of the result and the right operand have adjacent lines.
template <class Field, Task kTask, int kLines, bool kTransposed, bool kRightTransposed>
__device__ __forceinline__ void make_tiles(const TileParams& p) {
  Tile<kTask, kLines, kTransposed, kRightTransposed>(p).run();
}

}  // namespace solver
