// Blocks of the C library's that were freed, and are kept with their pages for reuse. Linux only.
//
// They only fill the gap between what the process needs now and the most that it has needed, so its
// peak stays what it would have been. They are given up:
//
//   - before fresh pages are taken for another block;
//   - when the rest of the process grows, which a thread watches for;
//   - when the kernel wants them for the cgroup or the machine, since idle ones are lent to it;
//   - after a few idle seconds, and before a fork.
//
// Where the address space is limited, none are kept: any library's next mapping might need the
// room.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <mutex>

namespace jaxgrad::cpu {

class KeptBlocks {
 public:
  static KeptBlocks& instance();

  // Off, it holds nothing.
  void turn(bool on);
  bool is_on() const { return on_; }
  size_t held() const { return held_; }

  // A kept block, or else a fresh one. Null if memory has run out.
  void* take(size_t alignment, size_t bytes);
  // Keeps or frees a block of this usable size.
  void give(void* data, size_t bytes);

 private:
  using Clock = std::chrono::steady_clock;
  struct Block {
    char* data;
    size_t bytes;
    size_t resident;  // The pages past so many bytes have been given up.
    Clock::time_point freed;
    bool is_lent;
  };
  static constexpr size_t kMostBlocks = 512, kMostLatest = 64;

  // All but `watch` run under the mutex.
  Block* best_fit(size_t alignment, size_t least, size_t most);
  Block remove(Block* block);
  Block reused_or_fresh(size_t alignment, size_t bytes);
  void cut(Block& block, size_t resident);
  void release(size_t bytes);
  void look();
  size_t excess(size_t incoming) const;
  void make_room(size_t incoming);
  bool start_watching();
  void watch();

  std::mutex mutex_;
  std::atomic<bool> on_{false};
  std::atomic<size_t> held_{0};
  Block blocks_[kMostBlocks] = {};  // The oldest first.
  size_t count_ = 0;
  // Those handed out since the last one came back, in order. They may not have been written yet:
  // XLA can start a step before it frees the temporaries of the one before.
  Block latest_[kMostLatest] = {};
  size_t latest_count_ = 0;
  size_t resident_ = 0;  // The process's, at the last look.
  size_t peak_ = 0;      // The most that was resident besides the kept blocks.
  bool has_grown_ = false, is_confined_ = false, is_watched_ = false;
};

}  // namespace jaxgrad::cpu
