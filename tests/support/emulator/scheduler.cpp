// Runs a grid on one host thread. A CUDA thread runs until it has to wait, so a kernel that lacks
// a barrier gives a wrong result in at least one of the two thread orders.
#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "emulator.h"
#include "fiber.h"
#include "watchdog.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

// Mirrored by _Launch in kernel.py.
struct Launch {
  void (*kernel)(const void*);
  const void* params;
  dim3 grid, block, cluster;
  unsigned shared_bytes, all_resident, reverse_threads, patience_ms;
};

namespace {

constexpr unsigned kSharedBase = 1024;   // the GPU keeps the first KiB for itself
constexpr unsigned kSharedGuard = 4096;  // checked for stray stores when a block ends
constexpr unsigned char kPoison = 0xFF;  // a NaN in every floating-point format that has one
constexpr unsigned kNamedBarriers = 16;
constexpr unsigned kMaxIdleRounds = 4096;  // of polling with nothing new, before it is a deadlock

struct Block;
struct Cluster;

struct Groups {
  unsigned committed = 0;
  std::vector<std::pair<unsigned, Work>> unfinished;  // each with the number of its group
};

struct Thread {
  Block* block;
  unsigned rank;
  uint3 index;
  Fiber* fiber = nullptr;
  const char* waits_for = "its turn";
  bool exited = false;
  unsigned cluster_phase = 0;
  Groups groups[static_cast<int>(Engine::count)];
};

struct Barrier {
  unsigned arrived = 0, expected = 0, ayes = 0, phase = 0;
  Votes result{};
  std::vector<Thread*> sleepers;
};

// Two buffers, since a lane may start the next exchange while others still read this one.
struct Rendezvous {
  unsigned arrived = 0, phase = 0;
  Exchange buffers[2];
  std::vector<Thread*> sleepers;
};

struct Warp {
  unsigned alive = 0;
  std::map<unsigned, Rendezvous> by_mask;
};

struct Block {
  Cluster* cluster;
  unsigned rank, alive;
  uint3 index;
  std::vector<unsigned char> storage;
  unsigned char* shared;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Barrier barriers[kNamedBarriers + 8];  // then one for each warpgroup
};

struct Cluster {
  std::deque<Block> blocks;
  unsigned alive = 0;
  Barrier barrier;
};

struct Deferred {
  Thread* issuer;
  Work work;
};

// The clusters that are resident together.
struct Wave {
  std::deque<Cluster> clusters;
  std::deque<Thread*> ready;
  std::vector<Thread*> polling;
  std::deque<Deferred> deferred;
  std::unordered_map<const void*, std::vector<Thread*>> sleepers;
  std::unordered_map<const volatile void*, size_t> polled;
  unsigned alive = 0, idle_rounds = 0;
};

Launch launch;
std::unique_ptr<Wave> wave;
Thread* current;
std::vector<Fiber*> spare_fibers;
std::string error;
sigjmp_buf on_failure;

unsigned volume(dim3 d) { return d.x * d.y * d.z; }
uint3 unflatten(unsigned i, dim3 d) { return {i % d.x, i / d.x % d.y, i / d.x / d.y}; }

std::string describe(uint3 i) {
  return "(" + std::to_string(i.x) + ", " + std::to_string(i.y) + ", " + std::to_string(i.z) + ")";
}

void become(Thread* thread) {
  Watchdog::note_switch();
  current = thread;
  threadIdx = thread->index;
  blockIdx = thread->block->index;
}

void suspend(const char* what) {
  current->waits_for = what;
  current->fiber->suspend();
}

void sleep_in(std::vector<Thread*>& sleepers, const char* what) {
  sleepers.push_back(current);
  suspend(what);
}

void wake_all(std::vector<Thread*>& sleepers) {
  wave->ready.insert(wave->ready.end(), sleepers.begin(), sleepers.end());
  sleepers.clear();
}

void release_if_complete(Barrier& barrier, unsigned alive) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected ? barrier.expected : alive)) {
    return;
  }
  barrier.result = {barrier.ayes, barrier.arrived};
  barrier.arrived = barrier.ayes = 0;
  ++barrier.phase;
  wake_all(barrier.sleepers);
}

