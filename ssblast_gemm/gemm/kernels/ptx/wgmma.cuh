// Hopper's warpgroup matrix instruction (sm_90a only).
#pragma once

#include "gemm/kernels/elements.cuh"
#include "gemm/kernels/ptx/cluster.cuh"

namespace gemm::ptx {

// Orders earlier uses of the accumulator registers before the wgmma that follows.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving uses of an accumulator across a fence or a wait.
__device__ __forceinline__ void pin_register(float& value) {
  asm volatile("" : "+f"(value)::"memory");
}
__device__ __forceinline__ void pin_register(int& value) {
  asm volatile("" : "+r"(value)::"memory");
}
__device__ __forceinline__ void pin_register(unsigned& value) {
  asm volatile("" : "+r"(value)::"memory");
}

// Stores four 8 x 8 matrices of 16-bit values, which a warp holds as it does accumulators. Lane
// 8 i + r gives the address of row r of matrix i.
__device__ __forceinline__ void store_matrices(void* row, const unsigned (&pairs)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

// A barrier for kWarps of the CTA's warps: all at the start, and later those that multiply.
// Unlike bar.sync, it lets them arrive at different instructions.
template <int kWarps>
__device__ __forceinline__ void sync_warps() {
  asm volatile("barrier.sync 1, %0;" ::"n"(32 * kWarps) : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// PTX names every accumulator register, so the preprocessor spells out each width and type.
// clang-format off
#define GEMM_SLOTS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define GEMM_SLOTS_16 GEMM_SLOTS_8 \
  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define GEMM_SLOTS_32 GEMM_SLOTS_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GEMM_SLOTS_48 GEMM_SLOTS_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define GEMM_SLOTS_64 GEMM_SLOTS_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GEMM_SLOTS_80 GEMM_SLOTS_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define GEMM_SLOTS_88 GEMM_SLOTS_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87"
#define GEMM_SLOTS_96 GEMM_SLOTS_88 \
  ", %88, %89, %90, %91, %92, %93, %94, %95"
#define GEMM_SLOTS_112 GEMM_SLOTS_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define GEMM_SLOTS_128 GEMM_SLOTS_112 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define GEMM_BIND_8(C, i) \
  C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define GEMM_BIND_16(C, i) GEMM_BIND_8(C, i), GEMM_BIND_8(C, i + 8)
#define GEMM_BIND_32(C, i) GEMM_BIND_16(C, i), GEMM_BIND_16(C, i + 16)
#define GEMM_BIND_48(C, i) GEMM_BIND_32(C, i), GEMM_BIND_16(C, i + 32)
#define GEMM_BIND_64(C, i) GEMM_BIND_48(C, i), GEMM_BIND_16(C, i + 48)
#define GEMM_BIND_80(C, i) GEMM_BIND_64(C, i), GEMM_BIND_16(C, i + 64)
#define GEMM_BIND_88(C, i) GEMM_BIND_80(C, i), GEMM_BIND_8(C, i + 80)
#define GEMM_BIND_96(C, i) GEMM_BIND_80(C, i), GEMM_BIND_16(C, i + 80)
#define GEMM_BIND_112(C, i) GEMM_BIND_96(C, i), GEMM_BIND_16(C, i + 96)
#define GEMM_BIND_128(C, i) GEMM_BIND_112(C, i), GEMM_BIND_16(C, i + 112)

// Each width, with the numbers of the operands that follow its accumulators.
#define GEMM_FOR_WIDTHS(X, ...)                     \
  X(16, 8, 9, 10, 11, 12, 13, __VA_ARGS__);         \
  X(32, 16, 17, 18, 19, 20, 21, __VA_ARGS__);       \
  X(64, 32, 33, 34, 35, 36, 37, __VA_ARGS__);       \
  X(96, 48, 49, 50, 51, 52, 53, __VA_ARGS__);       \
  X(128, 64, 65, 66, 67, 68, 69, __VA_ARGS__);      \
  X(160, 80, 81, 82, 83, 84, 85, __VA_ARGS__);      \
  X(176, 88, 89, 90, 91, 92, 93, __VA_ARGS__);      \
  X(192, 96, 97, 98, 99, 100, 101, __VA_ARGS__);    \
  X(224, 112, 113, 114, 115, 116, 117, __VA_ARGS__); \
  X(256, 128, 129, 130, 131, 132, 133, __VA_ARGS__)

// What ends the instruction, by the kind of its types.
#define GEMM_END_INTEGER(TRANSPOSES) ""
#define GEMM_END_FLOAT(TRANSPOSES) ", 1, 1"
#define GEMM_END_16_BIT(TRANSPOSES) ", 1, 1, " TRANSPOSES

#define GEMM_FROM_SHARED(N, I0, I1, I2, I3, I4, I5, TYPES, CONSTRAINT, END)                  \
  if constexpr (kN == N)                                                                     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I2 ", 0;\n"                             \
                 "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" GEMM_SLOTS_##I0 "}, "     \
                 "%" #I0 ", %" #I1 ", p" END("%" #I3 ", %" #I4) "; }"                        \
                 : GEMM_BIND_##I0(CONSTRAINT, 0)                                             \
                 : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), "n"(int{kTransposedA}), \
                   "n"(int{kTransposedB}))

#define GEMM_FROM_REGISTERS(N, I0, I1, I2, I3, I4, I5, TYPES)                             \
  if constexpr (kN == N)                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I5 ", 0;\n"                          \
                 "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" GEMM_SLOTS_##I0 "}, "  \
                 "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", p, 1, 1, 0; }"      \
                 : GEMM_BIND_##I0("+f", 0)                                                \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),                    \
                   "r"(static_cast<int>(accumulate)))

#define GEMM_WGMMA(A, B, TYPES, CONSTRAINT, END)               \
  if constexpr (kA == Element::A && kB == Element::B) {        \
    GEMM_FOR_WIDTHS(GEMM_FROM_SHARED, TYPES, CONSTRAINT, END); \
  }
// clang-format on

// Whether the list above has this width.
__host__ __device__ constexpr bool is_wgmma_width(int n) {
  return n == 16 || n == 176 || (n % 32 == 0 && n <= 256);
}

// Starts d[64, kN] (+)= A[64, 32 bytes] * B[kN, 32 bytes]^T on shared-memory descriptors. Only
// 16-bit operands can be transposed.
template <int kN, Element kA, Element kB, bool kTransposedA, bool kTransposedB>
__device__ __forceinline__ void wgmma(Sum<kA> (&d)[kN / 2], unsigned long long a,
                                      unsigned long long b, bool accumulate) {
  static_assert(is_wgmma_width(kN));
  static_assert(kA == kB || (is_fp8(kA) && is_fp8(kB)));
  static_assert(bytes_of(kA) == 2 || !(kTransposedA || kTransposedB));
  GEMM_WGMMA(f16, f16, "k16.f32.f16.f16", "+f", GEMM_END_16_BIT)
  GEMM_WGMMA(bf16, bf16, "k16.f32.bf16.bf16", "+f", GEMM_END_16_BIT)
  GEMM_WGMMA(tf32, tf32, "k8.f32.tf32.tf32", "+f", GEMM_END_FLOAT)
  GEMM_WGMMA(e4m3, e4m3, "k32.f32.e4m3.e4m3", "+f", GEMM_END_FLOAT)
  GEMM_WGMMA(e4m3, e5m2, "k32.f32.e4m3.e5m2", "+f", GEMM_END_FLOAT)
  GEMM_WGMMA(e5m2, e4m3, "k32.f32.e5m2.e4m3", "+f", GEMM_END_FLOAT)
  GEMM_WGMMA(e5m2, e5m2, "k32.f32.e5m2.e5m2", "+f", GEMM_END_FLOAT)
  GEMM_WGMMA(s8, s8, "k32.s32.s8.s8", "+r", GEMM_END_INTEGER)
  GEMM_WGMMA(u8, u8, "k32.s32.u8.u8", "+r", GEMM_END_INTEGER)
}

// The same for 16-bit operands, with A in registers as mma.sync has it. They must not change until
// the product is done.
template <int kN, Element kElement>
__device__ __forceinline__ void wgmma(float (&d)[kN / 2], const unsigned (&a)[4],
                                      unsigned long long b, bool accumulate) {
  static_assert(is_wgmma_width(kN));
  if constexpr (kElement == Element::f16) {
    GEMM_FOR_WIDTHS(GEMM_FROM_REGISTERS, "k16.f32.f16.f16");
  } else {
    GEMM_FOR_WIDTHS(GEMM_FROM_REGISTERS, "k16.f32.bf16.bf16");
  }
}

}  // namespace gemm::ptx
