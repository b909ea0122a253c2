// How one warp of the Hopper kernel writes its rows of C.
#pragma once

#include "gemm/kernels/epilogue.cuh"
#include "gemm/kernels/ptx/tma.cuh"
#include "gemm/kernels/scheduler.cuh"
#include "gemm/kernels/wgmma_stages.cuh"

namespace gemm {

// A warp's share of a tile goes out in pieces of 16 rows and up to 64 columns of C, through the
// warp's own ring of boxes, so that no warp waits for another.
//
// All SMs finish their tiles at about the same time, and memory takes microseconds to absorb that
// burst. The boxes hold only part of a large tile, so its last kDeferred pieces wait in spare
// registers and leave while the next tile is multiplied. A float64 C has no boxes, as TMA cannot
// add it: its pieces are loaded, added to and stored from registers.
template <class Config>
class WgmmaWriter {
 public:
  // `first_row` is the warp's within a tile. Its further slabs follow every 64 rows.
  __device__ WgmmaWriter(const Params& params, WgmmaStages<Config>& shared, int warp, int lane,
                         int first_row)
      : epilogue_(params.product),
        c_map_(params.c_map),
        boxes_(shared.boxes + warp * kBoxes * kBoxBytes),
        sink_(&shared.sink),
        first_row_(first_row),
        lane_row_(MmaLayout::first_row(lane)),
        lane_column_(MmaLayout::first_column(lane)) {}

  __device__ __forceinline__ void prefetch(const Tile& tile, int lane) const {
    if constexpr (kHasBias) epilogue_.prefetch_bias(tile, lane, sink_);
  }

  template <class Accumulator, int kSlabs, int kSums>
  __device__ __forceinline__ void write(const Accumulator (&sums)[kSlabs][kSums], Tile tile) {
    put_deferred(kDeferred);
    tile_ = tile;
    epilogue_.move_to(tile);
    if constexpr (Config::kDigits) add_in_growing_groups<0, 1>(sums);
#pragma unroll
    for (int piece = Config::kDigits ? kImmediate : 0; piece < kPieces; ++piece) {
      const Accumulator* first =
          sums[piece / kPiecesInSlab] + piece % kPiecesInSlab * kValues * kFold;
      if (piece < kImmediate) {
        Value values[kValues];
        compute(values, first, piece);
        put(values, piece);
      } else {
        compute(deferred_[piece - kImmediate], first, piece);
      }
    }
    deferred_written_ = 0;
  }

  __device__ static int steps_between_pieces(int steps) { return steps / (kDeferred + 2); }

  // Called at each step of a tile, to spread the last tile's deferred pieces over it.
  __device__ __forceinline__ void continue_at(int step, int steps) {
    if (kDeferred > 0 && step == (deferred_written_ + 1) * steps_between_pieces(steps)) {
      put_deferred(deferred_written_ + 1);
    }
  }

  // Writes all that is deferred, in a way that shows the compiler that its registers are free.
  __device__ __forceinline__ void catch_up() {
    put_deferred(kDeferred);
    deferred_written_ = kDeferred;
  }

  __device__ __forceinline__ void finish() {
    put_deferred(kDeferred);
    if (Config::kBoxes > 0 && ptx::elect_one()) ptx::wait_for_tma_reads<0>();
    if constexpr (kHasBias) {
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
    }
  }

 private:
  using Output = Epilogue<Config>;
  using Value = typename Output::Value;
  static constexpr bool kHasBias = Config::kBias != Element::none;
  static constexpr int kFold = Output::kFold, kColumns = Config::kTileN / kFold;
  static constexpr int kWidest = kColumns % 64 ? kColumns & -kColumns : 64;
  // A piece of float64 needs as many registers again for the C that it is added to.
  static constexpr int kPieceN = !Config::kDigits ? kWidest : Config::kTileN > 128 ? 16 : 32;
  static constexpr int kValues = kPieceN / 2;
  // Where a piece is too narrow for a whole box, each box serves as two.
  static constexpr int kRowBytes = kPieceN * bytes_of(Config::kOut) < 128 ? 64 : 128;
  static constexpr int kBoxBytes = 16 * kRowBytes;
  static constexpr int kBoxes = Config::kBoxes * WgmmaStages<Config>::kBoxBytes / kBoxBytes;
  static constexpr int kPiecesInSlab = kColumns / kPieceN;
  static constexpr int kPieces = Config::kTileM / 64 / Config::kConsumers * kPiecesInSlab;
  static constexpr int kDeferred = Config::kDeferred / kFold;
  static constexpr int kImmediate = kPieces - kDeferred;