void release_if_complete(Rendezvous& meeting, unsigned expected) {
  if (meeting.arrived == 0 || (expected & ~meeting.arrived)) return;
  meeting.buffers[meeting.phase++ % 2].present = meeting.arrived;
  meeting.arrived = 0;
  wake_all(meeting.sleepers);
}

// Waits too, unless `what` is null.
Votes arrive_at(unsigned id, unsigned threads, bool vote, const char* what) {
  Barrier& barrier = current->block->barriers[id];
  if (barrier.arrived && barrier.expected != threads) fail("barrier %u has two counts", id);
  barrier.expected = threads;
  barrier.ayes += vote;
  ++barrier.arrived;
  // Even the last to arrive queues up, which keeps the threads in their order.
  if (what) barrier.sleepers.push_back(current);
  release_if_complete(barrier, current->block->alive);
  if (what) suspend(what);
  return barrier.result;
}

Groups& groups_of(Engine engine) { return current->groups[static_cast<int>(engine)]; }

void check_shared_guards(const Block& block) {
  auto intact = [](const unsigned char* guard) {
    return std::count(guard, guard + kSharedGuard, kPoison) == kSharedGuard;
  };
  if (!intact(block.shared - kSharedGuard) || !intact(block.shared + launch.shared_bytes)) {
    fail("the block wrote outside its %u bytes of shared memory", launch.shared_bytes);
  }
}

void retire(Thread& thread) {
  Block& block = *thread.block;
  Warp& warp = block.warps[thread.rank / 32];
  if (!groups_of(Engine::wgmma).unfinished.empty()) fail("exit before a wgmma was waited for");
  defer_groups(Engine::bulk_store);
  thread.exited = true;
  warp.alive &= ~(1u << thread.rank % 32);
  --block.alive, --block.cluster->alive, --wave->alive;
  wave->idle_rounds = 0;
  for (auto& [mask, meeting] : warp.by_mask) release_if_complete(meeting, mask & warp.alive);
  for (Barrier& barrier : block.barriers) release_if_complete(barrier, block.alive);
  Barrier& cluster_barrier = block.cluster->barrier;
  if (thread.cluster_phase > cluster_barrier.phase) --cluster_barrier.arrived;
  release_if_complete(cluster_barrier, block.cluster->alive);
  if (block.alive == 0) check_shared_guards(block);
}

void run_threads_forever() {
  for (;;) {
    launch.kernel(launch.params);
    retire(*current);
    current->fiber->suspend();
  }
}

void resume(Thread* thread) {
  become(thread);
  if (!thread->fiber) {
    if (spare_fibers.empty()) spare_fibers.push_back(new Fiber(run_threads_forever));
    thread->fiber = spare_fibers.back();
    spare_fibers.pop_back();
  }
  thread->fiber->resume();
  if (thread->exited) spare_fibers.push_back(std::exchange(thread->fiber, nullptr));
}

void admit_cluster(uint3 position) {
  Cluster& cluster = wave->clusters.emplace_back();
  const dim3 shape = launch.cluster;
  const unsigned threads = volume(launch.block);
  for (unsigned rank = 0; rank < volume(shape); ++rank) {
    Block& block = cluster.blocks.emplace_back();
    const uint3 offset = unflatten(rank, shape);
    block.cluster = &cluster;
    block.rank = rank;
    block.alive = threads;
    block.index = {position.x * shape.x + offset.x, position.y * shape.y + offset.y,
                   position.z * shape.z + offset.z};
    block.storage.assign(launch.shared_bytes + 2 * kSharedGuard + 1024, kPoison);
    block.shared = block.storage.data() + kSharedGuard;
    block.shared += -reinterpret_cast<uintptr_t>(block.shared) % 1024;
    block.warps.resize((threads + 31) / 32);
    block.threads.reserve(threads);
    for (unsigned t = 0; t < threads; ++t) {
      block.threads.push_back({&block, t, unflatten(t, launch.block)});
      block.warps[t / 32].alive |= 1u << t % 32;
      wave->ready.push_back(&block.threads.back());
    }
    cluster.alive += threads;
    wave->alive += threads;
  }
}

