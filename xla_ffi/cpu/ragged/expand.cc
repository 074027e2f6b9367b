// Ragged expand. Threads share out the rows of the result.
#include "xla_ffi/cpu/ragged/segments.h"
#include "xla_ffi/cpu/runtime/kernels.h"
#include "xla_ffi/cpu/simd/shuffle.h"
#include "xla_ffi/cpu/simd/stores.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

int64_t traffic_of(const RaggedExpandPlan& plan) {
  return plan.batch * plan.outer * (plan.segments + plan.rows) * plan.inner;
}

// `fill(from, to, bytes, put)` writes copies of the source's row at `from`. Through `put(to,
// vector)`, it may write up to `overrun` past its `bytes`.
template <typename Fill>
void expand(const RaggedExpandPlan& plan, const Threads& threads, int64_t overrun, Fill given) {
  const SegmentIndex index(plan);
  const int64_t count = plan.batch * plan.outer * plan.rows;
  parallel_for(threads, count, traffic_of(plan), [&](int64_t begin, int64_t end) {
    const Fill fill = given;
    const int64_t inner = plan.inner, rows = plan.rows, roomy = end - ceil_div(overrun, inner);
    const std::byte* const stop = plan.result + end * inner;
    const auto put = [](std::byte* to, auto v) JAXGRAD_INLINE { store_raw(to, v); };
    const auto put_checked = [&](std::byte* to, auto v) JAXGRAD_INLINE {
      if (to < stop) store_before(to, stop, v);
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

// A row's last vector overlaps the one before, so nothing is read or written past its end.
template <bool kBypass>
void copy_rows(const RaggedExpandPlan& plan, const Threads& threads) {
  const int64_t inner = plan.inner, last = inner - kVectorBytes;
  const std::byte* const source = plan.source;
  const auto fill = [=](int64_t from, std::byte* to, int64_t bytes, auto) JAXGRAD_INLINE {
    const auto copy = [&](int64_t i) JAXGRAD_INLINE {
      if (!kBypass) prefetch_result(to, i);
      store_whole<kBypass>(to + i, load_raw<kVectorBytes>(source + from + i));
    };
    for (const std::byte* end = to + bytes; to < end; to += inner) {
      int64_t i = 0;
      for (; i + kVectorBytes < last; i += 2 * kVectorBytes) copy(i), copy(i + kVectorBytes);
      if (i < last) copy(i);
      copy(last);
    }
  };
  expand(plan, threads, 0, fill);
}

// Each store has as many copies of an item as fit. `Picker` makes them, in lanes of `unit` bytes.
template <typename Picker>
void replicate_items(const RaggedExpandPlan& plan, const Threads& threads, int unit) {
  const RawSource<Picker::kBytes> source(plan.source,
                                         plan.batch * plan.outer * plan.segments * plan.inner);
  const int64_t inner = plan.inner, copies = inner % unit ? 1 : kVectorBytes / inner;
  const Picker picker(unit, [&](int lane) { return lane % ceil_div(inner, unit); });
  // As many stores for every segment as suit nearly all, so that no branch turns on a random count.
  const int64_t width = copies * inner, usual = usual_steps(plan, copies) * width;
  const auto fill = [=](int64_t from, std::byte* to, int64_t bytes, auto put) JAXGRAD_INLINE {
    const Raw<kVectorBytes> items = picker.pick(source.load(from));
    const int64_t end = std::max(usual, bytes);
    int64_t i = 0;
    do prefetch_result(to, i), put(to + i, items);
    while ((i += width) < end);
  };
  expand(plan, threads, usual + kVectorBytes, fill);
}

bool has_small_items(const RaggedExpandPlan& plan) { return plan.inner <= kVectorBytes; }

}  // namespace

void run(const RaggedExpandPlan& plan, const Threads& threads) {
  if (plan.inner <= Spread::kBytes) return replicate_items<Spread>(plan, threads, 1);
  if (has_small_items(plan)) return replicate_items<Shuffle<4>>(plan, threads, 4);
  const bool bypass = in_whole_stores(plan.result, plan.inner, kVectorBytes) &&
                      bypasses(plan.batch * plan.outer * plan.rows * plan.inner, traffic_of(plan));
  visit_bypass(bypass, [&](auto past) { copy_rows<past>(plan, threads); });
}

const char* strategy(const RaggedExpandPlan& plan) {
  return has_small_items(plan) ? "replicate small items" : "copy rows";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