  __device__ Tile origin(int piece) const {
    return {tile_.row + first_row_ + piece / kPiecesInSlab * 64,
            tile_.column + piece % kPiecesInSlab * kPieceN * kFold};
  }

  template <class Accumulator>
  __device__ __forceinline__ void compute(Value (&values)[kValues], const Accumulator* sums,
                                          int piece) const {
    const Tile at = origin(piece);
    epilogue_.template finish<MmaLayout>(values, sums, at.row + lane_row_,
                                         at.column + lane_column_);
  }

  // Adds the immediate pieces to a float64 C, for which each group waits once. The registers that
  // one group frees let the next load a piece more.
  template <int kFirst, int kMost, int kSums>
  __device__ __forceinline__ void add_in_growing_groups(const long long (&sums)[1][kSums]) const {
    constexpr int kCount = kImmediate - kFirst < kMost ? kImmediate - kFirst : kMost;
    if constexpr (kCount > 0) {
      const Tile at = origin(kFirst);
      epilogue_.template store<MmaLayout, kCount * kValues>(
          sums[0] + kFirst * kValues, at.row + lane_row_, at.column + lane_column_);
      add_in_growing_groups<kFirst + kCount, kMost + 1>(sums);
    }
  }

  // Writes those of the first `count` deferred pieces that are still waiting.
  __device__ __forceinline__ void put_deferred(int count) {
#pragma unroll
    for (int i = 0; i < kDeferred; ++i) {
      if (i == deferred_written_ && i < count) {
        put(deferred_[i], kImmediate + i);
        ++deferred_written_;
      }
    }
  }

  __device__ __forceinline__ void put(Value* values, int piece) {
    const Tile at = origin(piece);
    if constexpr (Config::kBoxes == 0) {
      constexpr int kWidth = kPieceN < 32 ? kPieceN : 32;
#pragma unroll
      for (int offset = 0; offset < kPieceN; offset += kWidth) {
        epilogue_.template store_finished<MmaLayout, kWidth / 2>(
            values + offset / 2, at.row + lane_row_, at.column + offset * kFold + lane_column_);
      }
    } else {
      constexpr int kWidth = kRowBytes / bytes_of(Config::kOut);
      static_assert(kPieceN % kWidth == 0);
#pragma unroll
      for (int offset = 0; offset < kPieceN; offset += kWidth, ring_.advance()) {
        unsigned char* box = boxes_ + ring_.stage * kBoxBytes;
        if (ptx::elect_one()) ptx::wait_for_tma_reads<kBoxes - 1>();
        __syncwarp();
        Output::template stage<MmaLayout, kWidth / 2, kRowBytes>(values + offset / 2, box,
                                                                 lane_row_, lane_column_);
        ptx::fence_async_proxy();
        __syncwarp();
        send(box, at.row, at.column + offset * kFold);
        __syncwarp();
      }
    }
  }

  // The host picks boxes only when beta is 0 or 1. TMA knows the end of C, but not that of a group.
  __device__ __forceinline__ void send(const unsigned char* box, int row, int column) const {
    const bool is_cut = Output::kGroups && row + 16 > epilogue_.end_row();
    if (is_cut) epilogue_.template store_box<kRowBytes>(box, row, column, 0, 16);
    if constexpr (Output::kGroups) __syncwarp();
    if (!ptx::elect_one()) return;
    if (!is_cut && epilogue_.contains(row, column)) {
      if (bytes_of(Config::kOut) == 4 && epilogue_.beta() != 0) {
        ptx::tma_add(c_map_, epilogue_.corner(row, column), box);
      } else {
        ptx::tma_store(c_map_, epilogue_.corner(row, column), box);
      }
    }
    ptx::commit_tma_stores();
  }

  Output epilogue_;
  const TensorMap& c_map_;
  unsigned char* const boxes_;
  unsigned* const sink_;
  const int first_row_, lane_row_, lane_column_;
  RingPosition<kBoxes> ring_;
  Tile tile_ = {};
  Value deferred_[kDeferred ? kDeferred : 1][kValues];
  int deferred_written_ = kDeferred;
};

}  // namespace gemm
