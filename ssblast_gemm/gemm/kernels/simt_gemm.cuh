// The GEMM of last resort: every element is decoded, and multiplied on the ordinary cores.
#pragma once

#include "gemm/kernels/epilogue.cuh"
#include "gemm/kernels/scheduler.cuh"
#include "gemm/kernels/small_floats.cuh"
#include "runtime/kernels/ptx/sync.cuh"

namespace gemm {

template <Element kElement>
__device__ __forceinline__ Sum<kElement> decode(const unsigned char* row, int k) {
  if constexpr (kElement == Element::s8) {
    return static_cast<signed char>(row[k]);
  } else if constexpr (kElement == Element::u8) {
    return row[k];
  } else if constexpr (kElement == Element::e4m3) {
    return small_floats::E4M3::decode(row[k]);
  } else if constexpr (kElement == Element::e5m2) {
    return small_floats::E5M2::decode(row[k]);
  } else if constexpr (kElement == Element::e2m1) {
    return small_floats::E2M1::decode(row[k / 2] >> k % 2 * 4);
  } else if constexpr (kElement == Element::tf32) {
    return __uint_as_float(ptx::round_to_tf32(reinterpret_cast<const unsigned*>(row)[k]));
  } else {
    return ptx::widen<kElement>(reinterpret_cast<const unsigned short*>(row)[k]);
  }
}

constexpr int kSimtTileK = 16;

// A decoded tile, K outermost. The padding spreads a transposing store over the banks.
template <class Config, Element kElement, int kRows>
struct alignas(16) DecodedTile {
  using Value = Sum<kElement>;
  Value values[kSimtTileK][kRows + 4];

  // The 256 threads each take one k of every 16th row.
  __device__ __forceinline__ static void fetch(Value (&held)[kRows / 16], const Operand& operand,
                                               int member, int first_row, int rows, int step,
                                               int length) {
    const int k = step * kSimtTileK + threadIdx.x % 16;
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      const int row = first_row + threadIdx.x / 16 + 16 * i;
      held[i] = 0;
      if (row >= rows || k >= length) continue;
      held[i] =
          decode<kElement>(operand.data + member * operand.member_stride + row * operand.pitch, k);
      if constexpr (Config::kPlanes == 2) {
        held[i] += decode<kElement>(operand.low + row * operand.pitch, k);
      }
      if constexpr (Config::kScalesAlongK && is_fp8(kElement)) {
        held[i] *= operand.scale.at(member, row, rows, k / kScaleBlock);
      }
      if constexpr (kElement == Element::e2m1) {
        using namespace small_floats;
        using Microscale = typename Choose<Config::kValuesPerMicroscale == 16, UE4M3, UE8M0>::Type;
        const long long offset =
            blocked_scale_offset(row, k / Microscale::kBlock, operand.microscale_pitch / 128);
        held[i] *=
            Microscale::decode(operand.microscales[member * operand.microscale_stride + offset]);
      }
    }
  }

  __device__ __forceinline__ void put(const Value (&held)[kRows / 16]) {
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i)
      values[threadIdx.x % 16][threadIdx.x / 16 + 16 * i] = held[i];
  }
};

