#include "xla_ffi/cpu/edges/groups.h"

#include <atomic>

#include "xla_ffi/cpu/edges/edges.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// To count or to place an edge takes as long as to move this much.
constexpr int64_t kEdgeBytes = 24;
// With fewer edges than this for each part, waking a thread costs more than it saves.
constexpr int64_t kMinPartEdges = 16 << 10;
// Stores reach the cache in order, so each edge asks for the place of one this much later.
constexpr int32_t kAhead = 16;

}  // namespace

Groups group_edges(const EdgeSumPlan& plan, const Threads& threads) {
  require(plan.scratch.bytes >= plan.least_scratch(), "the scratch must have ",
          plan.least_scratch(), " bytes");
  const int64_t edges = plan.batch * plan.count, segments = plan.batch * plan.segments;
  auto* const terms = static_cast<Groups::Term*>(plan.scratch.data);
  auto* const starts = reinterpret_cast<int32_t*>(terms + edges);
  const int64_t kept = ceil_div(edges * sizeof(*terms) + (segments + 1) * sizeof(*starts), 64) * 64;
  const Scratch spare{static_cast<std::byte*>(plan.scratch.data) + kept, plan.scratch.bytes - kept};

  // Each part of the edges has its own counts, the first of which is of those that are dropped. The
  // sort is stable, so the number of parts does not show in its result.
  const int64_t slots = segments + 1;
  const int64_t most = std::min({edges / kMinPartEdges, 2 * edges / slots, threads.count()});
  const int64_t parts = std::clamp<int64_t>(most, 1, spare.bytes / sizeof(int32_t) / slots);
  const auto for_each_part = [&](const auto& f) {
    parallel_for(threads, parts, edges * kEdgeBytes, [&](int64_t begin, int64_t end) {
      for (int64_t p = begin; p < end; ++p) {
        int32_t* const counts = static_cast<int32_t*>(spare.data) + p * slots + 1;
        f(counts, edges * p / parts, edges * (p + 1) / parts);
      }
    });
  };

  std::atomic<bool> sorted = true;
  for_each_part([&](int32_t* counts, int64_t begin, int64_t end) {
    const Edges own = plan;
    std::fill_n(counts - 1, slots, 0);
    uint32_t previous = begin ? own.segment((begin - 1) / own.count, own.to[begin - 1]) : 0;
    bool falls = false;
    for_each_edge(own, begin, end, [&](int32_t b, int32_t e) JAXGRAD_INLINE {
      const int32_t segment = own.segment(b, own.to[e]);
      ++counts[segment];
      falls |= static_cast<uint32_t>(segment) < std::exchange(previous, segment);
    });
    if (falls) sorted = false;
  });

  // Counts turn into places. The dropped edges go last.
  int32_t place = 0;
  for (int64_t s = 0; s <= segments; ++s) {
    starts[s] = place;
    int32_t* count = static_cast<int32_t*>(spare.data) + (s < segments ? s + 1 : 0);
    for (int64_t p = 0; p < parts; ++p) place += std::exchange(count[p * slots], place);
  }

  for_each_part([&](int32_t* places, int64_t begin, int64_t end) {
    const Edges own = plan;
    const bool stays = sorted;
    for_each_edge(own, begin, end, [&](int32_t b, int32_t e) JAXGRAD_INLINE {
      const int32_t row = own.gathers ? own.source_row(b, own.from[e]) : e;
      if (!stays && e + kAhead < end)
        __builtin_prefetch(terms + places[own.segment(b, own.to[e + kAhead])], 1);
      terms[stays ? e : places[own.segment(b, own.to[e])]++] = {row, e};
    });
  });
  return {starts, terms, spare};
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
