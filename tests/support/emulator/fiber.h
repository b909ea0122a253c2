// A reusable stack to run one CUDA thread on.
#pragma once

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <new>

// swapcontext makes a system call, so it only starts a fiber; later switches are _longjmp.
class Fiber {
 public:
  // `body` never returns, and first runs at the first resume().
  explicit Fiber(void (*body)()) : body_(body) {
    stack_ = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack_ == MAP_FAILED) throw std::bad_alloc();
  }
  Fiber(const Fiber&) = delete;
  ~Fiber() { munmap(stack_, kStackBytes); }

  void resume() {
    if (_setjmp(scheduler_)) return;
    if (started_) _longjmp(own_, 1);
    started_ = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack_;
    context.uc_stack.ss_size = kStackBytes;
    context.uc_link = nullptr;
    makecontext(&context, body_, 0);
    setcontext(&context);
  }

  void suspend() {
    if (!_setjmp(own_)) _longjmp(scheduler_, 1);
  }

 private:
  static constexpr size_t kStackBytes = 256 << 10;
  static inline jmp_buf scheduler_;
  void (*body_)();
  void* stack_;
  bool started_ = false;
  jmp_buf own_;
};
