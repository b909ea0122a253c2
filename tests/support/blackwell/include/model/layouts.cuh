// Where tcgen05 looks for its operands, by the PTX ISA. The tests compare this with CUTLASS.
#pragma once

namespace model {

__host__ __device__ constexpr unsigned field(unsigned long long bits, int first, int width) {
  return bits >> first & ((1ull << width) - 1);
}

// A matrix in shared memory, as a descriptor gives it. A transposed one has 16-bit values, and is
// swizzled at 128 bytes.
struct SharedMatrix {
  unsigned long long descriptor;
  bool transposed = false;

  __host__ __device__ constexpr unsigned swizzle_mode() const { return field(descriptor, 61, 3); }

  __host__ __device__ constexpr unsigned address(int row, int byte) const {
    const unsigned start = 16 * field(descriptor, 0, 14), leading = 16 * field(descriptor, 16, 14);
    if (transposed) {
      const unsigned line =
          start + byte / 16 * 16 * field(descriptor, 32, 14) + byte % 16 / 2 * 128;
      const unsigned plain = line + row / 64 * leading + row % 64 * 2 + byte % 2;
      return plain ^ (plain >> 3 & 112);
    }
    const unsigned eight_rows = start + row / 8 * 16 * field(descriptor, 32, 14);
    if (swizzle_mode() == 0) return eight_rows + row % 8 * 16 + byte / 16 * leading + byte % 16;
    const unsigned width = 256 >> swizzle_mode() / 2;
    const unsigned plain = eight_rows + row % 8 * width + byte;
    return plain ^ (plain >> 3 & (width - 16));
  }
};

// The cell that holds a row's scales, counted from the address in the instruction.
__host__ __device__ constexpr int scale_lane(int row, int quarter) {
  return 32 * quarter + row % 32;
}
__host__ __device__ constexpr int scale_column(int row) { return row / 32; }

}  // namespace model
