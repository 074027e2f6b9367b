// One term, result = the sum of a * b over the axes where the result stands still, computed box by
// box. Reduce has no b, and multiply has no sum.
#pragma once

#include <optional>

#include "xla_ffi/cpu/block_sums.h"
#include "xla_ffi/cpu/boxes.h"
#include "xla_ffi/cpu/bypass.h"
#include "xla_ffi/cpu/line.h"
#include "xla_ffi/cpu/sum_writer.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

template <typename T, Product kProduct>
class Term {
  using R = Real<T>;
  using V = Vector<R>;
  using Reader = FactorReader<T>;
  using Batch = SumBatch<R>;
  enum { kA, kB, kResult };
  static constexpr int64_t kAhead = kPrefetchBytes / sizeof(T);
  // The steps that share a cache line, and so a prefetch.
  static constexpr int kPerLine = std::min(kCacheLineBytes / kStoredBytes<T>, 4);
  static constexpr int64_t kShortSteps = 8;  // So few vectors can be added in one chain.
  static constexpr bool kHasBlockSums = kTuned && kProduct == Product::kReal;

 public:
  // If the result has sums, `a` must be the dense array. `partials` is null unless boxes cut them.
  Term(const Boxes& boxes, const Steps& steps, const Factor& a, const Factor& b, const Axes& axes,
       void* result, R* partials, double divisor)
      : boxes_(boxes),
        steps_(steps),
        a_axes_(a.axes),
        b_axes_(b.axes),
        axes_(axes),
        a_(a, steps),
        b_(b, steps),
        writer_(steps, axes, result, partials, divisor),
        result_(static_cast<T*>(result)),
        partial_stride_(partials ? axes.elements() : 0),
        sums_(axes.stands_anywhere()),
        bypass_(steps.width() == kLanes<T> &&
                bypasses(result, axes.elements() * sizeof(T),
                         axes.size[steps.axis] * steps.block * sizeof(T), kVectorBytes)) {
    if (kProduct == Product::kNone || (kTuned && a_.in_place && b_.advance == 0)) {
      motion_ = Motion::kStands;
    } else if (kTuned && a_.in_place && b_.in_place &&
               (kProduct == Product::kComplex || !b.negate_odd)) {
      motion_ = Motion::kStreams;
    }
    if (kHasBlockSums && motion_ == Motion::kStreams && !partials &&
        BlockSums<T>::suits(steps, axes))
      block_sums_.emplace(steps, axes);
  }

  void run(const Box& box) const {
    if constexpr (kTuned || kProduct == Product::kNone) {
      if (motion_ == Motion::kStands) return run<Motion::kStands>(box);
    }
    if constexpr (kProduct != Product::kNone) {
      if constexpr (kTuned) {
        if (motion_ == Motion::kStreams) return run<Motion::kStreams>(box);
      }
      run<Motion::kAny>(box);
    }
  }

  // Adds up the partial sums of the result's elements [begin, end).
  void finish(int64_t begin, int64_t end) const {
    writer_.finish(boxes_.partials(axes_), partial_stride_, begin, end);
  }

 private:
  // A box's loops: along the line, over the result's own axes, and over those that it sums.
  struct Loops {
    int64_t blocks, steps, whole;
    Odometer<3> kept;
    Odometer<2> summed;
  };

  [[gnu::noinline]] Loops loops_of(const Box& box) const {
    Loops loops;
    loops.blocks = box.size[steps_.axis];
    loops.steps = ceil_div(loops.blocks, steps_.blocks);
    // Only kStands reads a standing b with a check on its end.
    const bool unchecked = a_.in_place && (b_.stride != 0 || motion_ == Motion::kStands);
    loops.whole =
        unchecked ? std::min(a_.whole_steps(loops.blocks), b_.whole_steps(loops.blocks)) : 0;
    for (int i = steps_.axis + 1; i < axes_.rank; ++i) {
      if (axes_.stride[i]) {
        loops.kept.add(box.size[i], {a_axes_.stride[i], b_axes_.stride[i], axes_.stride[i]});
      } else {
        loops.summed.add(box.size[i], {a_axes_.stride[i], b_axes_.stride[i]});
      }
    }
    loops.kept.offset = {
        boxes_.offset(a_axes_, box), boxes_.offset(b_axes_, box),
        boxes_.offset(axes_, box) + boxes_.partial_of(axes_, box) * partial_stride_};
    return loops;
  }

  template <Motion kMotion>
  void run(const Box& box) const {
    using L = Line<T, kProduct, kMotion>;
    Loops loops = loops_of(box);
    if constexpr (kProduct != Product::kNone) {
      if (!sums_) return multiply<L>(loops);
    }
    if constexpr (kHasBlockSums && kMotion == Motion::kStreams) {
      if (block_sums_ && loops.summed.count() == 1) {
        return loops.kept.for_each([&](const Offsets<3>& at) {
          block_sums_->run(a_, at[kA], b_, at[kB], loops.blocks, result_ + at[kResult]);
        });
      }
    }
    Batch batch;
    int count;
    if (axes_.stride[steps_.axis] == 0) {
      const bool is_short = kTuned && loops.summed.count() == 1 && loops.steps <= kShortSteps;
      count = is_short ? sum_short_lines<L>(loops, batch) : sum_lines<L>(loops, batch);
    } else {
      count = loops.summed.count() == 1 ? sum_within_steps<L>(loops, batch)
                                        : sum_columns<L>(loops, batch);
    }
    writer_.write(batch, count);
  }

