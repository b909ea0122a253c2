// How the blocks that share a panel tell each other their pivot candidates.
#pragma once

#include "solver/kernels/ptx/exchange.cuh"
#include "solver/kernels/scalar.cuh"

namespace solver {

constexpr int kPanelThreads = 256;
constexpr int kLargestTeam = 16;
// A counter, and two sets of 16 bytes for each thread.
constexpr int kMailboxWords = 4 + 2 * kPanelThreads * 4;

// Two sets of slots take turns: a block can be at most one column ahead of the slowest.
template <class Message>
struct Inbox {
  Message from[2][kLargestTeam];
  unsigned long long arrived[2];
};

// One thread-block cluster, whose blocks write into each other's shared memory.
template <class Message>
class ClusterTeam {
 public:
  __device__ ClusterTeam(Inbox<Message>& inbox, unsigned*) : inbox_(inbox) {
    if (threadIdx.x < 2) gemm::ptx::initialize_barrier(&inbox.arrived[threadIdx.x], 1);
    gemm::ptx::fence_barrier_initialization();
    synchronize();
  }

  // Sends the first kVectors * 16 bytes of `mine`, and returns every block's message.
  template <int kVectors>
  __device__ __forceinline__ const Message* exchange(const Message& mine, int turn) {
    unsigned long long* barrier = &inbox_.arrived[turn % 2];
    const unsigned rank = threadIdx.x / 16, vector = threadIdx.x % 16;
    if (rank < gridDim.x && vector < kVectors) {
      ptx::send_to_cta(reinterpret_cast<float4*>(&inbox_.from[turn % 2][blockIdx.x]) + vector,
                       reinterpret_cast<const float4*>(&mine)[vector], barrier, rank);
    }
    if (threadIdx.x == 0) gemm::ptx::arrive_expecting_bytes(barrier, gridDim.x * kVectors * 16);
    gemm::ptx::wait_for_phase(barrier, turn / 2 % 2);
    return inbox_.from[turn % 2];
  }

  // Also makes the team's global stores visible to it.
  __device__ void synchronize() {
    __syncwarp();
    gemm::ptx::cluster_sync();
  }

 private:
  Inbox<Message>& inbox_;
};

// A barrier for all blocks of a cooperative grid, on a counter that starts at zero.
class GridBarrier {
 public:
  __device__ explicit GridBarrier(unsigned* counter) : counter_(counter) {}

  __device__ void synchronize() {
    arrivals_ += gridDim.x;
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(counter_, 1u);
      while (ptx::poll(counter_) < arrivals_) {
      }
      __threadfence();
    }
    __syncthreads();
  }

 private:
  unsigned* counter_;
  unsigned arrivals_ = 0;
};

// A cooperative grid, for GPUs without large clusters. `mailbox` starts with a zeroed counter.
template <class Message>
class GridTeam : public GridBarrier {
 public:
  __device__ GridTeam(Inbox<Message>& inbox, unsigned* mailbox)
      : GridBarrier(mailbox), inbox_(inbox), slots_(reinterpret_cast<float4*>(mailbox) + 1) {}

  template <int kVectors>
  __device__ __forceinline__ const Message* exchange(const Message& mine, int turn) {
    const unsigned rank = threadIdx.x / 16, vector = threadIdx.x % 16;
    float4* slot = slots_ + turn % 2 * kPanelThreads + threadIdx.x;
    if (rank == blockIdx.x && vector < kVectors) {
      *slot = reinterpret_cast<const float4*>(&mine)[vector];
    }
    synchronize();
    if (rank < gridDim.x && vector < kVectors) {
      reinterpret_cast<float4*>(&inbox_.from[turn % 2][rank])[vector] = __ldcg(slot);
    }
    __syncthreads();
    return inbox_.from[turn % 2];
  }

 private:
  Inbox<Message>& inbox_;
  float4* slots_;
};

}  // namespace solver
