// The memory limit: reads every source byte and writes every result byte, and does nothing else.
#include "xla_ffi/cpu/bypass.h"
#include "xla_ffi/cpu/kernels.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// The buffers take turns this often, so that all their streams are in flight together.
constexpr int64_t kTurnBytes = 512;

// A buffer's share of each turn is a whole number of vectors, in 32.32 fixed point.
struct Pace {
  std::byte* data;
  int64_t bytes, vectors_per_turn;

  int64_t position(int64_t turn) const {
    return std::min(
        static_cast<int64_t>(static_cast<__int128>(turn) * vectors_per_turn >> 32) * kVectorBytes,
        bytes);
  }
};

}  // namespace

void run(const StreamPlan& plan, const Threads& threads) {
  int64_t largest = 0, total = 0;
  for (const auto* buffers : {plan.sources, plan.results}) {
    for (int i = 0; i < StreamPlan::kMaxBuffers; ++i) {
      largest = std::max(largest, buffers[i].bytes);
      total += buffers[i].bytes;
    }
  }
  int64_t written = 0;
  for (const auto& result : plan.results) written = std::max(written, result.bytes);
  const bool bypass = std::ranges::all_of(plan.results, [&](const auto& result) {
    return bypasses(result.data, written, kVectorBytes, kVectorBytes);
  });
  const int64_t turns = ceil_div(largest, kTurnBytes);
  parallel_for(threads, turns, total, [&](int64_t begin, int64_t end) {
    Pace paces[2 * StreamPlan::kMaxBuffers];
    int64_t done[2 * StreamPlan::kMaxBuffers];
    int count = 0;
    const auto take = [&](const StreamPlan::Buffer* buffers) {
      for (int i = 0; i < StreamPlan::kMaxBuffers; ++i) {
        const __int128 vectors = ceil_div(buffers[i].bytes, kVectorBytes);
        paces[count] = {buffers[i].data, buffers[i].bytes,
                        static_cast<int64_t>(((vectors << 32) + turns - 1) / turns)};
        done[count] = paces[count].position(begin);
        count += done[count] < paces[count].position(end);
      }
      return count;
    };
    const int sources = take(plan.sources), all = take(plan.results);

    const Stores store_whole{bypass};
    Raw<kVectorBytes> seen{};
    for (int64_t turn = begin + 1; turn <= end; ++turn) {
      for (int i = 0; i < sources; ++i) {
        const RawSource<kVectorBytes> source(paces[i].data, paces[i].bytes);
        const int64_t stop = paces[i].position(turn);
        for (int64_t at = done[i]; at < stop; at += kVectorBytes) {
          prefetch_at(paces[i].data, at + kPrefetchBytes);
          seen ^= source.load(at);
        }
        done[i] = stop;
      }
      for (int i = sources; i < all; ++i) {
        std::byte* const data = paces[i].data;
        const int64_t stop = paces[i].position(turn);
        int64_t at = done[i];
        for (; at + kVectorBytes <= stop; at += kVectorBytes) store_whole(data + at, seen);
        if (at < stop) store_raw<1>(data + at, seen, stop - at);
        done[i] = stop;
      }
    }
    const volatile Raw<kVectorBytes> keep = seen;  // The reads must happen even with no result.
    static_cast<void>(keep);
  });
}

const char* strategy(const StreamPlan&) { return "stream"; }

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
