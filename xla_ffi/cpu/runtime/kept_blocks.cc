#include "xla_ffi/cpu/runtime/kept_blocks.h"

#ifdef __linux__

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <thread>
#include <utility>

#include "xla_ffi/cpu/runtime/memory.h"

namespace jaxgrad::cpu {
namespace {

using namespace std::chrono_literals;

// The peak may grow by one part in this many, so that the noise of small objects evicts nothing.
constexpr size_t kLeeway = 32;
// A thread fills fresh pages at up to 10 GB/s, so the process can grow by 20 MB unseen.
constexpr auto kTick = 2ms;
// Lending a block costs a pass over its page tables, which a steady loop should not pay.
constexpr auto kLendAfter = 10ms;
// Faulting a block in again is nothing beside a pause this long.
constexpr auto kReleaseAfter = 5s;
// A look at the process takes about 10 us, which is little beside filling this much.
constexpr size_t kWorthALook = 4 << 20;
constexpr size_t kHugePage = 2 << 20;

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

// Advises the kernel about the whole pages in a range.
void advise(char* begin, char* end, int advice) {
  begin += -reinterpret_cast<uintptr_t>(begin) % page_bytes();
  end -= reinterpret_cast<uintptr_t>(end) % page_bytes();
  if (begin < end) madvise(begin, end - begin, advice);
}

// The first two numbers in a file, or zeros. It allocates nothing, since `free` leads here.
std::array<size_t, 2> numbers_in(const char* path) {
  char text[64] = {}, *next;
  if (const int file = open(path, O_RDONLY | O_CLOEXEC); file >= 0) {
    [[maybe_unused]] const ssize_t length = read(file, text, sizeof text - 1);
    close(file);
  }
  const size_t first = std::strtoull(text, &next, 10);
  return {first, std::strtoull(next, nullptr, 10)};
}

// Whether a mapping could be refused before the machine's memory runs out.
bool is_address_space_limited(size_t mapped) {
  constexpr size_t kNeverOvercommit = 2;
  static const bool is_strict = numbers_in("/proc/sys/vm/overcommit_memory")[0] == kNeverOvercommit;
  static const size_t physical = sysconf(_SC_PHYS_PAGES) * page_bytes();
  return is_strict || std::ranges::any_of(std::array{RLIMIT_AS, RLIMIT_DATA}, [&](auto resource) {
           rlimit limit;
           return getrlimit(resource, &limit) != 0 || limit.rlim_cur < mapped + physical;
         });
}

}  // namespace

KeptBlocks& KeptBlocks::instance() {
  // Never destroyed, since XLA's threads free their buffers while the process exits.
  static KeptBlocks* const kept = [] {
    // A child would share the kept pages, and the parent's next step would copy them all.
    const auto prepare = [] {
      instance().mutex_.lock();
      instance().release(SIZE_MAX);
    };
    const auto in_child = [] {
      instance().is_watched_ = false;
      instance().mutex_.unlock();
    };
    pthread_atfork(prepare, [] { instance().mutex_.unlock(); }, in_child);
    return new KeptBlocks;
  }();
  return *kept;
}

void KeptBlocks::turn(bool on) {
  const std::lock_guard lock(mutex_);
  if (on_.exchange(on) == on) return;
  release(SIZE_MAX);
  peak_ = latest_count_ = 0;
  look();
}

void* KeptBlocks::take(size_t alignment, size_t bytes) {
  const std::lock_guard lock(mutex_);
  Block* ready = best_fit(alignment, bytes, bytes + bytes / kLeeway);
  const Block block =
      ready && ready->resident >= bytes ? remove(ready) : reused_or_fresh(alignment, bytes);
  if (block.data && latest_count_ < kMostLatest) latest_[latest_count_++] = block;
  if (block.resident < bytes) make_room(bytes - block.resident);
  return block.data;
}

KeptBlocks::Block KeptBlocks::reused_or_fresh(size_t alignment, size_t bytes) {
  has_grown_ = true;
  look();
  // If pages must go anyway, those of a larger block are better reused than faulted in afresh.
  const size_t most = excess(bytes) ? 2 * bytes : bytes + bytes / kLeeway;
  if (Block* block = best_fit(alignment, bytes, most)) {
    cut(*block, std::min(block->resident, bytes));
    block->bytes = bytes;
    return remove(block);
  }
  void* data = nullptr;
  if (posix_memalign(&data, alignment, bytes) != 0) {
    release(SIZE_MAX);
    if (posix_memalign(&data, alignment, bytes) != 0) return {};
  }
  prefer_huge_pages(data, bytes);
  return {static_cast<char*>(data), bytes, 0, {}, false};
}

void KeptBlocks::give(void* data, size_t bytes) {
  std::unique_lock lock(mutex_);
  // This one has done its work, and so have those that were handed out before it.
  Block* const end = latest_ + latest_count_;
  if (Block* own = std::ranges::find(latest_, end, data, &Block::data); own != end)
    latest_count_ = std::copy(own + 1, end, latest_) - latest_;
  // The process is at a peak just before it frees.
  if (std::exchange(has_grown_, false) || bytes >= kWorthALook) look();
  size_t incoming = 0;
  for (const Block& block : std::span(latest_, std::exchange(latest_count_, 0)))
    incoming += block.bytes - block.resident;

  if (!on_ || is_confined_ || !start_watching()) {
    lock.unlock();
    return std::free(data);
  }
  if (count_ == kMostBlocks) release(blocks_[0].resident);
  blocks_[count_++] = {static_cast<char*>(data), bytes, bytes, Clock::now(), false};
  held_ += bytes;
  if (incoming >= kWorthALook) make_room(incoming);
}

// The smallest, and of those the latest, which may still be in the cache.
KeptBlocks::Block* KeptBlocks::best_fit(size_t alignment, size_t least, size_t most) {
  Block* best = nullptr;
  for (Block& block : std::span(blocks_, count_)) {
    const bool fits = least <= block.bytes && block.bytes <= most &&
                      reinterpret_cast<uintptr_t>(block.data) % alignment == 0;
    if (fits && (!best || block.bytes <= best->bytes)) best = &block;
  }
  return best;
}

KeptBlocks::Block KeptBlocks::remove(Block* block) {
  const Block removed = *block;
  std::copy(block + 1, blocks_ + count_--, block);
  held_ -= removed.resident;
  return removed;
}

// `free` alone would leave the pages of a block in the heap resident.
void KeptBlocks::cut(Block& block, size_t resident) {
  advise(block.data + resident, block.data + block.resident, MADV_DONTNEED);
  held_ -= block.resident - resident;
  resident_ -= std::min(resident_, block.resident - resident);
  block.resident = resident;
}

// Gives up at least so much of the oldest blocks. The last may keep its first huge pages.
void KeptBlocks::release(size_t bytes) {
  while (count_ && bytes) {
    Block& block = blocks_[0];
    const size_t rest = block.resident - std::min(bytes, block.resident);
    const size_t overhang = reinterpret_cast<uintptr_t>(block.data + rest) % kHugePage;
    bytes -= block.resident - rest;
    cut(block, rest - std::min(overhang, rest));
    if (!block.resident) std::free(remove(&block).data);
  }
}

void KeptBlocks::look() {
  size_t early = 0;  // Fresh blocks would not have these pages yet.
  for (const Block& block : std::span(latest_, latest_count_)) early += block.resident;
  const auto [mapped, resident] = numbers_in("/proc/self/statm");
  resident_ = resident * page_bytes();
  peak_ = std::max(peak_, resident_ - std::min(held_ + early, resident_));
  is_confined_ = !resident || is_address_space_limited(mapped * page_bytes());
  if (is_confined_) release(SIZE_MAX);
}

// How much must be given up before the process grows by `incoming`.
size_t KeptBlocks::excess(size_t incoming) const {
  const size_t held = std::min<size_t>(held_, resident_), needed = resident_ - held + incoming;
  const size_t peak = std::max(peak_, needed), allowed = peak + peak / kLeeway - needed;
  return held - std::min(allowed, held);
}

void KeptBlocks::make_room(size_t incoming) {
  // It looks again, since pages that were never written free nothing.
  for (size_t bytes; (bytes = excess(incoming)); look()) release(bytes);
}

bool KeptBlocks::start_watching() {
  if (is_watched_) return true;
  try {
    std::thread(&KeptBlocks::watch, this).detach();
  } catch (const std::exception&) {
    return false;
  }
  return is_watched_ = true;
}

void KeptBlocks::watch() {
  pthread_setname_np(pthread_self(), "jaxgrad-memory");
  for (auto busy = Clock::now();; std::this_thread::sleep_for(kTick)) {
    const std::lock_guard lock(mutex_);
    const auto now = Clock::now();
    while (count_ && now - blocks_[0].freed > kReleaseAfter) release(blocks_[0].resident);
    if (count_) busy = now;
    if (!on_ || now - busy > kReleaseAfter) return void(is_watched_ = false);
    if (held_ <= peak_ / kLeeway) continue;

    // What grew during this tick is likely to go on during the next.
    const size_t before = resident_;
    look();
    make_room(resident_ - std::min(before, resident_));
    for (Block& block : std::span(blocks_, count_)) {
      if (now - block.freed > kLendAfter && !std::exchange(block.is_lent, true))
        advise(block.data, block.data + block.resident, MADV_FREE);
    }
  }
}

}  // namespace jaxgrad::cpu

#endif
