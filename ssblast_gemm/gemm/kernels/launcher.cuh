// Host-side support for the entry point of an emitted kernel. Built by nvcc, never by NVRTC.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string>

// Internal linkage, so that several emitted files can be linked into one program.
namespace launcher {
namespace {

// Why this thread's latest call failed; empty if it did not.
thread_local std::string last_error;

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so it must not fail the next call too.
  throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(status));
}

inline bool is_aligned(const void* address, size_t alignment) {
  return reinterpret_cast<uintptr_t>(address) % alignment == 0;
}

inline void require_aligned(const void* address, const char* argument) {
  if (!is_aligned(address, 16)) {
    throw std::invalid_argument(std::string(argument) + " must start on a 16-byte boundary");
  }
}

inline unsigned char* bytes(const void* address) {
  return static_cast<unsigned char*>(const_cast<void*>(address));
}

// Makes the device that holds `address` current for its lifetime.
class DeviceScope {
 public:
  explicit DeviceScope(const void* address) {
    cudaPointerAttributes attributes;
    check(cudaPointerGetAttributes(&attributes, address), "finding the device of c");
    if (!attributes.devicePointer) throw std::invalid_argument("c is not in GPU memory");
    check(cudaGetDevice(&previous_), "finding the current device");
    check(cudaSetDevice(attributes.device), "selecting the device of c");
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() { cudaSetDevice(previous_); }

 private:
  int previous_ = 0;
};

// Temporary GPU memory, taken and given back in stream order.
class Workspace {
 public:
  explicit Workspace(cudaStream_t stream) : stream_(stream) {}
  Workspace(const Workspace&) = delete;
  ~Workspace() {
    if (address_) cudaFreeAsync(address_, stream_);
  }

  // At most once.
  unsigned char* allocate(size_t size) {
    check(cudaMallocAsync(&address_, size, stream_), "allocating a workspace");
    return bytes(address_);
  }

  // A dense matrix as aligned rows that are `pitch` bytes apart: in place if it is so already.
  const unsigned char* aligned_rows(const void* matrix, size_t rows, size_t row_bytes, size_t pitch,
                                    size_t alignment) {
    if (row_bytes == pitch && is_aligned(matrix, alignment)) return bytes(matrix);
    unsigned char* copy = allocate(rows * pitch);
    check(cudaMemcpy2DAsync(copy, pitch, matrix, row_bytes, row_bytes, rows,
                            cudaMemcpyDeviceToDevice, stream_),
          "aligning an operand");
    return copy;
  }

 private:
  cudaStream_t stream_;
  void* address_ = nullptr;
};

// A tiled TMA view of a matrix. Sizes are columns, then rows; the pitch is in bytes.
struct TiledView {
  CUtensorMapDataType data_type;
  const void* address;
  cuuint64_t sizes[2];
  cuuint64_t pitch;
  cuuint32_t box[2];
  CUtensorMapSwizzle swizzle;
  bool is_small;  // Whether it spans less than 128 KiB.
};

inline void encode_tensor_map(void* map, const TiledView& view) {
  // Looked up at run time, so that the driver is not needed to link.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding cuTensorMapEncodeTiled");
    if (!function) throw std::runtime_error("the driver is too old for TMA");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint32_t element_strides[2] = {1, 1};
  // Fetching 256 bytes pays only where rows start on as many.
  const auto fetch =
      view.pitch % 256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  const CUresult status =
      encode(static_cast<CUtensorMap*>(map), view.data_type, 2, bytes(view.address), view.sizes,
             &view.pitch, view.box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, view.swizzle,
             fetch, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("encoding a tensor map: driver error " + std::to_string(status));
  }
  // Drivers up to at least CUDA 13.3 set bit 85 wrongly for a small tensor, and Blackwell then
  // makes sporadic illegal accesses. The bit is reserved on Hopper.
  if (view.is_small) bytes(map)[85 / 8] &= ~(1 << 85 % 8);
}

struct Geometry {
  unsigned blocks;
  unsigned threads;
  unsigned cluster = 1;
  unsigned shared_bytes = 0;
};

template <class Params>
void launch(void (*kernel)(Params), const Geometry& geometry, const Params& params,
            cudaStream_t stream) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             geometry.shared_bytes),
        "preparing the kernel");
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {geometry.cluster, 1, 1};
  const cudaLaunchConfig_t config = {
      .gridDim = geometry.blocks,
      .blockDim = geometry.threads,
      .dynamicSmemBytes = geometry.shared_bytes,
      .stream = stream,
      .attrs = &cluster,
      .numAttrs = geometry.cluster > 1 ? 1u : 0u,
  };
  void* arguments[] = {const_cast<Params*>(&params)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments),
        "launching the kernel");
}

// The entry point returns nothing, so a failure is printed and kept in `last_error`.
template <class Body>
void report_failure_of(const char* entry_point, Body body) {
  last_error.clear();
  try {
    body();
  } catch (const std::exception& error) {
    last_error = error.what();
    std::fprintf(stderr, "%s: %s\n", entry_point, error.what());
  }
}

}  // namespace
}  // namespace launcher
