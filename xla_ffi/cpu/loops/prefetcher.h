// Staging waits for memory, and products never do. So the product loop asks for what will be staged
// next, a few cache lines at a time.
#pragma once

#include "xla_ffi/cpu/loops/lines.h"
#include "xla_ffi/cpu/loops/stage.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

class Prefetcher {
 public:
  // Forgets what is left, and spreads what is added next over so many multiply-adds of vectors.
  void restart(int64_t work) { work_ = work, size_ = next_ = line_ = lines_ = credit_ = 0; }

  // What does not fit in its list is left out.
  void add(const Maps& maps, const Channels& channels, const Region& region);

  void add(const Typed& array, const Extent& block);

  // Fetches the share that goes with `work` multiply-adds, which are about to be done.
  void advance(int64_t work) {
    if (next_ < size_ && (credit_ += work) >= pace_) issue();
  }

 private:
  // Runs of memory at equal distances.
  struct Runs {
    uintptr_t first;
    int64_t lines, stride, count;
  };
  static constexpr int kMostRuns = 256;

  void add(const void* first, int64_t bytes, int64_t stride, int64_t count);
  void issue();

  Runs list_[kMostRuns];
  int size_ = 0, next_ = 0;
  int64_t line_ = 0;  // In the first run of the next entry.
  int64_t lines_ = 0, work_ = 0, credit_ = 0;
  int64_t pace_ = 1;  // The work for each line.
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
