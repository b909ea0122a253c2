// The float64 instructions that CUDA C++ has no name for.
#pragma once

namespace solver::ptx {

// About 20 bits of 1 / x.
__device__ __forceinline__ double rough_reciprocal(double x) {
  double result;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(result) : "d"(x));
  return result;
}

// About 20 bits of 1 / sqrt(x).
__device__ __forceinline__ double rough_reciprocal_root(double x) {
  double result;
  asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(result) : "d"(x));
  return result;
}

// A warp adds a 16×4 times a 4×8 matrix to `c` (sm_80 and later). Lane 4g + t holds a(g, t) and
// a(g + 8, t), b(t, g), and columns 2t and 2t + 1 of c's row g and then of its row g + 8.
__device__ __forceinline__ void mma_16x8x4(double (&c)[4], double a0, double a1, double b) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a0), "d"(a1), "d"(b));
#elif __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%4}, {%6}, {%0, %1};\n"
      "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%2, %3}, {%5}, {%6}, {%2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a0), "d"(a1), "d"(b));
#endif
}

// The same for twice the depth. The second half of `a` and of `b` is four further along K.
__device__ __forceinline__ void mma_16x8x8(double (&c)[4], const double (&a)[4],
                                           const double (&b)[2]) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
  mma_16x8x4(c, a[0], a[1], b[0]), mma_16x8x4(c, a[2], a[3], b[1]);
#endif
}

}  // namespace solver::ptx