[[noreturn]] void report_deadlock() {
  error = "deadlock:";
  unsigned lines = 0;
  for (const Cluster& cluster : wave->clusters) {
    for (const Block& block : cluster.blocks) {
      for (auto first = block.threads.begin(); first != block.threads.end();) {
        auto end = std::find_if(first, block.threads.end(), [&](const Thread& thread) {
          return thread.exited != first->exited || strcmp(thread.waits_for, first->waits_for);
        });
        if (!first->exited && ++lines <= 32) {
          error += "\n  block " + describe(block.index) + ", threads " +
                   std::to_string(first->rank) + "-" + std::to_string(end[-1].rank) + " wait for " +
                   first->waits_for;
        }
        first = end;
      }
    }
  }
  siglongjmp(on_failure, 1);
}

void run_wave() {
  if (launch.reverse_threads) std::reverse(wave->ready.begin(), wave->ready.end());
  while (wave->alive || !wave->deferred.empty()) {
    if (!wave->ready.empty()) {
      Thread* thread = wave->ready.front();
      wave->ready.pop_front();
      resume(thread);
    } else if (!wave->deferred.empty()) {
      become(wave->deferred.front().issuer);
      wave->deferred.front().work();
      wave->deferred.pop_front();
    } else if (!wave->polling.empty() && ++wave->idle_rounds < kMaxIdleRounds) {
      wake_all(wave->polling);
    } else {
      report_deadlock();
    }
  }
}

void run_grid() {
  const dim3 clusters{gridDim.x / launch.cluster.x, gridDim.y / launch.cluster.y,
                      gridDim.z / launch.cluster.z};
  for (unsigned next = 0; next < volume(clusters);) {
    wave = std::make_unique<Wave>();
    do {
      admit_cluster(unflatten(next++, clusters));
    } while (launch.all_resident && next < volume(clusters));
    run_wave();
  }
}

// Fibers that stopped inside the kernel cannot be reused.
void discard_wave() {
  for (Cluster& cluster : wave->clusters) {
    for (Block& block : cluster.blocks) {
      for (Thread& thread : block.threads) delete thread.fiber;
    }
  }
}

}  // namespace

void fail(const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  error = text + (" (block " + describe(blockIdx) + ", thread " + describe(threadIdx) + ")");
  siglongjmp(on_failure, 1);
}

unsigned thread_rank() { return current->rank; }
unsigned cluster_rank() { return current->block->rank; }
dim3 cluster_dim() { return launch.cluster; }
unsigned char* shared_memory() { return current->block->shared; }

unsigned shared_address(const void* pointer) {
  for (const Block& block : current->block->cluster->blocks) {
    const size_t offset = static_cast<const unsigned char*>(pointer) - block.shared;
    if (offset <= launch.shared_bytes) return block.rank << kRankShift | (kSharedBase + offset);
  }
  fail("%p is not in the %u bytes of shared memory", pointer, launch.shared_bytes);
}

unsigned char* shared_pointer(unsigned address, unsigned bytes) {
  const auto& blocks = current->block->cluster->blocks;
  const unsigned rank = address >> kRankShift;
  const size_t offset = address % (1u << kRankShift) - kSharedBase;
  if (rank >= blocks.size() || offset + bytes > launch.shared_bytes) {
    fail("%u bytes at shared address 0x%x are out of range", bytes, address);
  }
  if (blocks[rank].alive == 0) fail("shared memory of cluster rank %u used after its exit", rank);
  return blocks[rank].shared + offset;
}

