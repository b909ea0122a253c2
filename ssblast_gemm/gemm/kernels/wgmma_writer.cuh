// How one warp of the Hopper kernel writes its rows of C.
#pragma once

#include "gemm/kernels/epilogue.cuh"
#include "gemm/kernels/ptx/tma.cuh"
#include "gemm/kernels/ptx/wgmma.cuh"
#include "gemm/kernels/scheduler.cuh"
#include "gemm/kernels/wgmma_stages.cuh"

namespace gemm {

// A warp's share of a tile goes out in pieces of 16 rows and up to 64 columns of C, each through a
// box of the warp's own ring, so that no warp waits for another.
//
// All SMs finish their tiles at about the same time, and memory takes microseconds to absorb that
// burst. The boxes hold only part of a large tile, so its last pieces wait in spare registers and
// leave while the next tile is multiplied. A float64 C has no boxes, as TMA cannot add it: its
// pieces are loaded, added to and stored from registers.
template <class Config>
class WgmmaWriter {
  using Output = Epilogue<Config>;
  using Value = typename Output::Value;
  static constexpr bool kHasBoxes = Config::kBoxes > 0, kHasBias = Config::kBias != Element::none;
  static constexpr int kBytes = bytes_of(Config::kOut);
  static constexpr int kFold = Output::kFold, kColumns = Config::kTileN / kFold;
  static constexpr int kWidest = kColumns % 64 ? kColumns & -kColumns : 64;
  // Where the tile is not a whole number of boxes wide, each box serves as two.
  static constexpr int kRowBytes = kWidest * kBytes < 128 ? 64 : 128;
  static constexpr int kBoxBytes = 16 * kRowBytes;
  static constexpr int kBoxes = Config::kBoxes * WgmmaStages<Config>::kBoxBytes / kBoxBytes;
  // A piece of float64 needs as many registers again for the C that it is added to.
  static constexpr int kPieceN = kHasBoxes          ? kRowBytes / kBytes
                                 : !Config::kDigits ? kWidest
                                                    : (Config::kTileN > 128 ? 16 : 32);
  static constexpr int kValues = kPieceN / 2;
  static constexpr int kPiecesInSlab = kColumns / kPieceN;
  static constexpr int kPieces =
      Config::kTileM / 16 / WgmmaStages<Config>::kTileWarps * kPiecesInSlab;
  // A piece for a box is held as C stores it, in runs of adjacent elements.
  static constexpr int kRun = kHasBoxes ? MmaLayout::kRun / kFold : 1;
  using Held = typename Choose<kHasBoxes, Run<Config::kOut, kRun>, Value>::Type;
  using Piece = Held[kValues / kRun];
  // Whether four registers are two 8 x 8 matrices of each of two chunks, for one instruction.
  static constexpr bool kAsMatrices = kBytes == 2 && kRun == 2;
  // With boxes, Config counts 16 registers as one piece.
  static constexpr int kRoom = Config::kDeferred * (kHasBoxes ? 64 / sizeof(Piece) : 1) / kFold;

 public:
  static constexpr int kDeferred = kRoom < kPieces ? kRoom : kPieces;

  // `first_row` is the warp's within a tile. Its further slabs follow every 64 rows.
  __device__ WgmmaWriter(const Params& params, WgmmaStages<Config>& shared, int warp, int lane,
                         int first_row)
      : epilogue_(params.product),
        c_map_(params.c_map),
        boxes_(shared.boxes + warp * kBoxes * kBoxBytes),
        sinks_(warp % 4 == 0 ? shared.sinks[warp / 4] : nullptr),
        first_row_(first_row),
        lane_row_(MmaLayout::first_row(lane)),
        lane_column_(MmaLayout::first_column(lane)),
        in_box_(kept_if < kHasBoxes && kFold == 1 > (first_in_box(lane), lane)) {}

  __device__ __forceinline__ void prefetch(const Tile& tile, int lane) const {
    // Groups with a gate have no registers left for it.
    if constexpr (kHasBias && !(Output::kGroups && kFold == 2)) {
      if (!sinks_) return;
      finish_prefetch();
      epilogue_.prefetch_bias(tile, lane, sinks_ + lane);
    }
  }

  // No piece may still be deferred.
  template <class Accumulator, int kSlabs, int kSums>
  __device__ __forceinline__ void write(const Accumulator (&sums)[kSlabs][kSums], Tile tile) {
    tile_ = tile;
    epilogue_.move_to(tile);
    if constexpr (Config::kDigits) add_in_growing_groups<0, 1>(sums);
    // The usual case has its own code, which is free of branches.
    if (kHasBoxes && (kDeferred > 0 || Config::kPingPong) && epilogue_.is_simple(tile)) {
      write_pieces<true>(sums);
    } else {
      write_pieces<false>(sums);
    }
    deferred_written_ = 0;
  }

  // Writes the next piece that is deferred, if there is one.
  __device__ __forceinline__ void put_next() { put_deferred(deferred_written_ + 1); }

  // Writes all that are, in a way that shows the compiler that their registers are free.
  __device__ __forceinline__ void catch_up() {
    put_deferred(kDeferred);
    deferred_written_ = kDeferred;
  }

  __device__ __forceinline__ void finish() {
    put_deferred(kDeferred);
    if constexpr (kHasBoxes) ptx::wait_for_tma_reads<0>();
    if constexpr (kHasBias) finish_prefetch();
  }

