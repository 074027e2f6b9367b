// The memory limit: reads the sources and writes the results, and does nothing else.
#include <span>

#include "xla_ffi/cpu/runtime/kernels.h"
#include "xla_ffi/cpu/simd/stores.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// The buffers take turns this often, so that all their streams are in flight together.
// Stores past the caches need short turns, and in the caches the turns themselves would show.
constexpr int64_t kTurnBytes = 2 << 10, kBypassTurnBytes = 512;

using V = Raw<kVectorBytes>;

// One thread's way through a buffer, in whole cache lines.
struct Cursor {
  Cursor() = default;
  Cursor(const LimitPlan::Buffer& buffer, int64_t turns, int64_t begin)
      : data(buffer.data),
        pace(((static_cast<__int128>(buffer.bytes / kCacheLineBytes) << 32) + turns - 1) / turns),
        lines(buffer.bytes / kCacheLineBytes),
        at(position(begin)) {}

  std::byte* position(int64_t turn) const {
    const auto line = static_cast<int64_t>(static_cast<__int128>(turn) * pace >> 32);
    return data + std::min(line, lines) * kCacheLineBytes;
  }

  // Calls `f` on each vector up to the end of a turn.
  template <typename F>
  JAXGRAD_INLINE void advance(int64_t turn, F f) {
    std::byte* const stop = position(turn + 1);
    for (std::byte* line = std::exchange(at, stop); line < stop; line += kCacheLineBytes) {
#pragma GCC unroll 4
      for (int i = 0; i < kCacheLineBytes; i += kVectorBytes) f(line, i);
    }
  }

  std::byte* data;
  int64_t pace, lines;  // The pace is in lines to a turn, in 32.32 fixed point.
  std::byte* at;
};

template <bool kBypass>
V take_turns(const LimitPlan& plan, int64_t turns, int64_t begin, int64_t end) {
  Cursor sources[LimitPlan::kMaxBuffers], results[LimitPlan::kMaxBuffers];
  const auto start = [&](const LimitPlan::Buffer* buffers, Cursor* cursors) {
    int count = 0;
    for (int i = 0; i < LimitPlan::kMaxBuffers; ++i) {
      cursors[count] = {buffers[i], turns, begin};
      count += cursors[count].at < cursors[count].position(end);
    }
    return std::span(cursors, count);
  };
  const auto reading = start(plan.sources, sources), writing = start(plan.results, results);
  V seen{};
  for (int64_t turn = begin; turn < end; ++turn) {
    for (Cursor& cursor : reading) {
      cursor.advance(turn, [&](const std::byte* line, int i) JAXGRAD_INLINE {
        if (i == 0) prefetch_at(line, kPrefetchBytes);
        seen ^= load_raw<kVectorBytes>(line + i);
      });
    }
    for (Cursor& cursor : writing) {
      cursor.advance(turn, [seen](std::byte* line, int i) JAXGRAD_INLINE {
        if (i == 0 && !kBypass) prefetch_result(line);
        store_whole<kBypass>(line + i, seen);
      });
    }
  }
  return seen;
}

}  // namespace

void run(const LimitPlan& plan, const Threads& threads) {
  int64_t largest = 0, total = 0;
  for (const auto* buffers : {plan.sources, plan.results}) {
    for (int i = 0; i < LimitPlan::kMaxBuffers; ++i) {
      largest = std::max(largest, buffers[i].bytes);
      total += buffers[i].bytes;
    }
  }
  int64_t written = 0;
  for (const auto& result : plan.results) written = std::max(written, result.bytes);
  const bool bypass =
      bypasses(written, total) && std::ranges::all_of(plan.results, [](const auto& result) {
        return bytes_to_align(result.data, kVectorBytes) == 0;
      });
  const int64_t turns = ceil_div(largest, bypass ? kBypassTurnBytes : kTurnBytes);
  parallel_for(threads, turns, total, [&](int64_t begin, int64_t end) {
    visit_bypass(bypass, [&](auto past) {
      // The reads must happen even with no result.
      [[maybe_unused]] const volatile V keep = take_turns<past>(plan, turns, begin, end);
    });
  });
  for (const auto& [data, bytes] : plan.results) {
    const int64_t rest = bytes % kCacheLineBytes;
    if (rest > 0) std::memset(data + bytes - rest, 0, rest);
  }
}

const char* strategy(const LimitPlan&) { return "limit"; }

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
