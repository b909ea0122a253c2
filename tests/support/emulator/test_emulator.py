"""The emulator does what CUDA does, and reports what a GPU would hang or crash on."""

import ctypes

import pytest
import torch

from ssblast_gemm.runtime import KernelSource, load_kernel
from tests.support.emulator import KernelError, emulated_gpu

# One kernel holds every case, to be compiled once.
SOURCE = KernelSource(
    "cases",
    """
#include "gemm/kernels/ptx/cluster.cuh"
using namespace gemm::ptx;

struct Params { int* data; int which; };
enum { collectives, race, neighbours, handoff, unwritten, lost_arrival, endless_poll,
       wild_pointer, misaligned, shared_overrun, array_overrun, plain_spin };

extern "C" __global__ void cases(const Params p) {
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  auto* barrier = reinterpret_cast<unsigned long long*>(dynamic_shared_memory());
  int* shared = reinterpret_cast<int*>(barrier + 1);
  switch (p.which) {
    case collectives:
      p.data[i] = __shfl_xor_sync(~0u, t, 1) + 100 * __popc(__ballot_sync(~0u, t % 4 == 0));
      p.data[i] += 1000 * __syncthreads_count(t < 5) + 10000 * __reduce_max_sync(~0u, t);
      break;
    case race:
      shared[t] = t;
      p.data[i] = shared[0];
      break;
    case neighbours:
      shared[t] = i;
      cluster_sync();
      p.data[i] = *in_cta(shared + t, blockIdx.x ^ 1);
      cluster_sync();
      break;
    case handoff:
      if (i == 127) atomicExch(p.data + 127, 7);
      while (!atomicAdd(p.data + 127, 0)) {}
      p.data[i] = 7;
      break;
    case unwritten: p.data[i] = shared[t]; break;
    case lost_arrival:
      if (t == 0) initialize_barrier(barrier, 65);
      __syncthreads();
      arrive(barrier);
      wait_for_phase(barrier, 0);
      break;
    case endless_poll: while (!__ldcv(p.data)) {} break;
    case wild_pointer: *reinterpret_cast<int*>(8ull * p.which) = 1; break;
    case misaligned: *reinterpret_cast<float4*>(p.data + 1) = {}; break;
    case shared_overrun: shared[64] = 0; break;
    case plain_spin: while (!*static_cast<volatile int*>(p.data)) {} break;
    case array_overrun: int few[4] = {}; p.data[i] = few[t]; break;
  }
}
""",
)


class Params(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("which", ctypes.c_int))


def run(which, *, reverse_threads=False, **options):
    data = torch.zeros(2, 64, dtype=torch.int32)
    with emulated_gpu(reverse_threads=reverse_threads, patience_ms=300):
        params = Params(data.data_ptr(), which)
        load_kernel(SOURCE, 0).prepare(params, 2, 64, shared_bytes=8 + 256, **options)(0)
    return data


@pytest.mark.parametrize("reverse", [False, True])
def test_collectives(reverse):
    expected = [(t ^ 1) + 800 + 5000 + 10000 * (t | 31) for t in range(64)]
    assert run(0, reverse_threads=reverse).tolist() == [expected] * 2


def test_a_race_shows_in_one_of_the_two_orders():
    assert not torch.equal(run(1), run(1, reverse_threads=True))


def test_a_cluster_shares_its_memory():
    assert torch.equal(run(2, cluster=2), torch.arange(128).view(2, 64).flip(0))


def test_only_a_cooperative_launch_may_wait_for_a_later_block():
    assert (run(3, cooperative=True) == 7).all()
    with pytest.raises(KernelError, match="deadlock"):
        run(3)


def test_shared_memory_starts_as_nan():
    assert run(4).view(torch.float32).isnan().all()


@pytest.mark.parametrize(
    ("which", "report"),
    [
        (5, "threads 0-63 wait for an mbarrier"),
        (6, "threads 0-63 wait for a polled value"),
        (7, "illegal address"),
        (8, r"kernel.cpp:\d+: misaligned"),
        (9, "wrote outside its 264 bytes"),
        (10, "index 4 is outside"),
        (11, "an endless loop"),
    ],
)
def test_a_fault_is_reported_and_the_next_launch_works(which, report):
    with pytest.raises(KernelError, match=report):
        run(which)
    assert run(2, cluster=2)[0, 0] == 64
