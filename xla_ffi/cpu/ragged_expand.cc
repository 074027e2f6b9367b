// Ragged expand. Threads share out the rows of the result.
#include "xla_ffi/cpu/bypass.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/segments.h"
#include "xla_ffi/cpu/shuffle.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// `fill(from, to, bytes, put)` writes copies of the source's row at `from`, through `put(to,
// vector)`. It may write on past its `bytes`.
template <typename Fill>
void expand(const RaggedExpandPlan& plan, const Threads& threads, bool bypass, Fill given) {
  const SegmentIndex index(plan);
  const int64_t slabs = plan.batch * plan.outer;
  const int64_t bytes = slabs * (plan.segments + plan.rows) * plan.inner;
  parallel_for(threads, slabs * plan.rows, bytes, [&](int64_t begin, int64_t end) {
    const Fill fill = given;
    const int64_t inner = plan.inner, rows = plan.rows;
    const std::byte* const stop = plan.result + end * inner;
    const Stores store_whole{bypass};
    const auto put = [&](std::byte* to, auto v) JAXGRAD_INLINE {
      if (stop - to >= static_cast<int64_t>(sizeof(v))) [[likely]]
        return store_whole(to, v);
      if (to < stop) store_raw<1>(to, v, stop - to);
    };
    for (int64_t slab = begin / rows; slab * rows < end; ++slab) {
      const int64_t last = std::min(end - slab * rows, rows), from = slab * plan.segments;
      std::byte* const to = plan.result + slab * rows * inner;
      int64_t row = std::max<int64_t>(begin - slab * rows, 0);
      const Segments segments(plan, slab / plan.outer);
      for (Segment s = index.find(slab / plan.outer, row);; row = s.end, s = segments.after(s)) {
        fill((from + s.number) * inner, to + row * inner, (std::min(s.end, last) - row) * inner,
             put);
        if (s.end >= last) break;
      }
    }
  });
}

template <int Unit>
void expand(const RaggedExpandPlan& plan, const Threads& threads) {
  constexpr int kBytes = Shuffle<Unit>::kBytes;
  const int64_t inner = plan.inner, slabs = plan.batch * plan.outer;
  const RawSource<kBytes> source(plan.source, slabs * plan.segments * inner);
  if (inner > kBytes) {
    const bool bypass = bypasses(plan.result, slabs * plan.rows * inner, inner, kBytes);
    return expand(plan, threads, bypass,
                  [=](int64_t from, std::byte* to, int64_t bytes, const auto& put) JAXGRAD_INLINE {
                    for (const std::byte* end = to + bytes; to < end; to += inner) {
                      for (int64_t i = 0; i < inner; i += kBytes)
                        put(to + i, source.load(from + i));
                    }
                  });
  }
  const Shuffle<Unit> replicate(Unit, [&](int lane) { return lane % (inner / Unit); });
  const int64_t width = kBytes / inner * inner;
  // As many stores for every segment as suit nearly all, so that no branch turns on a random count.
  const int64_t usual = usual_steps(plan, width / inner) * width;
  expand(plan, threads, false,
         [=](int64_t from, std::byte* to, int64_t bytes, const auto& put) JAXGRAD_INLINE {
           const Raw<kBytes> copies = replicate(source.load(from));
           for (int64_t i = 0, end = std::max(usual, bytes); i < end; i += width)
             put(to + i, copies);
         });
}

}  // namespace

void run(const RaggedExpandPlan& plan, const Threads& threads) {
  visit_unit(plan.inner > kVectorBytes ? 4 : plan.inner,
             [&](auto unit) { expand<unit>(plan, threads); });
}

const char* strategy(const RaggedExpandPlan& plan) {
  return plan.inner > kVectorBytes ? "copy rows" : "replicate small items";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
