// The block's shared memory.
#pragma once

__device__ __forceinline__ unsigned char* dynamic_shared_memory() {
  // 1024 bytes is the period of the widest swizzle.
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return shared_bytes;
}
