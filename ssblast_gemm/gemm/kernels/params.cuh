// The one argument of every GEMM kernel: C = alpha * A[m, k] * B[n, k]^T + beta * C.
//
// params.py mirrors these structs.
#pragma once

namespace gemm {

constexpr int kScaleBlock = 128;

// Row r, K block j is multiplied by data[r * row_stride + j * block_stride]. Null means 1.
struct Scale {
  const float* data;
  long long row_stride;
  long long block_stride;
};

// Rows are contiguous along K. Addresses and the pitch are multiples of 16 bytes.
struct Operand {
  const unsigned char* data;
  long long pitch;
  Scale scale;
  const unsigned char* low;  // The second plane of f16x2, or of digits.
  const unsigned char* microscales;
  long long microscale_pitch;
};

// Strides count elements.
struct Output {
  void* data;
  long long row_stride;
  long long column_stride;
};

struct Product {
  int m, n, k;
  // The product is that of the window from these to m, n and k. Tensor maps may reach further.
  int first_m, first_n, first_k;
  Operand a, b;
  Output c;
  float alpha, beta;
  int integer_alpha, integer_beta;  // Used in their place when C is int32.
};

// Consecutive CTAs form groups of cluster_m * cluster_n * splits, which work in step.
struct Schedule {
  int cluster_m, cluster_n;  // Neighbouring tiles that share their loads.
  int splits;                // Shares of K, each summed by one CTA.
  int swizzle;               // Height, in groups, of the bands in which C is walked.
};

struct alignas(64) TensorMap {
  unsigned char opaque[128];
};

struct Params {
  // Only for kernels that use TMA. The second map of an operand is its low plane or its scales.
  TensorMap a_maps[2], b_maps[2], c_map;
  Product product;
  Schedule schedule;
  // Nonzero to run beside the previous kernel, which must not touch this one's data.
  int overlap;
  // For operands in digits, how many planes each row has. They are all equally far apart.
  int digits;
  // For split-K without clusters: `splits` packed m x n matrices of partial sums.
  void* partial_sums;
};

}  // namespace gemm