  template <typename L>
  [[gnu::noinline]] void multiply(Loops& loops) const {
    const Reader a = a_, b = b_;
    const int64_t width = steps_.width(), length = loops.blocks * steps_.block, whole = loops.whole,
                  steps = loops.steps;
    T* const result = result_;
    // Lines are whole vectors apart, but a box may start within one.
    const bool bypass =
        kCanBypass && bypass_ && loops.kept.offset[kResult] * sizeof(T) % kVectorBytes == 0;
    const Stores store_whole{bypass};
    const int64_t full = length < kLanes<T> ? 0 : (length - kLanes<T>) / width + 1;
    loops.kept.for_each([&](const Offsets<3>& at) JAXGRAD_INLINE {
      const L line(b, at[kA], at[kB]);
      T* const to = result + at[kResult];
      int64_t s = 0;
      const auto by_cache_lines = [&](const Stores put) JAXGRAD_INLINE {
        for (; s + kPerLine <= whole; s += kPerLine) {
          line.prefetch(a, b, s, kAhead, kAhead);
#pragma GCC unroll 4
          for (int i = 0; i < kPerLine; i += 1 + L::kHasPairs) {
            if constexpr (L::kHasPairs) {
              put(to + (s + i) * kLanes<T>, line.pair(a, b, s + i));
            } else {
              put(to + (s + i) * kLanes<T>, encode<T>(line.whole(a, b, s + i)));
            }
          }
        }
      };
      if (kTuned && width == kLanes<T>) {
        bypass ? by_cache_lines(Stores{true}) : by_cache_lines(Stores{false});
      }
      for (; s < whole; ++s) {
        line.prefetch(a, b, s, kAhead, kAhead);
        store_whole(to + s * width, encode<T>(line.whole(a, b, s)));
      }
      for (; s < full; ++s) store_whole(to + s * width, encode<T>(line.any(a, b, s)));
      for (; s < steps; ++s) store(to + s * width, line.any(a, b, s), length - s * width);
    });
  }

  // Each sum below leaves its last vectors in the batch, and gives their number.

  // All the terms of a sum are in one step.
  template <typename L>
  [[gnu::noinline]] int sum_within_steps(Loops& loops, Batch& batch) const {
    const Reader a = a_, b = b_;
    const int64_t stride = axes_.stride[steps_.axis], advance = steps_.blocks * stride,
                  length = loops.blocks * stride;
    const int64_t whole = loops.whole, steps = loops.steps;
    int count = 0;
    loops.kept.for_each([&](const Offsets<3>& at) JAXGRAD_INLINE {
      const L line(b, at[kA], at[kB]);
      for (int64_t s = 0; s < steps; ++s) {
        line.prefetch(a, b, s, kAhead, kAhead);
        // Every sum starts from +0, as in XLA.
        const V terms = (s < whole ? line.whole(a, b, s) : line.any(a, b, s)) + 0;
        writer_.push(batch, count, terms, at[kResult] + s * advance, length - s * advance);
      }
    });
    return count;
  }

