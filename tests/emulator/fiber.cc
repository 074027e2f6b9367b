#include "tests/emulator/fiber.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace jaxgrad::emulator {
namespace {

// Ample for a sanitized build. The odd cache line keeps the stacks' tops in different cache sets.
constexpr size_t kStackBytes = (64 << 10) + 64;

// Frames that were abandoned still have their red zones.
void reclaim([[maybe_unused]] std::byte* stack) {
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(stack, kStackBytes);
#endif
}

}  // namespace

Fiber::Fiber() : stack_(new std::byte[kStackBytes]) {}
Fiber::~Fiber() { delete[] stack_; }

#ifdef JAXGRAD_UCONTEXT

void Fiber::start(void (*entry)()) {
  reclaim(stack_);
  getcontext(&own_);
  own_.uc_stack.ss_sp = stack_;
  own_.uc_stack.ss_size = kStackBytes;
  makecontext(&own_, entry, 0);
}
void Fiber::resume() { swapcontext(&scheduler_, &own_); }
void Fiber::suspend() { swapcontext(&own_, &scheduler_); }

#else

// swapcontext makes a system call each time, and is some fifty times slower than this.
extern "C" void jaxgrad_switch_stack(void** save, void* restore);
asm(R"(
  .pushsection .text
  .hidden jaxgrad_switch_stack
  .globl jaxgrad_switch_stack
jaxgrad_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

void Fiber::start(void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  reclaim(stack_);
  // As if `entry` had just been called: a null return address, above a 16-byte boundary.
  void** top = reinterpret_cast<void**>(stack_ + kStackBytes);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(entry);
  own_ = top - 2 - kSavedRegisters;
}
void Fiber::resume() { jaxgrad_switch_stack(&scheduler_, own_); }
void Fiber::suspend() { jaxgrad_switch_stack(&own_, scheduler_); }

#endif

}  // namespace jaxgrad::emulator
