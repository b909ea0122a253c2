// Calls an emitted kernel from C++, with no Python or torch. emitted_kernel.py builds and runs it.
#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

// Defined by the emitted .cu file: C[M, N] = A[M, K] @ B[N, K].T, all row-major on the GPU.
extern "C" void mm_s8_256_384_512(const void* a, const void* b, void* c, cudaStream_t stream);
extern "C" const char* mm_s8_256_384_512_error();  // null after a launch that succeeded

constexpr int kM = 256, kN = 384, kK = 512;

void fail(const char* error) {
  std::fprintf(stderr, "CUDA failed: %s\n", error);
  std::exit(EXIT_FAILURE);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) fail(cudaGetErrorString(status));
}

template <typename T>
T* to_device(const std::vector<T>& values) {
  T* pointer;
  check(cudaMalloc(&pointer, values.size() * sizeof(T)));
  check(cudaMemcpy(pointer, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return pointer;
}

std::vector<int8_t> random_operand(int rows) {
  std::vector<int8_t> values(rows * kK);
  for (int8_t& value : values) value = std::rand() % 256 - 128;
  return values;
}

int main() {
  const std::vector<int8_t> a = random_operand(kM), b = random_operand(kN);
  std::vector<int32_t> c(kM * kN);
  int8_t* device_a = to_device(a);
  int8_t* device_b = to_device(b);
  int32_t* device_c = to_device(c);

  mm_s8_256_384_512(device_a, device_b, device_c, /*stream=*/nullptr);
  if (const char* error = mm_s8_256_384_512_error()) fail(error);
  check(cudaMemcpy(c.data(), device_c, c.size() * sizeof(int32_t), cudaMemcpyDeviceToHost));
  check(cudaFree(device_a));
  check(cudaFree(device_b));
  check(cudaFree(device_c));

  int exact = 0;
  for (int row = 0; row < kM; ++row) {
    for (int column = 0; column < kN; ++column) {
      int32_t sum = 0;
      for (int k = 0; k < kK; ++k) sum += a[row * kK + k] * b[column * kK + k];
      exact += c[row * kN + column] == sum;
    }
  }
  std::printf("%d of %d elements of A @ B.T are exact\n", exact, kM * kN);
  return exact == kM * kN ? EXIT_SUCCESS : EXIT_FAILURE;
}
