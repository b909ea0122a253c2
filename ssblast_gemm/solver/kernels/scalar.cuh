// Real and complex arithmetic under one set of names, so that each kernel is written once.
#pragma once

#include "gemm/kernels/ptx/cluster.cuh"
#include "solver/kernels/ptx/float64.cuh"

namespace solver {

constexpr unsigned kAllLanes = 0xFFFFFFFFu;
// The 32-bit words in one row of a panel: 128 float32 columns, or fewer of a larger type.
constexpr int kPanelWords = 128;
// As powers.py has them.
constexpr int kModerate = 300, kNoExponent = -10000;

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
  __device__ Complex operator-() const { return {-re, -im}; }
  __device__ Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  __device__ Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
  __device__ Complex operator*(Real s) const { return {re * s, im * s}; }
  __device__ Complex operator*(Complex z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }
};

// The elements of the work array and of A, and the real type of the former.
template <class WorkType, class WideType, class RealType>
struct FieldOf {
  using Work = WorkType;
  using Wide = WideType;
  using Real = RealType;
};
using RealField = FieldOf<float, double, float>;
using ComplexField = FieldOf<Complex<float>, Complex<double>, float>;
using WideRealField = FieldOf<double, double, double>;
using WideComplexField = FieldOf<Complex<double>, Complex<double>, double>;

template <class T>
constexpr int kWords = sizeof(T) / sizeof(float);
template <class T>
constexpr int kPanel = kPanelWords / kWords<T>;

// As many elements as one 16-byte access moves.
template <class T>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(T);
  T at[kSize];
};

template <class T>
__device__ __forceinline__ T multiply_add(T a, T b, T c) {
  return a * b + c;
}
template <class Real>
__device__ __forceinline__ Complex<Real> multiply_add(Complex<Real> a, Complex<Real> b,
                                                      Complex<Real> c) {
  return {a.re * b.re + (c.re - a.im * b.im), a.re * b.im + (c.im + a.im * b.re)};
}

template <class Real>
__device__ __forceinline__ Real conjugate(Real x) {
  return x;
}
template <class Real>
__device__ __forceinline__ Complex<Real> conjugate(Complex<Real> z) {
  return {z.re, -z.im};
}

template <class Real>
__device__ __forceinline__ Real real_part(Real x) {
  return x;
}
template <class Real>
__device__ __forceinline__ Real real_part(Complex<Real> z) {
  return z.re;
}

// LAPACK's measure of a pivot.
__device__ inline float pivot_size(float x) { return fabsf(x); }
__device__ inline double pivot_size(double x) { return fabs(x); }
template <class Real>
__device__ __forceinline__ Real pivot_size(Complex<Real> z) {
  return pivot_size(z.re) + pivot_size(z.im);
}

// The leading 32 bits of a size, which keep its order.
__device__ inline unsigned leading_bits(float size) { return __float_as_uint(size); }
__device__ inline unsigned leading_bits(double size) { return __double2hiint(size); }

__device__ inline double magnitude(double x) { return fabs(x); }
__device__ inline double magnitude(Complex<double> z) { return sqrt(z.re * z.re + z.im * z.im); }

// The magnitude to about 19 bits, with no float64 arithmetic, which is slow on most GPUs.
__device__ inline double rough_magnitude(double x) { return fabs(x); }
__device__ inline double rough_magnitude(Complex<double> z) {
  const unsigned re = __double2hiint(z.re) & 0x7FFFFFFF, im = __double2hiint(z.im) & 0x7FFFFFFF;
  // The high words become float32 values whose larger is in [1, 2).
  const int exponent = max(re, im) & 0x7FF00000;
  const auto relative = [&](int word) {
    return __int_as_float(max(word - exponent + (127 << 20), 0) << 3);
  };
  const float root = sqrtf(relative(re) * relative(re) + relative(im) * relative(im));
  const unsigned word = exponent + (__float_as_uint(root) >> 3) - (127 << 20);
  return __hiloint2double(exponent ? min(word, 0x7FF00000u) : max(re, im), 0);
}

// Unlike `magnitude`, it neither overflows nor underflows.
__device__ inline double modulus(double x) { return fabs(x); }
__device__ inline double modulus(Complex<double> z) { return hypot(z.re, z.im); }

