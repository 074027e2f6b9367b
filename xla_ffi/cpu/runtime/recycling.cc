#include "xla_ffi/cpu/runtime/recycling.h"

#if defined(__linux__) && defined(__GLIBC__) && (defined(__x86_64__) || defined(__aarch64__))

#include <malloc.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "xla_ffi/cpu/runtime/imports.h"
#include "xla_ffi/cpu/runtime/kept_blocks.h"

namespace jaxgrad::cpu {
namespace {

// The C library reuses smaller blocks by itself.
constexpr size_t kLargeBytes = 128 << 10;
// XLA asks for at least this alignment, so no other block is of use.
constexpr size_t kAlignment = 64;

bool is_recycled(size_t alignment, size_t bytes) {
  return kLargeBytes <= bytes && bytes <= PTRDIFF_MAX && alignment >= sizeof(void*) &&
         std::has_single_bit(alignment) && KeptBlocks::instance().is_on();
}

int recycling_posix_memalign(void** data, size_t alignment, size_t bytes) {
  if (!is_recycled(alignment, bytes)) return posix_memalign(data, alignment, bytes);
  return (*data = KeptBlocks::instance().take(alignment, bytes)) ? 0 : ENOMEM;
}

void* recycling_aligned_alloc(size_t alignment, size_t bytes) {
  return is_recycled(alignment, bytes) ? KeptBlocks::instance().take(alignment, bytes)
                                       : std::aligned_alloc(alignment, bytes);
}

// The scratch of XLA's library fusions comes from here.
void* recycling_malloc(size_t bytes) {
  return is_recycled(kAlignment, bytes) ? KeptBlocks::instance().take(kAlignment, bytes)
                                        : std::malloc(bytes);
}

void recycling_free(void* data) {
  const size_t bytes =
      reinterpret_cast<uintptr_t>(data) % kAlignment ? 0 : malloc_usable_size(data);
  bytes < kLargeBytes ? std::free(data) : KeptBlocks::instance().give(data, bytes);
}

struct Redirection {
  Import entry;
  void* ours;
  void* original = nullptr;
};

std::vector<Redirection>& redirections() {
  static std::vector<Redirection> all = [] {
    std::vector<Redirection> found;
    const auto add = [&](std::string_view name, auto* ours) {
      for (const Import& entry : imports_of("libjax_common.so", name))
        found.push_back({entry, reinterpret_cast<void*>(ours)});
    };
    add("posix_memalign", recycling_posix_memalign);
    add("aligned_alloc", recycling_aligned_alloc);
    add("malloc", recycling_malloc);
    add("free", recycling_free);
    return found;
  }();
  return all;
}

}  // namespace

bool recycle_buffers(bool on) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (!on && !KeptBlocks::instance().is_on()) return false;
  for (auto& [entry, ours, original] : redirections()) {
    // An entry that a profiler has since taken over is its to put back.
    if (void* current = entry.function(); on && current != ours) {
      if (entry.point_at(ours)) original = current;
    } else if (!on && current == ours) {
      entry.point_at(original);
    }
  }
  on = on && redirected_imports() > 0;
  KeptBlocks::instance().turn(on);
  return on;
}

int64_t recycled_bytes() { return KeptBlocks::instance().held(); }

int64_t redirected_imports() {
  return std::ranges::count_if(redirections(),
                               [](const Redirection& r) { return r.entry.function() == r.ours; });
}

}  // namespace jaxgrad::cpu

#else

namespace jaxgrad::cpu {
bool recycle_buffers(bool) { return false; }
int64_t recycled_bytes() { return 0; }
int64_t redirected_imports() { return 0; }
}  // namespace jaxgrad::cpu

#endif
