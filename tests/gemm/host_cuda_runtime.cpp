// Stands in for the CUDA runtime calls of an emitted launcher, through the linker's --wrap: memory
// is the host's, and launches and tensor maps go to the test's callbacks.
#include <cuda_runtime.h>

#include <cstdlib>
#include <cstring>

extern "C" {

int (*on_launch)(unsigned blocks, unsigned threads, unsigned cluster, size_t shared, void* params);
void* on_encode;
int live_allocations = 0;

cudaError_t __wrap_cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* address) {
  *attributes = {.type = cudaMemoryTypeDevice, .device = 0, .devicePointer = address};
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t __wrap_cudaSetDevice(int) { return cudaSuccess; }

cudaError_t __wrap_cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t __wrap_cudaMallocAsync(void** address, size_t size, cudaStream_t) {
  ++live_allocations;
  *address = std::memset(std::aligned_alloc(256, size / 256 * 256 + 256), 0xFF, size);
  return cudaSuccess;
}

cudaError_t __wrap_cudaFreeAsync(void* address, cudaStream_t) {
  --live_allocations;
  std::free(address);
  return cudaSuccess;
}

cudaError_t __wrap_cudaMemcpy2DAsync(char* to, size_t to_pitch, const char* from, size_t from_pitch,
                                     size_t bytes, size_t rows, cudaMemcpyKind, cudaStream_t) {
  for (size_t r = 0; r < rows; ++r) std::memcpy(to + r * to_pitch, from + r * from_pitch, bytes);
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                                    unsigned long long, void*) {
  *function = on_encode;
  return cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void** args) {
  const unsigned cluster = config->numAttrs ? config->attrs[0].val.clusterDim.x : 1;
  const int done =
      on_launch(config->gridDim.x, config->blockDim.x, cluster, config->dynamicSmemBytes, args[0]);
  return done == 1 ? cudaSuccess : cudaErrorLaunchFailure;
}
}
