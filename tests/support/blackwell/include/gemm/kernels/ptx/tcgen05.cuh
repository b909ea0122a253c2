// A software model that stands in for the package's header of this name, on Hopper or the emulator.
//
// An mma or a copy is checked when it is issued, but carried out only at the commit, and its shared
// memory must be the same at both moments. So a wait that is missing on either side shows.
#pragma once

#include "gemm/kernels/ptx/tma.cuh"
#include "model/padded_copy.cuh"
#include "model/tensor_core.cuh"

namespace model {

__device__ inline void enqueue(Operation operation, int ctas) {
  Cta& first = this_cta();
  MODEL_REQUIRE(first.ctas == ctas, "instructions differ in cta_group");
  MODEL_REQUIRE(blockIdx.x % ctas == 0, "only a pair's first CTA is modelled as issuing");
  MODEL_REQUIRE(ctas == 1 || *gemm::ptx::in_cta(first.address_in_shared, 1) == first.first_column,
                "the second CTA has not allocated");
  MODEL_REQUIRE(first.queued < 64, "too much uncommitted work");
  check_descriptor(operation.a);
  if (operation.b) check_descriptor(operation.b);
  operation.checksum = checksum(operation, ctas);
  first.queue[first.queued++] = operation;
}

// Calls visit(use) for each quarter of each of these columns in each CTA. A lane in the address
// counts as a column out of range.
template <class Visit>
__device__ void for_each_use(int ctas, unsigned address, int columns, Visit visit) {
  for (Cta* cta = &this_cta(); cta != &this_cta() + ctas; ++cta) {
    require_allocated(*cta, address, columns);
    for (int i = 0; i < 4 * columns; ++i) visit(cta->use[i / columns][address + i % columns]);
  }
}

__device__ __noinline__ inline void issue_copy(const Operation operation, int ctas) {
  __threadfence();
  MODEL_REQUIRE(operation.target % 4 == 0, "scales are copied to a misaligned column");
  for_each_use(ctas, operation.target, 4, [](volatile unsigned char& use) {
    MODEL_REQUIRE(use == kNothing || use == kScales, "scales overwrite sums");
    use = kScales;
  });
  enqueue(operation, ctas);
}

__device__ __noinline__ inline void issue_mma(const Operation operation, int ctas) {
  __threadfence();
  const Instruction instruction{Kind(operation.kind), operation.instruction};
  instruction.check(ctas);
  if (instruction.is_scaled()) {
    const auto holds_scales = [](volatile unsigned char& use) {
      MODEL_REQUIRE(use == kScales, "an mma reads scales that were never copied");
    };
    for_each_use(ctas, operation.a_scales, scale_column(kLanes - 1) + 1, holds_scales);
    for_each_use(ctas, operation.b_scales, scale_column(instruction.n() - 1) + 1, holds_scales);
  }
  for_each_use(ctas, operation.target, instruction.n(), [&](volatile unsigned char& use) {
    const unsigned char was = use;
    MODEL_REQUIRE(was != kScales, "sums overwrite scales");
    MODEL_REQUIRE(was < kReadByWarp, "sums are overwritten with no fence after their load");
    MODEL_REQUIRE(operation.accumulates || was == kNothing, "sums are overwritten unread");
    MODEL_REQUIRE(!operation.accumulates || was != kNothing, "an mma adds to stale sums");
    use = kSumsInFlight;
  });
  enqueue(operation, ctas);
}

// Only the kernel's own kind is compiled: mma<kKind> leaves its address here.
using Multiplier = void (*)(const Operation&, Cta&, int);
__device__ Multiplier multiplier;

__device__ __noinline__ inline void finish_queue(int ctas) {
  Cta& first = this_cta();
  // Time for whoever does not wait for this commit to do harm.
  for (int i = 0; i < 2; ++i) __nanosleep(2000);
  for (const Operation* next = first.queue; next != first.queue + first.queued; ++next) {
    for (int rank = 0; rank < ctas; ++rank) {
      (next->b ? multiplier : copy_chunk)(*next, (&first)[rank], rank);
    }
    MODEL_REQUIRE(checksum(*next, ctas) == next->checksum, "shared memory changed while in use");
  }
  first.queued = 0;
  for (Cta* cta = &first; cta != &first + ctas; ++cta) {
    const unsigned number = cta->commits + 1;
    for (int column = 0; column < kColumns; ++column) {
      if (cta->use[0][column] != kSumsInFlight) continue;
      cta->finished_by[column] = number;
      for (int quarter = 0; quarter < 4; ++quarter) cta->use[quarter][column] = kUnreadSums;
    }
    __threadfence();
    cta->commits = number;
  }
  __threadfence();
}

}  // namespace model

