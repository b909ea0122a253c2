// What emulated intrinsics and the twins of the PTX wrappers may ask of the scheduler.
// Every kernel includes this, so it stays clear of the C++ library, which is slow to compile.
#pragma once

struct uint3 {
  unsigned x, y, z;
};
using dim3 = uint3;

// Those of the running thread.
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

// Ends the launch; Python raises KernelError with this text and the thread's position.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

unsigned thread_rank();  // within the block
unsigned cluster_rank();
dim3 cluster_dim();

// Shared addresses are 32 bits as on the GPU: the cluster rank from bit 24, the offset below it.
constexpr unsigned kRankShift = 24;
unsigned char* shared_memory();
unsigned shared_address(const void* pointer);
unsigned char* shared_pointer(unsigned address, unsigned bytes);

struct Votes {
  unsigned ayes, voters;
};
// Barriers count exited threads as arrived. `threads` is 0 for the whole block.
Votes block_barrier(unsigned id, unsigned threads, bool vote, bool wait = true);
void warpgroup_barrier();
void cluster_arrive();
void cluster_wait();

// Publishes `bytes` of `value` and waits for the lanes of `mask`. The result is valid until the
// caller's next exchange.
struct Exchange {
  static constexpr unsigned kMaxBytes = 64;
  unsigned present;
  alignas(16) unsigned char lanes[32][kMaxBytes];
};
const Exchange& warp_exchange(unsigned mask, const void* value, unsigned bytes);

// Sleeps until wake(key). `what` names the wait in a deadlock report.
void sleep_on(const void* key, const char* what);
void wake(const void* key);
// For loads that may be part of a spin loop: lets others run if `address` has nothing new.
void poll(const volatile void* address, unsigned bytes);

// A copy of a small lambda.
class Work {
 public:
  template <class Lambda>
  Work(Lambda lambda) : run_([](const void* self) { (*static_cast<const Lambda*>(self))(); }) {
    static_assert(__is_trivially_copyable(Lambda) && sizeof(Lambda) <= sizeof(closure_));
    __builtin_memcpy(closure_, &lambda, sizeof(Lambda));
  }
  void operator()() const { run_(closure_); }

 private:
  void (*run_)(const void*);
  alignas(16) unsigned char closure_[112];
};

// Asynchronous work runs as late as it may, so that a missing wait shows. Deferred work runs when
// no thread can; work in a thread's groups runs when that thread waits for it.
void defer(const Work& work);
enum class Engine { copy, bulk_store, wgmma, count };
void add_to_group(Engine engine, const Work& work);
void commit_group(Engine engine);
void wait_for_groups(Engine engine, unsigned pending);
void defer_groups(Engine engine);

unsigned long long nanoseconds();

}  // namespace emulator
