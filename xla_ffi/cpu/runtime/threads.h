// Parallel loops on a borrowed thread pool.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace jaxgrad::cpu {

class Threads {
 public:
  virtual int64_t count() const = 0;
  virtual void schedule(std::function<void()> task) const = 0;

  // How many of them gain a loop with this much memory traffic.
  int64_t worth(int64_t bytes) const;

 protected:
  ~Threads() = default;
};

// Each thread has working memory, aligned to a cache line. The first figure fits in any L2 of
// today, and the rest of the capacity is for what a loop seldom touches, or reads in order.
inline constexpr int64_t kWorkspaceBytes = 512 << 10, kWorkspaceCapacity = 4 << 20;
std::byte* workspace();

using RangeFunction = void(const void* closure, int64_t begin, int64_t end);
void parallel_ranges(const Threads& threads, int64_t count, int64_t bytes, RangeFunction* function,
                     const void* closure);

// Calls `body(begin, end)` on ranges that cover [0, count), and returns when all are done. `bytes`
// is the memory traffic of the whole loop. The ranges depend on the number of threads, so no result
// may depend on where they are cut. `body` must not throw.
template <typename Body>
void parallel_for(const Threads& threads, int64_t count, int64_t bytes, const Body& body) {
  const auto call = [](const void* closure, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(closure))(begin, end);
  };
  parallel_ranges(threads, count, bytes, call, &body);
}

// XLA:CPU treats subnormal numbers as zero. While one of these lives, so does the current thread,
// whichever pool it belongs to.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();
  FlushSubnormals(const FlushSubnormals&) = delete;

 private:
  uint64_t saved_;
};

}  // namespace jaxgrad::cpu
