// Range sums along one axis of a dense array (slabs, rows, width), or with another `Op`, its
// results over the same ranges.
#pragma once

#include "xla_ffi/cpu/loops/lane_program.h"
#include "xla_ffi/cpu/loops/sums.h"
#include "xla_ffi/cpu/simd/stores.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// The part of the axis that a pass reads and writes. With several slabs, it is the whole axis.
struct Extent {
  int64_t slabs;
  Bounds<int64_t> sources, outputs;
};

// Prefetches the next tile's larger side a little at a time, so that the memory does not stand idle
// while this tile's passes work within the cache. It need not exist.
struct Lookahead {
  // For each vector that a pass writes. Any more would fill the processor's queue and stall it.
  static constexpr int kPrefetches = kVectorBytes > 32 ? 2 : 1;

  uintptr_t next, step;  // From one prefetch to the next, up to two cache lines.

  JAXGRAD_INLINE void fetch(int vectors) {
#pragma GCC unroll 8
    for (int i = 0; i < vectors * kPrefetches; ++i, next += step)
      prefetch_at(reinterpret_cast<const std::byte*>(next), 0);
  }
};

template <typename R, typename Op = Plus>
class AxisPass {
  using C = Combining<R, Op>;
  using V = Vector<R>;
  static constexpr int64_t kStep = kLanes<R>, kTogether = 4;
  // Sums of more than five rows this wide are quicker four vectors at a time, in `any_row`.
  static constexpr int64_t kWideRow = 8 * kStep;
  static constexpr int64_t kShortRow = 5 * kStep;
  // Rows this long repay the search for their ranges, and are best written in order.
  static constexpr int64_t kLongRow = 64 * kStep;

 public:
  // The axis will be run `piece` outputs at a time, or as near to that as `alignment` allows, for
  // `slabs` slabs in all.
  AxisPass(const Ranges& ranges, int64_t width, int64_t piece, int64_t slabs)
      : ranges_(ranges),
        width_(width),
        run_(kTuned && C::kAdds && width == 1 && suits_runs(ranges.run()) ? ranges.run() : 0),
        interior_(ranges.interior()),
        period_(std::min(ranges.period(), ranges.outputs)),
        advance_(std::min(ranges.advance(period_), ranges.sources)),
        flat_(suits_flat(ranges, width)),
        program_(run_ || flat_ ? LaneProgram<R>{}
                               : LaneProgram<R>::of(ranges, width, piece, slabs)),
        spread_(sizeof(R),
                [&](int lane) {
                  const int padded = std::bit_ceil(static_cast<uint32_t>(run_));
                  return lane % padded < run_ ? lane / padded * run_ + lane % padded : kNoLane;
                }),
        narrow_(width),
        replicate_(sizeof(R), [&](int lane) { return lane % std::min(width, kStep); }) {}

  // A part of the axis must start at a multiple of this many outputs.
  int64_t alignment() const { return program_.periodic ? program_.block_outputs / width_ : 1; }

  // Whether it writes only whole vectors, one after another.
  bool writes_in_order() const { return width_ % kStep == 0 && program_.taps.empty(); }

  // `readable` elements from `from` on may be read, of which the extent is the start.
  template <typename From, typename To>
  void run(const From* from, int64_t readable, To* to, const Extent& extent, Divisor<R> divide,
           Lookahead& lookahead, bool bypass) const {
    if constexpr (kTuned && C::kAdds) {
      if (run_ == 2) return by_runs<2>(from, to, extent, divide, lookahead);
      if (run_ > kStep / 2) return by_runs<kStep>(from, to, extent, divide, lookahead);
      if (run_) return by_runs<kStep / 2>(from, to, extent, divide, lookahead);
    }
    if (!program_.taps.empty()) return by_program(from, readable, to, extent, divide, lookahead);
    if (!flat_ && NarrowRows<R>::suits(width_)) return by_narrow_rows(from, to, extent, divide);
    by_rows(from, to, extent, divide, lookahead, bypass);
  }

