// Ragged expand. Threads share out the rows of the result.
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/segments.h"
#include "xla_ffi/cpu/shuffle.h"
#include "xla_ffi/cpu/stores.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

int64_t traffic_of(const RaggedExpandPlan& plan) {
  return plan.batch * plan.outer * (plan.segments + plan.rows) * plan.inner;
}

// `fill(from, to, bytes, put)` writes copies of the source's row at `from`, through `put(to,
// vector)`. It may write up to `overrun` past its `bytes`.
template <bool kBypass, typename Fill>
void expand(const RaggedExpandPlan& plan, const Threads& threads, int64_t overrun, Fill given) {
  const SegmentIndex index(plan);
  const int64_t count = plan.batch * plan.outer * plan.rows;
  parallel_for(threads, count, traffic_of(plan), [&](int64_t begin, int64_t end) {
    const Fill fill = given;
    const int64_t inner = plan.inner, rows = plan.rows, roomy = end - ceil_div(overrun, inner);
    const std::byte* const stop = plan.result + end * inner;
    const auto put = [](std::byte* to, auto v) JAXGRAD_INLINE { store_whole<kBypass>(to, v); };
    const auto put_checked = [&](std::byte* to, auto v) JAXGRAD_INLINE {
      if (stop - to >= static_cast<int64_t>(sizeof(v))) return put(to, v);
      if (to < stop) store_raw<1>(to, v, stop - to);
    };
    for (int64_t slab = begin / rows; slab * rows < end; ++slab) {
      const int64_t first = std::max<int64_t>(begin - slab * rows, 0),
                    last = std::min(end - slab * rows, rows);
      const int64_t from = slab * plan.segments, limit = std::min(last, roomy - slab * rows);
      std::byte* const to = plan.result + slab * rows * inner;
      const Segments segments(plan, slab / plan.outer);
      const auto fill_ordinary = [&](int64_t number, int64_t row, int64_t copies) JAXGRAD_INLINE {
        fill((from + number) * inner, to + row * inner, copies * inner, put);
      };
      for (Segment s = index.find(slab / plan.outer, first);;) {
        const int64_t row = std::max(s.begin, first);
        fill((from + s.number) * inner, to + row * inner, (std::min(s.end, last) - row) * inner,
             put_checked);
        if (s.end >= last) break;
        s = segments.while_ordinary(segments.after(s), rows, limit, fill_ordinary);
      }
    }
  });
}

template <int kBytes>
RawSource<kBytes> source_of(const RaggedExpandPlan& plan) {
  return {plan.source, plan.batch * plan.outer * plan.segments * plan.inner};
}

void copy_rows(const RaggedExpandPlan& plan, const Threads& threads) {
  const int64_t inner = plan.inner;
  const auto source = source_of<kVectorBytes>(plan);
  const auto fill = [=](int64_t from, std::byte* to, int64_t bytes, auto put) JAXGRAD_INLINE {
    for (const std::byte* end = to + bytes; to < end; to += inner) {
      for (int64_t i = 0; i < inner; i += kVectorBytes) put(to + i, source.load(from + i));
    }
  };
  const bool bypass = in_whole_stores(plan.result, inner, kVectorBytes) &&
                      bypasses(plan.batch * plan.outer * plan.rows * inner, traffic_of(plan));
  visit_bypass(bypass, [&](auto past) { expand<past>(plan, threads, kVectorBytes, fill); });
}

// `replicate` gives `width` bytes of copies of the item at the start of its `Raw<kLoadBytes>`.
template <int kLoadBytes, typename Replicate>
void replicate_items(const RaggedExpandPlan& plan, const Threads& threads, int64_t width,
                     Replicate replicate) {
  const auto source = source_of<kLoadBytes>(plan);
  // As many stores for every segment as suit nearly all, so that no branch turns on a random count.
  const int64_t usual = usual_steps(plan, width / plan.inner) * width;
  const auto fill = [=](int64_t from, std::byte* to, int64_t bytes, auto put) JAXGRAD_INLINE {
    const Raw<kVectorBytes> copies = replicate(source.load(from));
    const int64_t end = std::max(usual, bytes);
    int64_t i = 0;
    do put(to + i, copies);
    while ((i += width) < end);
  };
  expand<false>(plan, threads, usual + kVectorBytes, fill);
}

bool has_small_items(const RaggedExpandPlan& plan) { return plan.inner <= kVectorBytes; }

}  // namespace

void run(const RaggedExpandPlan& plan, const Threads& threads) {
  const int64_t inner = plan.inner;
  if (!has_small_items(plan)) return copy_rows(plan, threads);
  if (inner <= Spread::kSourceBytes) {
    const Spread spread([&](int byte) { return byte % inner; });
    return replicate_items<Spread::kSourceBytes>(plan, threads, kVectorBytes / inner * inner,
                                                 spread);
  }
  // A longer item has a store of its own.
  replicate_items<kVectorBytes>(plan, threads, inner, [](Raw<kVectorBytes> v) { return v; });
}

const char* strategy(const RaggedExpandPlan& plan) {
  return has_small_items(plan) ? "replicate small items" : "copy rows";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