// The threads form a 16 x 16 grid, and each owns 4 x 4 blocks of the tile, 64 rows and columns
// apart.
template <class Config>
__device__ __forceinline__ void simt_gemm(const Params& params) {
  using Value = Sum<Config::kA>;
  using Four = Run<is_integer(Config::kA) ? Element::s32 : Element::f32, 4>;
  constexpr int kRows = Config::kTileM / 16, kColumns = Config::kTileN / 16;
  constexpr bool kInBlocks = Config::kDigits && Config::kScalesAlongK;
  struct Stage {
    DecodedTile<Config, Config::kA, Config::kTileM> a;
    DecodedTile<Config, Config::kB, Config::kTileN> b;
  };
  static_assert(sizeof(Stage) == Config::kSharedBytes);
  Stage& stage = *reinterpret_cast<Stage*>(dynamic_shared_memory());
  const Product& product = params.product;
  const int thread_row = threadIdx.x / 16 * 4, thread_column = threadIdx.x % 16 * 4;

  if (threadIdx.x < 32) Epilogue<Config>::clear_rest(product, threadIdx.x);
  TileScheduler<Config, kSimtTileK> scheduler(product, params.schedule);
  for (Tile tile; scheduler.next(tile);) {
    Value sums[kRows][kColumns] = {}, next_a[kRows], next_b[kColumns];
    [[maybe_unused]] LowBytes<kRows, kColumns> low;
    [[maybe_unused]] BlockTotals<kRows, kColumns> blocks;
    auto walk = scheduler.walk(params);
    [[maybe_unused]] auto multiplied = walk;
    if constexpr (kInBlocks) {
      blocks.start(sums);
    } else if constexpr (Config::kDigits) {
      low.start(sums, params.digits);
    }
    const auto row_of = [&](int i) { return tile.row + i / 4 * 64 + thread_row + i % 4; };
    const auto column_of = [&](int j) { return tile.column + j / 4 * 64 + thread_column + j % 4; };
    const auto fetch = [&](int step) {
      if constexpr (Config::kDigits) {
        stage.a.fetch(next_a, product.a, tile.member, tile.row, product.m, walk.a_step(),
                      kEndlessK);
        stage.b.fetch(next_b, product.b, tile.member, tile.column, product.n, walk.b_step(),
                      kEndlessK);
      } else {
        stage.a.fetch(next_a, product.a, tile.member, tile.row, product.m, step, product.k);
        stage.b.fetch(next_b, product.b, tile.member, tile.column, product.n, step, product.k);
      }
    };
    const int end_step = walk.end();
#pragma unroll 1
    for (int step = scheduler.first_step; step <= end_step; ++step) {
      // Each pass fetches one step while it multiplies the one before.
      if (step < end_step) fetch(step);
      if (step > scheduler.first_step) {
#pragma unroll 4
        for (int k = 0; k < kSimtTileK; ++k) {
          Four a[kRows / 4], b[kColumns / 4];
#pragma unroll
          for (int i = 0; i < kRows / 4; ++i) {
            a[i] = *reinterpret_cast<const Four*>(&stage.a.values[k][64 * i + thread_row]);
          }
#pragma unroll
          for (int j = 0; j < kColumns / 4; ++j) {
            b[j] = *reinterpret_cast<const Four*>(&stage.b.values[k][64 * j + thread_column]);
          }
#pragma unroll
          for (int i = 0; i < kRows; ++i) {
#pragma unroll
            for (int j = 0; j < kColumns; ++j) {
              sums[i][j] = multiply_add(a[i / 4][i % 4], b[j / 4][j % 4], sums[i][j]);
            }
          }
        }
        if constexpr (kInBlocks) {
          if (const int block = multiplied.block(); multiplied.ends_sum()) {
            blocks.add(
                sums, multiplied.diagonal(),
                [&](int i, int) { return product.a.scale.at(0, row_of(i), product.m, block); },
                [&](int j) { return product.b.scale.at(0, column_of(j), product.n, block); });
          }
        } else if constexpr (Config::kDigits) {
          if (multiplied.ends_sum() && multiplied.diagonal() > 0) low.shift(sums);
        }
        multiplied.advance();
      }
      if (step == end_step) break;
      __syncthreads();
      stage.a.put(next_a);
      stage.b.put(next_b);
      __syncthreads();
      walk.advance();
    }

    Epilogue<Config> epilogue(product, 1ll * scheduler.split * product.m);
    epilogue.move_to(tile);
    const auto write = [&](const auto& totals) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int j = 0; j < kColumns; j += 4) {
          epilogue.template store<RowLayout<4>, 4>(totals[i] + j, row_of(i), column_of(j));
        }
      }
    };
    if constexpr (kInBlocks) {
      write(blocks.values);
    } else if constexpr (Config::kDigits) {
      long long whole[kRows][kColumns];
      low.join(whole, sums);
      write(whole);
    } else {
      write(sums);
    }
  }
}

}  // namespace gemm