 private:
  // The outputs at the ends take a vector each, however narrow they are, so they must be few.
  static bool suits_flat(const Ranges& ranges, int64_t width) {
    const int64_t inside = ranges.interior().size(), ends = ranges.outputs - inside;
    const int64_t vectors = ends * (NarrowRows<R>::suits(width) ? 4 : 1) + 1;
    return ranges.slides() && ranges.reach(1) <= kGroupRows && inside * width >= vectors * kStep;
  }

  // Outputs that have as many rows, at even distances: `count` in each of `slabs`. The rest counts
  // elements.
  struct Series {
    int64_t rows = 0, length = 0, count = 0, slabs;
    Offsets<2> step, slab_step;  // In the source and in the result.
  };

  // Finding an output's range takes longer than adding a short row. So the outputs at one place in
  // each period of each slab share that, and ranges that slide are one long row.
  template <typename From, typename To>
  void by_rows(const From* from, To* to, const Extent extent, const Divisor<R> divide,
               Lookahead& lookahead, bool bypass) const {
    const bool in_order = bypass || width_ >= kLongRow;
    const int64_t first = extent.outputs.begin, last = extent.outputs.end;
    const int64_t begin = std::clamp(interior_.begin, first, last),
                  end = in_order && period_ > 1 ? begin : std::clamp(interior_.end, begin, last);
    Series series{.slabs = in_order ? 1 : extent.slabs,
                  .step = {advance_ * width_, period_ * width_},
                  .slab_step = {extent.sources.size() * width_, extent.outputs.size() * width_}};
    // A test of either flag for each vector would slow the loops by a third.
    constexpr bool kTwoKinds = kTuned && C::kAdds;
    const auto loop = bypass            ? &AxisPass::add_series<kCanBypass, true, From, To>
                      : divide.needed() ? &AxisPass::add_series<false, true, From, To>
                                        : &AxisPass::add_series<false, !kTwoKinds, From, To>;
    const auto add = [&](int64_t j, int64_t count) {
      const Bounds<int64_t> range = ranges_.of(j);
      const bool joins = ranges_.slides();
      series.rows = range.size();
      series.length = joins ? count * width_ : width_;
      series.count = joins ? 1 : count;
      (this->*loop)(from + (range.begin - extent.sources.begin) * width_, to + (j - first) * width_,
                    series, divide, lookahead);
    };
    for (int64_t slab = 0; slab < extent.slabs; slab += series.slabs) {
      for (int64_t j = first; j < begin; ++j) add(j, 1);
      for (int64_t j = begin; j < end && j - begin < period_; ++j)
        add(j, period_ == 1 ? end - j : ceil_div(end - j, period_));
      for (int64_t j = end; j < last; ++j) add(j, 1);
      from += series.slab_step[0], to += series.slab_step[1];
    }
  }