 private:
  static constexpr int kImmediate = kPieces - kDeferred;

  __device__ static void finish_prefetch() {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  __device__ static int first_in_box(int lane) {
    if constexpr (kAsMatrices) return Output::template in_box<kRowBytes>(lane % 16, lane / 16 * 16);
    const int byte = MmaLayout::first_column(lane) / kFold * kBytes;
    return Output::template in_box<kRowBytes>(MmaLayout::first_row(lane), byte);
  }

  __device__ Tile origin(int piece) const {
    return {tile_.row + first_row_ + piece / kPiecesInSlab * 64,
            tile_.column + piece % kPiecesInSlab * kPieceN * kFold};
  }

  template <bool kSimple, class Accumulator, int kSlabs, int kSums>
  __device__ __forceinline__ void write_pieces(const Accumulator (&sums)[kSlabs][kSums]) {
#pragma unroll
    for (int piece = Config::kDigits ? kImmediate : 0; piece < kPieces; ++piece) {
      const Accumulator* first =
          sums[piece / kPiecesInSlab] + piece % kPiecesInSlab * kValues * kFold;
      // NVRTC 12 would otherwise keep the column of every piece for the second slab, and spill.
      if (piece == kPiecesInSlab) tile_.column = kept_if<(kPiecesInSlab > 8)>(tile_.column, 0);
      if (piece < kImmediate) {
        Piece held;
        compute<kSimple>(held, first, piece);
        put(held, piece);
      } else {
        compute<kSimple>(deferred_[piece - kImmediate], first, piece);
      }
    }
  }

  template <bool kSimple, class Accumulator>
  __device__ __forceinline__ void compute(Piece& held, const Accumulator* sums, int piece) const {
    const Tile at = origin(piece);
    // Loads of scales and bias take registers, so where there are few, they come in turns.
    constexpr int kCount = Config::kPingPong ? 8 : kHasBias && kValues > 16 ? 16 : kValues;
#pragma unroll
    for (int first = 0; first < kValues; first += kCount) {
      Value values[kCount];
      epilogue_.template finish<MmaLayout, kSimple>(values, sums + first * kFold,
                                                    at.row + lane_row_,
                                                    at.column + lane_column_ + 2 * first * kFold);
#pragma unroll
      for (int i = 0; i < kCount; i += kRun) {
        if constexpr (kHasBoxes) {
          held[(first + i) / kRun] = Held::rounded_from(values + i);
        } else {
          held[first + i] = values[i];
        }
      }
    }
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

  __device__ __forceinline__ void put(Piece& held, int piece) {
    const Tile at = origin(piece);
    if constexpr (kHasBoxes) {
      // The ring's position is a constant if each tile goes round it a whole number of times.
      unsigned char* box = boxes_ + (kPieces % kBoxes ? ring_.stage : piece % kBoxes) * kBoxBytes;
      ring_.advance();
      ptx::wait_for_tma_reads<kBoxes - 1>();
      __syncwarp();
      fill(box, held);
      ptx::fence_async_proxy();
      __syncwarp();
      send(box, at.row, at.column);
      __syncwarp();
    } else {
      constexpr int kWidth = kPieceN < 32 ? kPieceN : 32;
#pragma unroll
      for (int offset = 0; offset < kPieceN; offset += kWidth) {
        epilogue_.template store_finished<MmaLayout, kWidth / 2>(
            held + offset / 2, at.row + lane_row_, at.column + offset * kFold + lane_column_);
      }
    }
  }

  // The swizzle is linear under exclusive or, and repeats every 8 rows.
  __device__ __forceinline__ void fill(unsigned char* box, const Piece& held) const {
    using Place = Folded<MmaLayout, kFold>;
#pragma unroll
    for (int i = 0; i < kValues / kRun; i += kAsMatrices ? 4 : 1) {
      unsigned char* place =
          box + Place::row(i * kRun) * kRowBytes + (in_box_ ^ Place::column(i * kRun) * kBytes);
      if constexpr (kAsMatrices) {
        ptx::store_matrices(place, {held[i].words[0], held[i + 1].words[0], held[i + 2].words[0],
                                    held[i + 3].words[0]});
      } else {
        *reinterpret_cast<Held*>(place) = held[i];
      }
    }
  }

  // The host picks boxes only when beta is 0 or 1. TMA knows the end of C, but not that of a group.
  __device__ __forceinline__ void send(const unsigned char* box, int row, int column) const {
    const bool is_cut = Output::kGroups && row + 16 > epilogue_.end_row();
    if (is_cut) epilogue_.template store_box<kRowBytes>(box, row, column, 0, 16);
    if constexpr (Output::kGroups) __syncwarp();
    const bool sends = !is_cut & epilogue_.contains(row, column);
    if (!ptx::elect_one()) return;
    if (sends) {
      if (kBytes == 4 && epilogue_.beta() != 0) {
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
  unsigned* const sinks_;  // Only the first warp of a warpgroup prefetches.
  const int first_row_, lane_row_, lane_column_;
  const int in_box_;  // Where this thread's first store to a box goes.
  RingPosition<kBoxes> ring_;
  Tile tile_ = {};
  Piece deferred_[kDeferred ? kDeferred : 1];
  int deferred_written_ = kDeferred;
};

}  // namespace gemm
