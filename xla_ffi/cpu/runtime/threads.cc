#include "xla_ffi/cpu/runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace jaxgrad::cpu {
namespace {

// Waking a thread takes about as long as moving this much.
constexpr int64_t kBytesPerThread = 256 << 10;
// Small enough that threads finish together, large enough to hide the cost of starting a range.
constexpr int64_t kBytesPerChunk = 128 << 10;

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // FTZ and DAZ.
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;  // FZ.
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
#endif

// Stores that went past the caches are not ordered by a release, unless this comes before it.
void finish_stores() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

// One parallel loop. Handlers run on the pool they schedule to, so waiting for a task to start can
// deadlock. Instead the caller works too, and waits only for chunks that others have taken. A task
// that starts late finds none left and never touches the closure.
class Loop {
 public:
  Loop(int64_t count, int64_t chunk, int64_t workers, RangeFunction* function, const void* closure)
      : shares_(workers), chunk_(chunk), remaining_(count), function_(function), closure_(closure) {
    // A contiguous share each keeps two threads from faulting in the same huge page.
    for (int64_t i = 0, begin = 0; i < workers; ++i) {
      shares_[i].next = begin;
      shares_[i].end = begin += count / workers + (i < count % workers);
    }
  }

  // Finishes this worker's share, then helps with the others.
  void work(size_t worker) {
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(worker + i) % shares_.size()];
      for (int64_t begin; (begin = share.next.fetch_add(chunk_)) < share.end;) {
        const int64_t end = std::min(begin + chunk_, share.end);
        function_(closure_, begin, end);
        finish_stores();
        remaining_.fetch_sub(end - begin, std::memory_order_release);
      }
    }
  }

  void wait() const {
    while (remaining_.load(std::memory_order_acquire) > 0) std::this_thread::yield();
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares_;
  const int64_t chunk_;
  std::atomic<int64_t> remaining_;
  RangeFunction* const function_;
  const void* const closure_;
};

}  // namespace

FlushSubnormals::FlushSubnormals() : saved_(float_mode()) {
  if (~saved_ & kFlushBits) set_float_mode(saved_ | kFlushBits);
}

FlushSubnormals::~FlushSubnormals() {
  if (~saved_ & kFlushBits) set_float_mode(saved_);
}

int64_t Threads::worth(int64_t bytes) const {
  const int64_t wanted = bytes / kBytesPerThread;
  return wanted > 1 ? std::max<int64_t>(std::min(wanted, count()), 1) : 1;
}

std::byte* workspace() {
  struct alignas(64) Block {
    std::byte bytes[kWorkspaceCapacity];
  };
  thread_local std::unique_ptr<Block> block;
  if (!block) block = std::unique_ptr<Block>(new Block);
  return block->bytes;
}

void parallel_ranges(const Threads& threads, int64_t count, int64_t bytes, RangeFunction* function,
                     const void* closure) {
  const int64_t workers = count > 1 ? std::min(count, threads.worth(bytes)) : 1;
  if (workers <= 1) {
    function(closure, 0, count);
    return finish_stores();
  }

  workspace();  // If memory is short, fail before any thread has the closure.
  const int64_t chunk = std::max<int64_t>(1, count / (bytes / kBytesPerChunk));
  const auto loop = std::make_shared<Loop>(count, chunk, workers, function, closure);
  // Short of memory, a helper stays out, and the others do its share.
  const auto if_memory_allows = [](const auto& action) {
    try {
      action();
    } catch (const std::bad_alloc&) {
    }
  };
  for (int64_t worker = 1; worker < workers; ++worker) {
    if_memory_allows([&] {
      threads.schedule([=] {
        if_memory_allows([&] {
          workspace();
          const FlushSubnormals as_xla_does;
          loop->work(worker);
        });
      });
    });
  }
  loop->work(0);
  loop->wait();
}

}  // namespace jaxgrad::cpu