  template <bool kBypass, bool kDivides, typename From, typename To>
  void add_series(const From* from, To* to, const Series& given, const Divisor<R>& divisor,
                  Lookahead& ahead) const {
    Series series = given;
    if (series.length < kShortRow && series.slabs > series.count)
      std::swap(series.slabs, series.count), std::swap(series.slab_step, series.step);
    const Divisor<R> divide = divisor;
    Lookahead lookahead = ahead;
    const int64_t width = width_, rows = series.rows, length = series.length;
    const auto for_each = [&](auto f) JAXGRAD_INLINE {
      for (int64_t slab = series.slabs; slab > 0; --slab) {
        const From* a = from;
        To* b = to;
        for (int64_t i = series.count; i > 0; --i, a += series.step[0], b += series.step[1])
          f(a, b);
        from += series.slab_step[0], to += series.slab_step[1];
      }
    };
    // `sum(read)` is of the rows `read(0)`, `read(width)` and so on.
    const auto with = [&](auto sum) JAXGRAD_INLINE {
      const auto mean = [&](auto read) JAXGRAD_INLINE {
        lookahead.fetch(1);
        return kDivides ? Op::finish(sum(read), divide) : sum(read);
      };
      const auto put = [&](const From* a, To* b) JAXGRAD_INLINE {
        store_whole<kBypass>(
            b, encode<To>(mean([=](int64_t i) JAXGRAD_INLINE { return load(a + i); })));
      };
      // A row's last vector overlaps the one before.
      const int64_t last = length - kStep;
      if (!kBypass && last < 0) {
        for_each([&](const From* a, To* b) JAXGRAD_INLINE {
          const V v = mean([=](int64_t i) JAXGRAD_INLINE { return load(a + i, length); });
          store_raw<sizeof(To)>(b, encode<To>(v), length * sizeof(To));
        });
      } else if (!kBypass && length < kShortRow) {
        // A loop along so short a row would be mostly bookkeeping, so this goes down the columns.
        for (int64_t slab = 0; slab < series.slabs; ++slab) {
          for (int64_t column = 0; column < length; column += kStep) {
            const From* a = from + slab * series.slab_step[0] + std::min(column, last);
            To* b = to + slab * series.slab_step[1] + std::min(column, last);
            const auto [a_step, b_step] = series.step;
            for (To* const end = b + series.count * b_step; b != end; a += a_step, b += b_step)
              put(a, b);
          }
        }
      } else {
        for_each([&](const From* a, To* b) JAXGRAD_INLINE {
          int64_t i = 0;
          // A store that straddles two cache lines costs as much as two.
          if (!kBypass && length >= kWideRow) {
            put(a, b);
            i = kStep - reinterpret_cast<uintptr_t>(b) / sizeof(To) % kStep;
          }
          for (; i + kStep < last; i += 2 * kStep)
            put(a + i, b + i), put(a + i + kStep, b + i + kStep);
          if (i < last) put(a + i, b + i);
          put(a + last, b + last);
        });
      }
    };
    if (!kTuned || rows > (length < kWideRow ? kGroupRows : 5)) {
      for_each([&](const From* a, To* b) JAXGRAD_INLINE { any_row(a, rows, length, b, divide); });
    } else if (rows == 0) {
      with([](auto) JAXGRAD_INLINE { return C::identity(); });
    } else if (rows == 1) {
      with([](auto read) JAXGRAD_INLINE { return read(0); });
    } else if (rows == 2) {
      with([=](auto read) JAXGRAD_INLINE { return C::of(read(0), read(width)); });
    } else if (rows == 3) {
      with([=](auto read)
               JAXGRAD_INLINE { return C::of(C::of(read(0), read(width)), read(2 * width)); });
    } else if (rows == 5) {
      with([=](auto read) JAXGRAD_INLINE {
        return C::of(C::of(read(0), read(width), read(2 * width), read(3 * width)),
                     read(4 * width));
      });
    } else {
      with([=](auto read) JAXGRAD_INLINE {
        V sum = C::of(read(0), read(width), read(2 * width), read(3 * width));
        for (int64_t row = 4; row < rows; ++row) C::into(sum, read(row * width));
        return sum;
      });
    }
    ahead = lookahead;
  }

  template <typename From, typename To>
  [[gnu::noinline]] void any_row(const From* first, int64_t rows, int64_t length, To* to,
                                 const Divisor<R> divide) const {
    const int64_t width = width_;
    sum_rows<From, Op>(
        rows, length, [&](int64_t row) JAXGRAD_INLINE { return first + row * width; },
        [&](int64_t i, V sum)
            JAXGRAD_INLINE { store(to + i, Op::finish(sum, divide), length - i); });
  }

  // A lane program loads each source of a run once for each of its neighbours, which is quicker
  // only for the short runs other than pairs.
  static bool suits_runs(int64_t run) {
    return run == 2 || (run > std::max<int64_t>(kStep / 4, 3) && run <= kStep);
  }

