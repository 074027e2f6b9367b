// Segment sum. The rows are cut into chunks by shape alone, which threads share out. A segment that
// crosses a chunk's edge leaves a partial sum on each side, and a second pass adds those.
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/segments.h"
#include "xla_ffi/cpu/sum_writer.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// Enough work to hide the search for a chunk's first segment.
constexpr int64_t kChunkBytes = 128 << 10;
// A chunk's two partial sums then add little to the traffic.
constexpr int64_t kMinChunkRows = 64;
// So few vectors can be added in one chain, and stay accurate.
constexpr int64_t kShortSteps = 16;

template <typename T>
class SegmentSum {
  using R = Real<T>;
  static constexpr int64_t kTileWidth = kTileSteps * kLanes<T>;  // Wider rows are shared out too.

 public:
  explicit SegmentSum(const SegmentSumPlan& plan)
      : plan_(plan),
        index_(plan),
        narrow_(plan.inner),
        axes_(rows_of(std::min<int64_t>(plan.inner, kLanes<T>), kLanes<T>)),
        steps_(axes_, kLanes<T>),
        writer_(steps_, axes_, plan.result, nullptr, 1),
        short_rows_(plan.inner <= kLanes<T> ? kShortSteps * steps_.blocks : 0),
        slabs_(plan.batch * plan.outer),
        tiles_(ceil_div(plan.inner, kTileWidth)) {
    const int64_t row_bytes = std::min(plan.inner, kTileWidth) * sizeof(T);
    const int64_t room = plan.scratch.bytes / sizeof(R) / (2 * slabs_ * plan.inner);
    const int64_t wanted = plan.rows / std::max(kChunkBytes / row_bytes, kMinChunkRows);
    chunk_rows_ = ceil_div(plan.rows, std::max<int64_t>(std::min(wanted, room), 1));
    chunks_ = ceil_div(plan.rows, chunk_rows_);
  }

