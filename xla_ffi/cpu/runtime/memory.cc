#include "xla_ffi/cpu/runtime/memory.h"

#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jaxgrad::cpu {
namespace {

// Only AMD's processors gain. Recent Intel and Arm cores skip the read by themselves, and on
// older Intel servers a core's stores past the caches are the slower kind.
int64_t default_bypass_bytes() {
#ifdef __x86_64__
  // The C library reports the L3 of the whole socket, and a core has only that of its own die.
  constexpr unsigned kCacheTopology = 0x8000001d, kThirdLevel = 3;
  unsigned kind, shape, sets, flags;
  __builtin_cpu_init();
  if (__builtin_cpu_is("amd") &&
      __get_cpuid_count(kCacheTopology, kThirdLevel, &kind, &shape, &sets, &flags) &&
      (kind >> 5 & 7) == kThirdLevel) {
    const int64_t ways = (shape >> 22) + 1, line = (shape & 0xfff) + 1;
    return ways * line * (sets + int64_t{1});
  }
#endif
  return INT64_MAX;
}

std::atomic<int64_t> bypass{default_bypass_bytes()};

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kMinBytes = 4 << 20;  // The least that is sure to hold an aligned huge page.
  if (bytes < kMinBytes) return;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Only a hint: may fail.
#endif
}

int64_t bypass_bytes() { return bypass.load(std::memory_order_relaxed); }

void set_bypass_bytes(int64_t bytes) { bypass.store(bytes, std::memory_order_relaxed); }

}  // namespace jaxgrad::cpu