  // For runs side by side, each padded to `kRun` lanes. Slabs make no difference to them.
  template <int kRun, typename From, typename To>
  [[gnu::noinline]] void by_runs(const From* from, To* to, const Extent extent,
                                 const Divisor<R> divide, Lookahead& given) const {
    const int64_t run = kRun == 2 ? 2 : run_, count = extent.slabs * extent.outputs.size();
    const int64_t step = kStep / kRun * run, excess = kStep - step;
    const Shuffle<4> spread = spread_;
    const auto sums = [&](const From* first) JAXGRAD_INLINE {
      if constexpr (kRun == 2) return divide(sums_of_pairs(first));
      auto next = [&]() JAXGRAD_INLINE {
        const V v = load(std::exchange(first, first + step));
        return kRun == kStep ? first_lanes<R>(v, run) : spread(v);
      };
      return divide(sums_of_runs<R, kRun>(next));
    };
    Lookahead lookahead = given;
    int64_t i = 0;
    for (; (i + kStep) * run + excess <= count * run; i += kStep) {
      if (kRun == 2 && lookahead.step) {
        lookahead.fetch(1);
      } else {
        for (int64_t at = 0; at < run * kStoredBytes<From>; at += kCacheLineBytes)
          prefetch_at(from + run * i, (kPrefetchBytes + at) / sizeof(From));
      }
      store(to + i, sums(from + run * i));
    }
    given = lookahead;
    for (; i < count; i += kStep) {
      From rest[kRun * kStep] = {};
      std::copy(from + run * i, from + run * std::min(count, i + kStep), rest);
      store(to + i, sums(rest), count - i);
    }
  }

  // For long ranges, and for long runs of outputs that share a range.
  template <typename From, typename To>
  void by_narrow_rows(const From* from, To* to, const Extent extent,
                      const Divisor<R> divide) const {
    const Ranges ranges = ranges_;
    const int64_t width = width_, step = kStep / width * width;
    for (int64_t slab = 0; slab < extent.slabs; ++slab, from += extent.sources.size() * width) {
      for (int64_t j = extent.outputs.begin; j < extent.outputs.end;) {
        const Bounds<int64_t> range = ranges.of(j);
        const V sum =
            narrow_.sum(from + (range.begin - extent.sources.begin) * width, range.size() * width);
        const V copies = replicate_(Op::finish(sum, divide));
        const int64_t next = std::min(ranges.next_change(j), extent.outputs.end),
                      length = (next - j) * width;
        for (int64_t i = 0; i < length; i += step) store(to + i, copies, length - i);
        to += length;
        j = next;
      }
    }
  }

  template <typename From, typename To>
  [[gnu::noinline]] void by_program(const From* from, int64_t readable, To* to, const Extent extent,
                                    const Divisor<R> divide, Lookahead& lookahead) const {
    const LaneProgram<R>& program = program_;
    const int64_t slab_sources = extent.sources.size() * width_,
                  slab_outputs = extent.outputs.size() * width_;
    const Source<From> source(from, readable);
    // A program of whole slabs runs through them all as one.
    const bool periodic = program.periodic;
    const int64_t runs = periodic ? extent.slabs : 1, together = periodic ? 1 : extent.slabs;
    const int64_t origin =
        periodic ? (ranges_.advance(extent.outputs.begin) - extent.sources.begin) * width_ : 0;
    const int64_t length = program.block_outputs, stride = program.block_sources,
                  outputs = together * slab_outputs;
    // The blocks that leave room for a whole vector after them.
    const int64_t roomy = (outputs + length - ceil_div(length, kStep) * kStep) / length;

    for (int64_t run = 0; run < runs; ++run, to += outputs) {
      // Sources outside `own` count for nothing. A block that loads only from `safe` picks none.
      const Bounds<int64_t> own{run * slab_sources, (run + together) * slab_sources};
      const Bounds<int64_t> safe = periodic ? own : Bounds<int64_t>{0, readable};
      const int64_t first_safe = safe.begin - program.least_offset,
                    last_safe = safe.end - program.end_offset;
      for (int64_t block = 0; block * length < outputs;) {
        const int64_t at = own.begin + origin + block * stride;
        const bool is_safe = first_safe <= at && at <= last_safe;
        if (is_safe && block + kTogether <= roomy && at + (kTogether - 1) * stride <= last_safe) {
          const int64_t in_reach = stride ? (last_safe - at) / stride + 1 : roomy;
          const int64_t count = std::min(roomy - block, in_reach), groups = count / kTogether;
          run_groups(from + at, to + block * length, groups, divide, lookahead);
          block += groups * kTogether;
          // It is quicker to do some blocks twice than the rest singly.
          if (const int64_t rest = count % kTogether; rest > 0) {
            const int64_t again = block + rest - kTogether;
            run_groups(from + own.begin + origin + again * stride, to + again * length, 1, divide,
                       lookahead);
            block += rest;
          }
          continue;
        }
        const auto read = [&](int64_t i) JAXGRAD_INLINE {
          return is_safe ? load(from + i) : within(source.load(i), own.begin - i, own.end - i);
        };
        run_block(read, at, to + block * length, outputs - block * length, divide);
        ++block;
      }
    }
  }

