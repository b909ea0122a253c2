// Turns a wild pointer, or a thread that never lets another run, into an error of the launch.
#pragma once

#include <time.h>
#include <unistd.h>

#include <csignal>

#include "emulator.h"

// Watches the host thread that creates it, for as long as it lives.
class Watchdog {
 public:
  explicit Watchdog(unsigned patience_ms) {
    struct sigaction action{};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = handle;
    sigaction(SIGSEGV, &action, &previous_fault_);
    sigaction(SIGVTALRM, &action, &previous_alarm_);

    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGVTALRM;
    event._sigev_un._tid = gettid();
    has_timer_ = timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer_) == 0;
    const timespec period{patience_ms / 1000, patience_ms % 1000 * 1'000'000L};
    const itimerspec schedule{period, period};
    if (has_timer_) timer_settime(timer_, 0, &schedule, nullptr);
  }
  Watchdog(const Watchdog&) = delete;

  ~Watchdog() {
    if (has_timer_) timer_delete(timer_);
    sigaction(SIGSEGV, &previous_fault_, nullptr);
    sigaction(SIGVTALRM, &previous_alarm_, nullptr);
  }

  static void note_switch() { switched_ = true; }

 private:
  static void handle(int signal, siginfo_t* info, void*) {
    if (signal == SIGSEGV) emulator::fail("illegal address %p", info->si_addr);
    if (!switched_) emulator::fail("an endless loop, or a spin on a plain load");
    switched_ = false;
  }

  static inline volatile sig_atomic_t switched_;
  struct sigaction previous_fault_, previous_alarm_;
  timer_t timer_;
  bool has_timer_;
};
