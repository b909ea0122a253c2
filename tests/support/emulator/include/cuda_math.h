// CUDA's bit casts, integer intrinsics and maths. Approximate intrinsics are exact here.
#pragma once

#include "cuda_types.h"

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
  return __builtin_bit_cast(double, int2{low, high});
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) << shift % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) >> shift % 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((1ull * high << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  }
  return result;
}
inline int __dp4a(int a, int b, int sum) {
  for (int i = 0; i < 32; i += 8)
    sum += static_cast<signed char>(a >> i) * static_cast<signed char>(b >> i);
  return sum;
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 0xFF) * (b >> i & 0xFF);
  return sum;
}

// Each gives name(double), name(float) and namef(float).
#define EMULATOR_UNARY(name)                                    \
  inline double name(double x) { return __builtin_##name(x); }  \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline float name##f(float x) { return __builtin_##name##f(x); }
#define EMULATOR_BINARY(name, Second)                                               \
  inline double name(double x, Second(double) y) { return __builtin_##name(x, y); } \
  inline float name(float x, Second(float) y) { return __builtin_##name##f(x, y); } \
  inline float name##f(float x, Second(float) y) { return __builtin_##name##f(x, y); }
#define EMULATOR_SAME(T) T
#define EMULATOR_INT(T) int
#define EMULATOR_INT_POINTER(T) int*
EMULATOR_UNARY(fabs)
EMULATOR_UNARY(sqrt)
EMULATOR_UNARY(floor)
EMULATOR_UNARY(ceil)
EMULATOR_UNARY(trunc)
EMULATOR_UNARY(rint)
EMULATOR_UNARY(nearbyint)
EMULATOR_UNARY(round)
EMULATOR_UNARY(exp)
EMULATOR_UNARY(exp2)
EMULATOR_UNARY(erf)
EMULATOR_UNARY(log)
EMULATOR_UNARY(log2)
EMULATOR_UNARY(sin)
EMULATOR_UNARY(cos)
EMULATOR_BINARY(fmin, EMULATOR_SAME)
EMULATOR_BINARY(fmax, EMULATOR_SAME)
EMULATOR_BINARY(hypot, EMULATOR_SAME)
EMULATOR_BINARY(pow, EMULATOR_SAME)
EMULATOR_BINARY(copysign, EMULATOR_SAME)
EMULATOR_BINARY(ldexp, EMULATOR_INT)
EMULATOR_BINARY(scalbn, EMULATOR_INT)
EMULATOR_BINARY(frexp, EMULATOR_INT_POINTER)

inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaf(float a, float b, float c) { return fma(a, b, c); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrt(x); }
inline int ilogb(double x) { return __builtin_ilogb(x); }
inline int ilogbf(float x) { return __builtin_ilogbf(x); }
inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool signbit(double x) { return __builtin_signbit(x); }

template <class T>
constexpr T abs(T x) {
  return x <= 0 ? 0 - x : x;
}
// A NaN operand is ignored, as in fmin and fmax.
template <class A, class B>
constexpr auto min(A a, B b) {
  return a < b || b != b ? a : b;
}
template <class A, class B>
constexpr auto max(A a, B b) {
  return a > b || b != b ? a : b;
}

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fma(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrt(x); }
inline float __frsqrt_rn(float x) { return rsqrt(x); }
inline float __expf(float x) { return exp(x); }
inline float __log2f(float x) { return log2(x); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline float __double2float_rn(double x) { return x; }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline int __float2int_rn(float x) {
  return isnan(x) ? 0 : fmin(fmax(double{rint(x)}, -2147483648.0), 2147483647.0);
}
inline int __float2int_rz(float x) { return __float2int_rn(trunc(x)); }
inline unsigned __float2uint_rn(float x) { return fmin(fmax(double{rint(x)}, 0.0), 4294967295.0); }
