// The threads of the Blackwell kernel that fill the stages and multiply them.
#pragma once

#include "gemm/kernels/ptx/tcgen05.cuh"
#include "gemm/kernels/tcgen05_stages.cuh"

namespace gemm::tcgen05 {

// Each public method is the whole life of one thread.
template <class Config>
class MainLoop {
 public:
  __device__ MainLoop(const Params& params, Stages<Config>& shared)
      : params_(params), shared_(shared), scheduler_(params.product, params.schedule) {}

  __device__ __forceinline__ void load() {
    for (Tile tile; scheduler_.next(tile);) {
#pragma unroll 1
      for (auto walk = start_walk(); !walk.is_done(); walk.advance(), ring_.advance()) {
        ptx::wait_for_phase(&shared_.empty[ring_.stage], ring_.phase ^ 1);
        load_stage(tile, walk.a_step(), walk.b_step());
      }
    }
    // The last commits must arrive while this CTA still exists.
    for (int i = 0; i < Config::kStages; ++i, ring_.advance()) {
      ptx::wait_for_phase(&shared_.empty[ring_.stage], ring_.phase ^ 1);
    }
  }

  // In the second CTA of a pair: tells the first when a stage has landed here.
  __device__ __forceinline__ void relay() {
    for (Tile tile; scheduler_.next(tile);) {
#pragma unroll 1
      for (auto walk = start_walk(); !walk.is_done(); walk.advance(), ring_.advance()) {
        ptx::wait_for_phase(&shared_.full[ring_.stage], ring_.phase);
        ptx::arrive_in_cta(&shared_.full[ring_.stage], 0);
      }
    }
  }

  // In the first CTA, for both.
  __device__ __forceinline__ void multiply() {
    const unsigned base = shared_.tensor_memory;
    RingPosition<G::kAccumulators> accumulator;
    for (Tile tile; scheduler_.next(tile);) {
#pragma unroll 1
      for (auto walk = start_walk(); !walk.is_done(); walk.advance(), ring_.advance()) {
        const bool starts_sum = G::kPromotes || walk.starts_sum();
        const bool ends_sum = G::kPromotes || walk.ends_sum();
        if (starts_sum) {
          ptx::wait_for_phase(&shared_.drained[accumulator.stage], accumulator.phase ^ 1);
        }
        ptx::wait_for_phase(&shared_.full[ring_.stage], ring_.phase);
        fence_after_wait();

        const unsigned sums = base + G::accumulator_column(accumulator.stage);
        if constexpr (G::kMicroscaled) {
          multiply_scaled(sums, base + G::scale_column(ring_.stage), walk.a_step(), tile.column);
        } else if constexpr (Config::kPlanes == 2) {
          // The small products come first, while the sum is still small enough to hold them.
          multiply_planes(sums, 1, 0, false);
          multiply_planes(sums, 0, 1, true);
          multiply_planes(sums, 0, 0, true);
        } else {
          multiply_planes(sums, 0, 0, !starts_sum);
        }

        commit<kCtas>(&shared_.empty[ring_.stage]);
        if (ends_sum) {
          commit<kCtas>(&shared_.summed[accumulator.stage]);
          accumulator.advance();
        }
      }
    }
  }

 private:
  using G = Geometry<Config>;
  static constexpr int kCtas = Config::kCtas;
  static constexpr int kMmaM = kCtas * kTileM;
  static constexpr unsigned kInstruction = with_transposes(
      instruction_descriptor(Config::kA, Config::kB, G::kMicroscale, kMmaM, Config::kTileN),
      Config::kTransposedA, Config::kTransposedB);
  using At = Corner<Config::kStacking>;

  __device__ auto start_walk() const { return scheduler_.walk(params_); }

  template <bool kTransposed, int kRows>
  __device__ __forceinline__ void load_rows(SwizzledTile<kRows>& tile, const TensorMap& map,
                                            int step, int first_row, int layer) const {
    unsigned long long* full = &shared_.full[ring_.stage];
    const int k = step * G::kMapStep;
    if constexpr (G::kPadded) {
      tma_load_padded(&tile, map, At{k, first_row, layer}, full);
    } else if constexpr (kTransposed) {
#pragma unroll
      for (int row = 0; row < kRows; row += kSquare) {
        ptx::tma_load(tile.rows[row], map, At{first_row + row, k, layer}, full);
      }
    } else {
      ptx::tma_load(&tile, map, At{k, first_row, layer}, full);
    }
  }