namespace gemm::tcgen05 {

// The model's functions need more registers than the kernel leaves its loading warps.
template <int kRegisters>
__device__ void shrink_registers() {}
template <int kRegisters>
__device__ void grow_registers() {}

template <int kCtas>
__device__ void allocate(unsigned* address, unsigned columns) {
  MODEL_REQUIRE(columns >= 32 && columns <= 512 && __popc(columns) == 1, "illegal allocation");
  for (int rank = 0; rank < kCtas && blockIdx.x % kCtas == 0; ++rank) {
    model::take((&model::this_cta())[rank], kCtas, columns, address);
  }
  __syncwarp();
  if (model::lane() == 0) *address = model::kColumns - columns;
}

template <int kCtas>
__device__ void deallocate(unsigned address, unsigned columns) {
  model::Cta& first = model::first_cta(kCtas);
  __syncwarp();
  if (model::lane() != 0) return;
  __threadfence();
  MODEL_REQUIRE(address == first.first_column && address + columns == model::kColumns,
                "what is freed is not what was allocated");
  MODEL_REQUIRE(first.queued == 0, "tensor memory is freed with work uncommitted");
  if (atomicAdd(&first.deallocations, 1u) + 1 < kCtas) return;
  for (int rank = 0; rank < kCtas; ++rank) atomicExch(&(&first)[rank].taken, 0u);
}

__device__ inline void fence_before_signal() {
  volatile unsigned char* use = model::this_cta().use[model::warp() % 4];
  for (int column = model::lane(); column < model::kColumns; column += 32) {
    if (use[column] == model::kReadByWarp + model::warp()) use[column] = model::kNothing;
  }
  __threadfence();
}

__device__ inline void fence_after_wait() {
  model::Cta& cta = model::this_cta();
  __threadfence();
  const unsigned commits = cta.commits;
  if (cta.fenced_after[model::warp()] < commits)
    atomicMax(&cta.fenced_after[model::warp()], commits);
  __threadfence();
}

template <Stacking kStacking>
__device__ void tma_load_padded(void* shared, const TensorMap& map, Corner<kStacking> at,
                                unsigned long long* barrier) {
  model::padded_copy(static_cast<unsigned char*>(shared),
                     reinterpret_cast<const model::PaddedMap&>(map), at.x, at.y, at.z, barrier);
}

template <int kCtas>
__device__ void copy_scales(unsigned address, unsigned long long chunk) {
  model::issue_copy({chunk, 0, address}, kCtas);
}

template <int kCtas, Kind kKind>
__device__ void mma(unsigned sums, unsigned long long a, unsigned long long b, unsigned instruction,
                    bool accumulate, unsigned a_scales = 0, unsigned b_scales = 0) {
  model::multiplier = model::multiply<kKind>;
  model::issue_mma({a, b, sums, instruction, a_scales, b_scales, int(kKind), accumulate}, kCtas);
}

template <int kCtas>
__device__ void commit(unsigned long long* barrier) {
  model::finish_queue(kCtas);
  if (kCtas == 1) return ptx::arrive(barrier);
  for (int rank = 0; rank < kCtas; ++rank) ptx::arrive_in_cta(barrier, rank);
}

__device__ inline void load(unsigned (&d)[16], unsigned address) {
  model::Cta& cta = model::this_cta();
  const int quarter = model::warp() % 4, column = address & 0xFFFF;
  // Slower than the model's issuing, so that an mma that does not wait for this load overtakes it.
  __nanosleep(1'000'000);
  MODEL_REQUIRE(__shfl_sync(~0u, address, 0) == address, "a warp loads from several addresses");
  MODEL_REQUIRE(address >> 16 == 32 * quarter, "a warp loads from another quarter's lanes");
  model::require_allocated(cta, column, 16);
  const int watched = column + model::lane() % 16;
  volatile unsigned char& use = cta.use[quarter][watched];
  MODEL_REQUIRE(use == model::kUnreadSums, "a load of sums that are not committed");
  MODEL_REQUIRE(cta.finished_by[watched] <= __ldcg(&cta.fenced_after[model::warp()]),
                "a load of sums with no fence after their commit");
#pragma unroll
  for (int i = 0; i < 16; ++i) d[i] = __ldcg(&cta.cells[32 * quarter + model::lane()][column + i]);
  __syncwarp();
  use = model::kReadByWarp + model::warp();
  __syncwarp();
}

}  // namespace gemm::tcgen05
