#pragma once

#include "gemm/kernels/elements.cuh"
#include "hardware.h"

namespace gemm::ptx {

constexpr emulator::Type emulated(Element element) {
  using emulator::Type;
  switch (element) {
    case Element::f16:
      return Type::f16;
    case Element::bf16:
      return Type::bf16;
    case Element::tf32:
      return Type::tf32;
    case Element::s8:
      return Type::s8;
    case Element::u8:
      return Type::u8;
    case Element::e4m3:
      return Type::e4m3;
    case Element::e5m2:
      return Type::e5m2;
    default:
      emulator::fail("not an operand type");
  }
}

}  // namespace gemm::ptx
