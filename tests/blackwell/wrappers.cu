// Each tcgen05 instruction, through the package's wrapper or, with -DTHEIRS, through NVIDIA's own
// in cuda::ptx, whose arguments are named. Both builds must give the same machine code.
#include <cuda/ptx>

#include "gemm/kernels/ptx/tcgen05.cuh"

using gemm::tcgen05::Kind;
namespace ours = gemm::tcgen05;
namespace theirs = cuda::ptx;

#ifdef THEIRS
#define EITHER(our_call, ...) __VA_ARGS__
#else
#define EITHER(our_call, ...) our_call
#endif

template <int kCtas>
__global__ void instructions(unsigned d, uint64_t a, uint64_t b, unsigned instruction, bool adds,
                             unsigned a_scales, unsigned b_scales, unsigned* out) {
  [[maybe_unused]] const auto group = [] {
    if constexpr (kCtas == 1) {
      return theirs::cta_group_1;
    } else {
      return theirs::cta_group_2;
    }
  }();
  __shared__ unsigned address;
  __shared__ unsigned long long barrier;
  [[maybe_unused]] auto* their_barrier = reinterpret_cast<uint64_t*>(&barrier);

  EITHER(ours::allocate<kCtas>(&address, 512), theirs::tcgen05_alloc(group, &address, 512),
         theirs::tcgen05_relinquish_alloc_permit(group));
  EITHER(ours::fence_after_wait(), theirs::tcgen05_fence_after_thread_sync());
  EITHER(ours::copy_scales<kCtas>(a_scales, a),
         theirs::tcgen05_cp_32x128b_warpx4(group, a_scales, a));

#define DENSE(kind)                                                  \
  EITHER((ours::mma<kCtas, Kind::kind>(d, a, b, instruction, adds)), \
         theirs::tcgen05_mma(theirs::kind_##kind, group, d, a, b, instruction, adds))
#define SCALED(kind, scales)                                                               \
  EITHER((ours::mma<kCtas, Kind::kind>(d, a, b, instruction, adds, a_scales, b_scales)),   \
         theirs::tcgen05_mma_block_scale_vec_##scales(theirs::kind_##kind, group, d, a, b, \
                                                      instruction, a_scales, b_scales, adds))
  DENSE(f16);
  DENSE(tf32);
  DENSE(i8);
  DENSE(f8f6f4);
  SCALED(mxf8f6f4, 1x);
  SCALED(mxf4, 2x);
  SCALED(mxf4nvf4, 4x);

  EITHER(ours::commit<kCtas>(&barrier),
         kCtas == 1 ? theirs::tcgen05_commit(group, their_barrier)
                    : theirs::tcgen05_commit_multicast(group, their_barrier, 0b11));
  unsigned cells[16];
  EITHER(ours::load(cells, d), theirs::tcgen05_ld_32x32b(cells, d), theirs::tcgen05_wait_ld());
  EITHER(ours::fence_before_signal(), theirs::tcgen05_fence_before_thread_sync());
  for (int i = 0; i < 16; ++i) out[32 * i + threadIdx.x] = cells[i];
  EITHER(ours::deallocate<kCtas>(d, 512), theirs::tcgen05_dealloc(group, d, 512));
}

template __global__ void instructions<CTAS>(unsigned, uint64_t, uint64_t, unsigned, bool, unsigned,
                                            unsigned, unsigned*);
