// The warp-level matrix instructions of Turing and later.
#pragma once

#include "gemm/kernels/elements.cuh"

namespace gemm::ptx {

// Loads four 8 x 16-byte matrices. Lanes 8i to 8i + 7 give the rows of matrix i.
__device__ __forceinline__ void load_matrices(unsigned (&fragments)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(static_cast<unsigned>(__cvta_generic_to_shared(row)))
               : "memory");
}

// clang-format off
#define GEMM_MMA_SYNC(A, B, SHAPE_AND_TYPES, CONSTRAINT)                               \
  if constexpr (kA == Element::A && kB == Element::B)                                  \
    asm("mma.sync.aligned." SHAPE_AND_TYPES                                            \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
        : CONSTRAINT(d[0]), CONSTRAINT(d[1]), CONSTRAINT(d[2]), CONSTRAINT(d[3])       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
// clang-format on

// d[16, 8] += A[16, 32 bytes] * B[8, 32 bytes]^T, from sm_80; 8-bit floats from sm_89.
template <Element kA, Element kB>
__device__ __forceinline__ void mma_16x8(Sum<kA>* d, const unsigned (&a)[4], unsigned b0,
                                         unsigned b1) {
  static_assert(kA == kB || (is_fp8(kA) && is_fp8(kB)));
  GEMM_MMA_SYNC(f16, f16, "m16n8k16.row.col.f32.f16.f16.f32", "+f");
  GEMM_MMA_SYNC(bf16, bf16, "m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  GEMM_MMA_SYNC(tf32, tf32, "m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  GEMM_MMA_SYNC(e4m3, e4m3, "m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  GEMM_MMA_SYNC(e4m3, e5m2, "m16n8k32.row.col.f32.e4m3.e5m2.f32", "+f");
  GEMM_MMA_SYNC(e5m2, e4m3, "m16n8k32.row.col.f32.e5m2.e4m3.f32", "+f");
  GEMM_MMA_SYNC(e5m2, e5m2, "m16n8k32.row.col.f32.e5m2.e5m2.f32", "+f");
  GEMM_MMA_SYNC(s8, s8, "m16n8k32.row.col.s32.s8.s8.s32", "+r");
  GEMM_MMA_SYNC(u8, u8, "m16n8k32.row.col.s32.u8.u8.s32", "+r");
}

// Turing's d[16, 8] += A[16, 16 bytes] * B[8, 16 bytes]^T in float16.
__device__ __forceinline__ void mma_16x8x8_f16(float* d, unsigned a0, unsigned a1, unsigned b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// Turing's d[8, 8] += A[8, 16 bytes] * B[8, 16 bytes]^T in s8 or u8.
template <Element kElement>
__device__ __forceinline__ void mma_8x8x16_integer(int* d, unsigned a, unsigned b) {
  if constexpr (kElement == Element::s8) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(d[0]), "+r"(d[1])
        : "r"(a), "r"(b));
  } else {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.u8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(d[0]), "+r"(d[1])
        : "r"(a), "r"(b));
  }
}

}  // namespace gemm::ptx