  __device__ __forceinline__ void load_stage(const Tile& tile, int a_step, int b_step) const {
    auto& stage = shared_.stages[ring_.stage];
    unsigned long long* full = &shared_.full[ring_.stage];
    const Operand &a = params_.product.a, &b = params_.product.b;
    ptx::arrive_expecting_bytes(full, G::kLoadedBytes);
#pragma unroll
    for (int plane = 0; plane < Config::kPlanes; ++plane) {
      load_rows<Config::kTransposedA>(stage.a[plane], params_.a_maps[plane], a_step, tile.row,
                                      layer_of(tile.member, a.member_stride));
      load_rows<Config::kTransposedB>(stage.b[plane], params_.b_maps[plane], b_step,
                                      tile.column + scheduler_.rank_m * G::kRowsOfB,
                                      layer_of(tile.member, b.member_stride));
    }
    if constexpr (G::kMicroscaled) {
      // A row of these maps is all the chunks of 128 rows, in 8-byte words so that a box holds
      // four.
      const int word = a_step * G::kChunks * kChunkBytes / 8;
      auto& scales = shared_.microscales[ring_.stage];
      ptx::tma_load(scales[0], params_.a_maps[1],
                    At{word, tile.row / 128, layer_of(tile.member, a.microscale_stride)}, full);
      ptx::tma_load(scales[1], params_.b_maps[1],
                    At{word, tile.column / 128, layer_of(tile.member, b.microscale_stride)}, full);
    }
  }

  __device__ unsigned long long a_descriptor(int plane) const {
    return operand_descriptor(ptx::shared_address(&shared_.stages[ring_.stage].a[plane]),
                              Config::kTransposedA);
  }

  __device__ unsigned long long b_descriptor(int plane) const {
    return operand_descriptor(ptx::shared_address(&shared_.stages[ring_.stage].b[plane]),
                              Config::kTransposedB);
  }

  __device__ __forceinline__ void multiply_planes(unsigned sums, int a_plane, int b_plane,
                                                  bool accumulate) const {
    const auto a = a_descriptor(a_plane), b = b_descriptor(b_plane);
#pragma unroll
    for (int slice = 0; slice < kRowBytes / kMmaBytes; ++slice) {
      mma<kCtas, G::kKind>(sums, a + slice * kSliceStride<Config::kTransposedA>,
                           b + slice * kSliceStride<Config::kTransposedB>, kInstruction,
                           accumulate || slice > 0);
    }
  }

  __device__ __forceinline__ void multiply_scaled(unsigned sums, unsigned scales, int step,
                                                  int first_column) const {
    // The chunks of one step along K lie side by side: A's, then B's for each 128 rows.
    constexpr int kChunkRows = 1 + G::kChunkRowsOfB;
    const auto column = [&](int chunk, int row) {
      return scales + (chunk * kChunkRows + row) * kChunkColumns;
    };
#pragma unroll
    for (int i = 0; i < G::kChunks * kChunkRows; ++i) {
      const int chunk = i / kChunkRows, row = i % kChunkRows;
      const unsigned address = ptx::shared_address(shared_.microscales[ring_.stage][row]);
      copy_scales<kCtas>(column(chunk, row), chunk_descriptor(address + chunk * kChunkBytes));
    }
    const auto a = a_descriptor(0), b = b_descriptor(0);
    // A column of scales serves 32 rows of B.
    const int b_skipped = Config::kTileN < 128 ? first_column % 128 / 32 : 0;
    const int remaining = params_.product.k - step * G::kTileK;
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += kMmaBytes) {
      const int k = byte * 8 / G::kBits, scale = k / G::kValuesPerScale;
      // Past K the scales may be anything, NaN included, and past a window's K the values too.
      if (k >= remaining) break;
      mma<kCtas, G::kKind>(sums, a + byte / 16, b + byte / 16,
                           with_scale_id(kInstruction, scale % 4),
                           step > scheduler_.first_step || byte > 0, column(scale / 4, 0),
                           column(scale / 4, 1) + b_skipped);
    }
  }

  const Params& params_;
  Stages<Config>& shared_;
  typename G::Scheduler scheduler_;
  RingPosition<Config::kStages> ring_;
};

}  // namespace gemm::tcgen05