  // Blocks go four at a time, which share the loads of the program.
  template <typename From, typename To>
  [[gnu::noinline]] void run_groups(const From* from, To* to, int64_t groups,
                                    const Divisor<R> divide, Lookahead& given) const {
    const auto* const first_tap = program_.taps.data();
    const auto* const end = first_tap + program_.taps.size();
    const Shuffle<4>* const first_pick = program_.picks.data();
    const int64_t width = width_, stride = program_.block_sources, length = program_.block_outputs;
    Lookahead lookahead = given;
    for (; groups > 0; --groups, from += kTogether * stride, to += kTogether * length) {
      const Shuffle<4>* next_pick = first_pick;
      for (const auto* tap = first_tap; tap < end;) {
        lookahead.fetch(kTogether);
        V a = C::identity(), b = a, c = a, d = a;
        do {
          const From* row = from + tap->offset;
          V p = load(row), q = load(row + stride), r = load(row + 2 * stride),
            s = load(row + 3 * stride);
          for (int32_t left = tap->run; --left > 0;) {
            row += width;
            C::into(p, load(row));
            C::into(q, load(row + stride));
            C::into(r, load(row + 2 * stride));
            C::into(s, load(row + 3 * stride));
          }
          const Shuffle<4> pick = *next_pick++;
          C::into(a, C::through(pick, p));
          C::into(b, C::through(pick, q));
          C::into(c, C::through(pick, r));
          C::into(d, C::through(pick, s));
        } while (tap++->output == program_.kMore);
        To* const out = to + tap[-1].output;
        store(out, Op::finish(a, divide));
        store(out + length, Op::finish(b, divide));
        store(out + 2 * length, Op::finish(c, divide));
        store(out + 3 * length, Op::finish(d, divide));
      }
    }
    given = lookahead;
  }

  // One block, whose first source is `read(at)`. It writes no more than `room`.
  template <typename Read, typename To>
  JAXGRAD_INLINE void run_block(Read read, int64_t at, To* to, int64_t room,
                                const Divisor<R>& divide) const {
    const int64_t width = width_;
    const Shuffle<4>* pick = program_.picks.data();
    V sum = C::identity();
    for (const auto& [offset, run, output] : program_.taps) {
      V terms = read(at + offset);
      for (int64_t row = 1; row < run; ++row) C::into(terms, read(at + offset + row * width));
      C::into(sum, C::through(*pick++, terms));
      if (output == program_.kMore) continue;
      if (output < room) store(to + output, Op::finish(sum, divide), room - output);
      sum = C::identity();
    }
  }

  // Puts the identity in the lanes outside [begin, end).
  static V within(V v, int64_t begin, int64_t end) {
    const auto lane = [](int64_t i) {
      return static_cast<Bit<R>>(std::clamp<int64_t>(i, 0, kStep));
    };
    const auto inside = (lane_numbers<R>() >= lane(begin)) & (lane_numbers<R>() < lane(end));
    return inside ? v : C::identity();
  }

  const Ranges ranges_;
  const int64_t width_;
  const int64_t run_;  // If `by_runs` is used, the sources of each output.
  const Bounds<int64_t> interior_;
  const int64_t period_, advance_;  // No longer than the axis, whatever the stride.
  const bool flat_;  // Whether sliding ranges make rows long enough, however narrow they are.
  const LaneProgram<R> program_;
  const Shuffle<4> spread_;
  const NarrowRows<R, Op> narrow_;
  const Shuffle<4> replicate_;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
