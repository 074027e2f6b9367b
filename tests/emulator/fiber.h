// A function that can be suspended: one CUDA thread.
#pragma once

#include <cstddef>

#if !defined(__x86_64__) || !defined(__linux__)
#define JAXGRAD_UCONTEXT
#include <ucontext.h>
#endif

namespace jaxgrad::emulator {

class Fiber {
 public:
  Fiber();
  ~Fiber();
  Fiber(const Fiber&) = delete;

  // Forgets whatever was running. `entry` must never return.
  void start(void (*entry)());
  void resume();   // From the scheduler.
  void suspend();  // From the fiber.

 private:
  std::byte* stack_;
#ifdef JAXGRAD_UCONTEXT
  ucontext_t own_, scheduler_;
#else
  void *own_ = nullptr, *scheduler_ = nullptr;
#endif
};

}  // namespace jaxgrad::emulator
