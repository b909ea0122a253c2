#pragma once

namespace solver::ptx {

// As the instruction does, it ignores the low word and leaves it zero.
inline double rough_reciprocal(double x) {
  return __hiloint2double(__double2hiint(1 / __hiloint2double(__double2hiint(x), 0)), 0);
}

inline double rough_reciprocal_root(double x) {
  const double flushed = fabs(x) < 0x1p-1022 ? 0 : x;
  return __hiloint2double(__double2hiint(rsqrt(__hiloint2double(__double2hiint(flushed), 0))), 0);
}

inline void mma_16x8x4(double (&c)[4], double a0, double a1, double b) {
  struct Operands {
    double a[2], b;
  };
  const emulator::Lanes<Operands> lanes(~0u, {{a0, a1}, b});
  const int g = emulator::lane() / 4, t = emulator::lane() % 4;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 4; ++k) {
      c[i] = fma(lanes[4 * g + k].a[i / 2], lanes[4 * (2 * t + i % 2) + k].b, c[i]);
    }
  }
}

inline void mma_16x8x8(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
  mma_16x8x4(c, a[0], a[1], b[0]), mma_16x8x4(c, a[2], a[3], b[1]);
}

}  // namespace solver::ptx