  // The result moves along the line, so each step has a sum of its own.
  template <typename L>
  [[gnu::noinline]] int sum_columns(Loops& loops, Batch& batch) const {
    constexpr int64_t kGroup = kProduct == Product::kNone ? 8 : 4;  // Eight streams either way.
    const Reader a = a_, b = b_;
    const int64_t stride = axes_.stride[steps_.axis], advance = steps_.blocks * stride,
                  length = loops.blocks * stride;
    const int64_t whole = loops.whole, steps = loops.steps, rows = loops.summed.count();

    // Processors follow one stream in each page. Short rows that lie end to end share pages, so
    // the next group is fetched as one stream, in order. Other rows are each a stream of their own.
    Offsets<2> ahead = loops.summed.stride();
    const int64_t row_length = loops.blocks * steps_.block;
    const bool one_stream = ahead[kA] == row_length &&
                            (motion_ != Motion::kStreams || ahead[kB] == row_length) &&
                            row_length < kAhead / 2;
    for (int64_t& elements : ahead)
      elements = std::max<int64_t>(rows > kGroup ? kGroup * elements : 0, kAhead);

    Offsets<2> group[kGroup];
    const auto next_group = [&](int64_t size) JAXGRAD_INLINE {
      for (int64_t i = 0; i < size; ++i, loops.summed.next()) group[i] = loops.summed.position();
    };
    if (rows <= kGroup) next_group(rows);
    int count = 0;
    loops.kept.for_each([&](const Offsets<3>& at) JAXGRAD_INLINE {
      const auto add_group = [&](int64_t, int64_t size, int64_t begin, int64_t end,
                                 auto use) JAXGRAD_INLINE {
        if (rows > kGroup) next_group(size);
        L lines[kGroup];
        for (int64_t i = 0; i < size; ++i)
          lines[i] = {b, at[kA] + group[i][kA], at[kB] + group[i][kB]};
        // Adds `kWidth` steps from `s` on.
        const auto add_steps = [&]<int kWidth>(std::integral_constant<int, kWidth>, int64_t s,
                                               auto term) JAXGRAD_INLINE {
          V sums[kWidth] = {};
          const int64_t skew = one_stream ? kWidth * a.advance - row_length : 0;
          int64_t further = one_stream ? (size - 1) * s * a.advance : 0;
          for (int64_t i = 0; i < size; ++i, further += skew) {
#pragma GCC unroll 4
            for (int nth = 0; nth < kWidth; ++nth) {
              if (L::starts_cache_line(nth))
                lines[i].prefetch(a, b, s + nth, ahead[kA] + further, ahead[kB] + further);
              sums[nth] += term(lines[i], s + nth);
            }
          }
#pragma GCC unroll 4
          for (int nth = 0; nth < kWidth; ++nth) use(s + nth, sums[nth]);
        };
        int64_t s = begin;
        for (const int64_t stop = std::min(end, whole); kTuned && s + 4 <= stop; s += 4) {
          add_steps(std::integral_constant<int, 4>{}, s,
                    [&](const L& line, int64_t i) JAXGRAD_INLINE { return line.whole(a, b, i); });
        }
        for (; s < end; ++s) {
          add_steps(std::integral_constant<int, 1>{}, s,
                    [&](const L& line, int64_t i) JAXGRAD_INLINE { return line.any(a, b, i); });
        }
      };
      sum_across<R>(rows, kGroup, steps, add_group, [&](int64_t s, V sums) JAXGRAD_INLINE {
        writer_.push(batch, count, sums, at[kResult] + s * advance, length - s * advance);
      });
    });
    return count;
  }

  // As `sum_lines`, where each sum is one line of a few steps, and so is mostly bookkeeping.
  template <typename L>
  [[gnu::noinline]] int sum_short_lines(Loops& loops, Batch& batch) const {
    const Reader a = a_, b = b_;
    const int64_t last = loops.steps - 1, whole = std::min(loops.whole, last);
    const int64_t results = steps_.offset(axes_, steps_.block - 1) + 1;
    const Bits<R> in_last_step = lanes_of_last_step(loops);
    int count = 0;
    loops.kept.for_each([&](const Offsets<3>& at) JAXGRAD_INLINE {
      const L line(b, at[kA], at[kB]);
      V sum{};
      int64_t s = 0;
      for (; s < whole; ++s) {
        line.prefetch(a, b, s, kAhead, kAhead);
        sum += line.whole(a, b, s);
      }
      for (; s < last; ++s) sum += line.any(a, b, s);
      sum += as<V>(as<Bits<R>>(line.any(a, b, last)) & in_last_step);
      writer_.push(batch, count, sum, at[kResult], results);
    });
    return count;
  }

  Bits<R> lanes_of_last_step(const Loops& loops) const {
    const int64_t before = (loops.steps - 1) * steps_.width();
    return lane_numbers<R>() < static_cast<Bit<R>>(loops.blocks * steps_.block - before);
  }

  // The result stands still along the line, so all its steps share one sum.
  template <typename L>
  [[gnu::noinline]] int sum_lines(Loops& loops, Batch& batch) const {
    const Reader a = a_, b = b_;
    const int64_t whole = loops.whole, steps = loops.steps;
    const int64_t results = steps_.offset(axes_, steps_.block - 1) + 1, rows = loops.summed.count();
    const Bits<R> in_last_step = lanes_of_last_step(loops);
    int count = 0;
    loops.kept.for_each([&](const Offsets<3>& at) JAXGRAD_INLINE {
      Total<R> total{};
      Offsets<2> row{};
      for (int64_t left = rows;;) {
        const L line(b, at[kA] + row[kA], at[kB] + row[kB]);
        V sum = sum_along<R>(whole, [&](int64_t s, int nth) JAXGRAD_INLINE {
          if (L::starts_cache_line(nth)) line.prefetch(a, b, s, kAhead, kAhead);
          return line.whole(a, b, s);
        });
        for (int64_t s = whole; s < steps; ++s) {
          const V terms = line.any(a, b, s);
          sum += s + 1 < steps ? terms : as<V>(as<Bits<R>>(terms) & in_last_step);
        }
        if (rows > 1) {
          total.add(sum);
          loops.summed.next();
          row = loops.summed.position();
          if (--left > 0) continue;
          sum = total.rounded();
        }
        return writer_.push(batch, count, sum, at[kResult], results);
      }
    });
    return count;
  }

  const Boxes& boxes_;
  const Steps steps_;
  const Axes &a_axes_, &b_axes_, &axes_;
  const Reader a_, b_;
  const SumWriter<T> writer_;
  T* const result_;
  const int64_t partial_stride_;
  const bool sums_, bypass_;
  Motion motion_ = Motion::kAny;
  std::optional<BlockSums<T>> block_sums_;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