Votes block_barrier(unsigned id, unsigned threads, bool vote, bool wait) {
  if (id >= kNamedBarriers || threads % 32)
    fail("barrier %u of %u threads is illegal", id, threads);
  return arrive_at(id, threads, vote, wait ? id ? "a named barrier" : "__syncthreads" : nullptr);
}

void warpgroup_barrier() {
  arrive_at(kNamedBarriers + current->rank / 128, 128, false, "the rest of the warpgroup");
}

void cluster_arrive() {
  Cluster& cluster = *current->block->cluster;
  if (current->cluster_phase > cluster.barrier.phase) fail("two cluster arrivals without a wait");
  ++current->cluster_phase;
  ++cluster.barrier.arrived;
  release_if_complete(cluster.barrier, cluster.alive);
}

void cluster_wait() {
  Barrier& barrier = current->block->cluster->barrier;
  while (barrier.phase < current->cluster_phase) sleep_in(barrier.sleepers, "the cluster barrier");
}

const Exchange& warp_exchange(unsigned mask, const void* value, unsigned bytes) {
  const unsigned lane = current->rank % 32;
  if (!(mask >> lane & 1)) fail("lane %u is not in its own mask 0x%08x", lane, mask);
  Warp& warp = current->block->warps[current->rank / 32];
  Rendezvous& meeting = warp.by_mask[mask];
  Exchange& buffer = meeting.buffers[meeting.phase % 2];
  if (bytes) memcpy(buffer.lanes[lane], value, bytes);
  meeting.arrived |= 1u << lane;
  meeting.sleepers.push_back(current);
  release_if_complete(meeting, mask & warp.alive);
  suspend("the rest of the warp");
  return buffer;
}

void sleep_on(const void* key, const char* what) { sleep_in(wave->sleepers[key], what); }

void wake(const void* key) {
  wave->idle_rounds = 0;
  if (auto found = wave->sleepers.find(key); found != wave->sleepers.end()) wake_all(found->second);
}

void poll(const volatile void* address, unsigned bytes) {
  const std::string_view value(static_cast<const char*>(const_cast<const void*>(address)), bytes);
  const size_t digest = std::hash<std::string_view>()(value);
  auto [seen, first] = wave->polled.try_emplace(address, digest);
  if (first || std::exchange(seen->second, digest) != digest) {
    wave->idle_rounds = 0;
  } else {
    sleep_in(wave->polling, "a polled value");
  }
}

void defer(const Work& work) { wave->deferred.push_back({current, work}); }

void add_to_group(Engine engine, const Work& work) {
  groups_of(engine).unfinished.emplace_back(groups_of(engine).committed, work);
}

void commit_group(Engine engine) { ++groups_of(engine).committed; }

void wait_for_groups(Engine engine, unsigned pending) {
  auto& [committed, unfinished] = groups_of(engine);
  auto next = unfinished.begin();
  for (; next != unfinished.end() && next->first + pending < committed; ++next) next->second();
  unfinished.erase(unfinished.begin(), next);
}

void defer_groups(Engine engine) {
  for (const auto& [group, work] : std::exchange(groups_of(engine).unfinished, {})) defer(work);
}

unsigned long long nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Returns null, or what went wrong.
extern "C" const char* emulator_launch(const Launch* request) {
  launch = *request;
  gridDim = launch.grid;
  blockDim = launch.block;
  const Watchdog watchdog(launch.patience_ms);
  if (sigsetjmp(on_failure, 1)) {
    discard_wave();
    return error.c_str();
  }
  run_grid();
  return nullptr;
}

// Kernels are built with -fsanitize=alignment,bounds; these stand in for the sanitizer's library.
struct SourceLocation {
  const char* file;
  unsigned line;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(const SourceLocation* at, void* pointer) {
  fail("%s:%u: misaligned address %p", at->file, at->line, pointer);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(const SourceLocation* at, long index) {
  fail("%s:%u: index %ld is outside its array", at->file, at->line, index);
}

}  // namespace emulator