// Good to two units in the last place, at a third of the latency of a rounded division.
__device__ inline float reciprocal(float x) { return __fdividef(1.0f, x); }
// Good to one unit, with none of a division's branches. NaN for zero and for subnormal numbers.
__device__ inline double reciprocal(double x) {
  const double rough = ptx::rough_reciprocal(x), error = fma(-x, rough, 1.0);
  return fma(rough, fma(error, error, error), rough);
}
template <class Real>
__device__ __forceinline__ Complex<Real> reciprocal(Complex<Real> z) {
  return conjugate(z) * reciprocal(z.re * z.re + z.im * z.im);
}

// A real or complex number in another precision.
template <class To, class From>
__device__ __forceinline__ To converted(From x) {
  return static_cast<To>(x);
}
template <class To, class Real>
__device__ __forceinline__ To converted(Complex<Real> z) {
  using Part = decltype(To::re);
  return {static_cast<Part>(z.re), static_cast<Part>(z.im)};
}

template <class T, class Word>
union WordsOf {
  T value;
  Word words[kWords<T>];
};

// An element whose 32-bit words lie `stride` apart.
template <class T>
__device__ __forceinline__ T load_words(const float* place, int stride) {
  WordsOf<T, float> element;
#pragma unroll
  for (int w = 0; w < kWords<T>; ++w) element.words[w] = __ldcg(place + w * stride);
  return element.value;
}
template <class T>
__device__ __forceinline__ void store_words(float* place, int stride, T x) {
  const WordsOf<T, float> element{x};
#pragma unroll
  for (int w = 0; w < kWords<T>; ++w) place[w * stride] = element.words[w];
}

// Column j's share of a row's checksum, as passes.py defines it.
__device__ inline unsigned long long checksum_term(double x, const unsigned long long* weights,
                                                   int j) {
  const unsigned long long bits = __double_as_longlong(x);
  return (bits ^ bits >> 32) * __ldg(weights + j);
}
__device__ inline unsigned long long checksum_term(Complex<double> z,
                                                   const unsigned long long* weights, int j) {
  return checksum_term(z.re, weights, 2 * j) + checksum_term(z.im, weights, 2 * j + 1);
}

// The value of the lane whose number differs in these bits.
template <class Number>
__device__ __forceinline__ Number from_lane(Number x, int bits) {
  return __shfl_xor_sync(kAllLanes, x, bits);
}
__device__ inline Complex<double> from_lane(Complex<double> z, int bits) {
  return {from_lane(z.re, bits), from_lane(z.im, bits)};
}

// The value of one lane in each run of `width`.
template <class Real>
__device__ __forceinline__ Real of_lane(Real x, int lane, int width = 32) {
  return __shfl_sync(kAllLanes, x, lane, width);
}
template <class Real>
__device__ __forceinline__ Complex<Real> of_lane(Complex<Real> z, int lane, int width = 32) {
  return {of_lane(z.re, lane, width), of_lane(z.im, lane, width)};
}

template <class Wide>
__device__ __forceinline__ Wide warp_sum(Wide x) {
  for (int step = 16; step; step /= 2) x = x + from_lane(x, step);
  return x;
}

// The largest in each run of kLanes lanes. As bits, magnitudes keep their order and NaN is largest.
template <int kLanes = 32>
__device__ __forceinline__ unsigned warp_max(unsigned bits) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kLanes == 32) return __reduce_max_sync(kAllLanes, bits);
#endif
  for (int step = kLanes / 2; step; step /= 2) {
    bits = max(bits, __shfl_xor_sync(kAllLanes, bits, step));
  }
  return bits;
}

// Begins a kernel that may be launched while the one before it runs, which saves the gap between
// them. The next may start once every block of this one has.
__device__ __forceinline__ void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  gemm::ptx::wait_for_previous_kernel();
  gemm::ptx::let_next_kernel_start();
#endif
}

// The kernel's source defines kLaunchedSharedBytes.
template <class Layout>
__device__ __forceinline__ Layout& shared_as() {
  static_assert(sizeof(Layout) <= kLaunchedSharedBytes);
  return *reinterpret_cast<Layout*>(dynamic_shared_memory());
}

}  // namespace solver