  void run(const Threads& threads) const {
    const int64_t bytes = slabs_ * (plan_.rows + plan_.segments) * plan_.inner * sizeof(T);
    parallel_for(threads, slabs_ * chunks_ * tiles_, bytes, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        sum_chunk(i / tiles_ / chunks_, i / tiles_ % chunks_, i % tiles_ * kTileWidth);
    });
    if (chunks_ == 1) return;
    parallel_for(threads, slabs_, 2 * slabs_ * chunks_ * plan_.inner * sizeof(R),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t slab = begin; slab < end; ++slab) join_chunks(slab);
                 });
  }

 private:
  // Row 2c holds chunk c's part of a segment that began before it, and row 2c + 1 its part of one
  // that goes on after it.
  R* partial(int64_t slab, int64_t row) const {
    return static_cast<R*>(plan_.scratch.data) + (2 * slab * chunks_ + row) * plan_.inner;
  }
  T* result(int64_t slab, int64_t segment) const {
    return static_cast<T*>(plan_.result) + (slab * plan_.segments + segment) * plan_.inner;
  }

  template <typename To>
  JAXGRAD_INLINE void sum(const T* first, int64_t rows, int64_t width, To* to) const {
    const int64_t inner = plan_.inner;
    if (NarrowRows<R>::suits(inner)) return store(to, narrow_.sum(first, rows * inner), inner);
    sum_rows<T>(
        rows, width, [&](int64_t row) JAXGRAD_INLINE { return first + row * inner; },
        [&](int64_t i, Vector<R> sums) JAXGRAD_INLINE { store(to + i, sums, width - i); });
  }

  // Whether a segment is of a few vectors, and is followed by another within the chunk.
  JAXGRAD_INLINE bool is_short(const Segment& s, const Segments& segments, int64_t end) const {
    return s.end < end && s.end - s.begin <= short_rows_ && !segments.is_last(s);
  }

  // Sums short segments from `s` on, with no branch on their lengths. Gives the first that is not.
  [[gnu::noinline]] Segment sum_short(int64_t slab, const Segment& start, const Segments& given,
                                      int64_t end) const {
    const int64_t inner = plan_.inner, step = steps_.width(),
                  usual = usual_steps(plan_, steps_.blocks) * step;
    const int64_t origin = slab * plan_.rows * inner, results = slab * plan_.segments * inner;
    const Source<T> source(plan_.source, slabs_ * plan_.rows * inner);
    SumBatch<R> batch;
    int count = 0;
    const Segments segments = given;
    Segment s = start;
    for (; is_short(s, segments, end); s = segments.after(s)) {
      const int64_t first = origin + s.begin * inner, elements = (s.end - s.begin) * inner;
      Bits<R> left = static_cast<Bit<R>>(elements) - lane_numbers<R>();
      Vector<R> sum{};
      for (int64_t i = 0, stop = std::max(usual, elements); i < stop;
           i += step, left -= static_cast<Bit<R>>(step))
        sum += left > 0 ? source.load(first + i) : Vector<R>{};
      writer_.push(batch, count, sum, results + s.number * inner, inner);
    }
    writer_.write(batch, count);
    return {s.number, s.begin, s.end};  // A copy, so that `s` stays in registers.
  }

  void sum_chunk(int64_t slab, int64_t chunk, int64_t column) const {
    const int64_t inner = plan_.inner, width = std::min(inner - column, kTileWidth);
    const int64_t begin = chunk * chunk_rows_, end = std::min(begin + chunk_rows_, plan_.rows);
    const T* const source =
        static_cast<const T*>(plan_.source) + slab * plan_.rows * inner + column;
    const Segments segments(plan_, slab / plan_.outer);
    // The last chunk also has the empty segments past the last row.
    for (Segment s = index_.find(slab / plan_.outer, begin); s.begin < end || end == plan_.rows;
         s = segments.after(s)) {
      if (kTuned && short_rows_ && s.begin >= begin && is_short(s, segments, end))
        s = sum_short(slab, s, segments, end);
      if (s.begin >= begin && s.end <= end) [[likely]] {
        sum(source + s.begin * inner, s.end - s.begin, width, result(slab, s.number) + column);
      } else {
        const int64_t first = std::max(s.begin, begin);
        sum(source + first * inner, std::min(s.end, end) - first, width,
            partial(slab, 2 * chunk + (s.begin >= begin)) + column);
      }
      if (segments.is_last(s)) break;
    }
  }

  void join_chunks(int64_t slab) const {
    for (int64_t chunk = 1; chunk < chunks_;) {
      const Segment s = index_.find(slab / plan_.outer, chunk * chunk_rows_);
      if (s.begin == chunk * chunk_rows_) {
        ++chunk;
        continue;
      }
      const int64_t after = ceil_div(s.end, chunk_rows_);
      T* const to = result(slab, s.number);
      sum_rows<R>(
          after - chunk + 1, plan_.inner,
          [&](int64_t i) { return partial(slab, i ? 2 * (chunk + i - 1) : 2 * chunk - 1); },
          [&](int64_t i, Vector<R> sums) { store(to + i, sums, plan_.inner - i); });
      chunk = after;
    }
  }

  const SegmentSumPlan& plan_;
  const SegmentIndex index_;
  const NarrowRows<R> narrow_;
  const Axes axes_;
  const Steps steps_;
  const SumWriter<T> writer_;
  const int64_t short_rows_;  // Zero if a row is wider than a vector.
  const int64_t slabs_, tiles_;
  int64_t chunk_rows_, chunks_;
};

}  // namespace

void run(const SegmentSumPlan& plan, const Threads& threads) {
  visit_real(plan.dtype, [&]<typename T>(T) { SegmentSum<T>(plan).run(threads); });
}

const char* strategy(const SegmentSumPlan& plan) {
  const bool narrow =
      visit_real(plan.dtype, [&]<typename T>(T) { return NarrowRows<Real<T>>::suits(plan.inner); });
  return narrow ? "several rows to a vector" : "column sums";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
