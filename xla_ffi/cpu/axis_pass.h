// Range sums along one axis of a dense array (slabs, rows, width).
#pragma once

#include "xla_ffi/cpu/lane_program.h"
#include "xla_ffi/cpu/sums.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// The part of the axis that a pass reads and writes. With several slabs, it is the whole axis.
struct Extent {
  int64_t slabs;
  Bounds<int64_t> sources, outputs;
};

template <typename R>
class AxisPass {
  using V = Vector<R>;
  static constexpr int64_t kStep = kLanes<R>;

 public:
  // The axis will be run `piece` outputs at a time, or as near to that as `alignment` allows, for
  // `slabs` slabs in all.
  AxisPass(const Ranges& ranges, int64_t width, int64_t piece, int64_t slabs)
      : ranges_(ranges),
        width_(width),
        program_(LaneProgram<R>::compile(ranges, width, piece, slabs)),
        narrow_(width),
        replicate_(sizeof(R), [&](int lane) { return lane % std::min(width, kStep); }) {}

  // A part of the axis must start at a multiple of this many outputs.
  int64_t alignment() const { return program_.periodic ? program_.block_outputs / width_ : 1; }

  // `readable` elements from `from` on may be read, of which the extent is the start.
  template <typename From, typename To>
  void run(const From* from, int64_t readable, To* to, const Extent& extent,
           Divisor<R> divide) const {
    if (program_.vectors > 0) return by_program(from, readable, to, extent, divide);
    if (NarrowRows<R>::suits(width_)) return by_narrow_rows(from, to, extent, divide);
    by_rows(from, readable, to, extent, divide);
  }

 private:
  template <typename From, typename To>
  [[gnu::noinline]] void by_rows(const From* from, int64_t readable, To* to, const Extent extent,
                                 const Divisor<R> divide) const {
    const Ranges ranges = ranges_;
    const int64_t width = width_, spill = ceil_div(width, kStep) * kStep - width;
    const From* const read_end = from + readable;
    const To* const write_end = to + extent.slabs * extent.outputs.size() * width;
    for (int64_t slab = 0; slab < extent.slabs; ++slab, from += extent.sources.size() * width) {
      for (int64_t j = extent.outputs.begin; j < extent.outputs.end; ++j, to += width) {
        const Bounds<int64_t> range = ranges.of(j);
        const int64_t rows = range.size();
        const From* const a = from + (range.begin - extent.sources.begin) * width;
        // The common counts run over the row's end in whole vectors, wherever there is room to.
        const auto whole_vectors = [&](auto sum) JAXGRAD_INLINE {
          for (int64_t i = 0; i < width; i += kStep) store(to + i, divide(sum(a + i) + 0));
        };
        if (!kTuned || rows < 1 || rows > 3 || read_end - a < rows * width + spill ||
            write_end - to < width + spill) {
          any_row(a, rows, to, divide);
        } else if (rows == 1) {
          whole_vectors([](const From* p) JAXGRAD_INLINE { return load(p); });
        } else if (rows == 2) {
          whole_vectors([=](const From* p) JAXGRAD_INLINE { return load(p) + load(p + width); });
        } else {
          whole_vectors([=](const From* p) JAXGRAD_INLINE {
            return load(p) + load(p + width) + load(p + 2 * width);
          });
        }
      }
    }
  }

  template <typename From, typename To>
  [[gnu::noinline]] void any_row(const From* first, int64_t rows, To* to,
                                 const Divisor<R> divide) const {
    const int64_t width = width_;
    sum_rows<From>(
        rows, width, [&](int64_t row) JAXGRAD_INLINE { return first + row * width; },
        [&](int64_t i, V sum) JAXGRAD_INLINE { store(to + i, divide(sum), width - i); });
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
        const V copies = replicate_(divide(sum));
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
                                    const Divisor<R> divide) const {
    const LaneProgram<R>& program = program_;
    const int64_t slab_sources = extent.sources.size() * width_,
                  slab_outputs = extent.outputs.size() * width_;
    const Source<From> source(from, readable);
    // A program of whole slabs runs through them all as one.
    const bool periodic = program.periodic;
    const int64_t runs = periodic ? extent.slabs : 1, together = periodic ? 1 : extent.slabs;
    const int64_t origin =
        periodic ? (ranges_.advance(extent.outputs.begin) - extent.sources.begin) * width_ : 0;
    for (int64_t run = 0; run < runs; ++run) {
      const Bounds<int64_t> own{run * slab_sources, (run + together) * slab_sources};
      run_blocks(from, source, own.begin + origin, own,
                 periodic ? own : Bounds<int64_t>{0, readable}, to + run * slab_outputs,
                 together * slab_outputs, divide);
    }
  }

  // Runs the program along `outputs` lanes, with its first block at source `at`. Sources outside
  // `own` count as zero. A block that loads only from within `safe` picks none of those.
  template <typename From, typename To>
  JAXGRAD_INLINE void run_blocks(const From* from, const Source<From>& source, int64_t at,
                                 Bounds<int64_t> own, Bounds<int64_t> safe, To* to, int64_t outputs,
                                 const Divisor<R>& divide) const {
    const auto* const taps = program_.taps.data();
    const auto* const offsets = program_.offsets.data();
    const int64_t depth = program_.depth, vectors = program_.vectors;
    const int64_t stride = program_.block_sources, length = program_.block_outputs;
    const int64_t first_safe = safe.begin - program_.least_offset,
                  last_safe = safe.end - program_.end_offset;

    for (int64_t done = 0; done < outputs;) {
      if (at >= first_safe && at + 3 * stride <= last_safe && done + 4 * length <= outputs) {
        // Four blocks share the loads of the program. Only blocks of one vector are stored in
        // rising order, and so may write past their ends.
        for (int64_t v = 0, t = 0; v < vectors; ++v) {
          V a{}, b{}, c{}, d{};
          for (const int64_t stop = t + depth; t < stop; ++t) {
            const Shuffle<4> pick = taps[t].pick;
            const From* first = from + (at + offsets[t].value);
            a += pick(load(first));
            b += pick(load(first + stride));
            c += pick(load(first + 2 * stride));
            d += pick(load(first + 3 * stride));
          }
          To* const out = to + done + v * kStep;
          const int64_t room = vectors == 1 ? outputs - done - 3 * length : length - v * kStep;
          store(out, divide(a), room);
          store(out + length, divide(b), room);
          store(out + 2 * length, divide(c), room);
          store(out + 3 * length, divide(d), room);
        }
        at += 4 * stride;
        done += 4 * length;
        continue;
      }
      const bool is_safe = at >= first_safe && at <= last_safe;
      for (int64_t v = 0, t = 0; v < vectors && done + v * kStep < outputs; ++v) {
        V sum{};
        for (const int64_t stop = t + depth; t < stop; ++t) {
          const int64_t first = at + offsets[t].value;
          sum += taps[t].pick(is_safe
                                  ? load(from + first)
                                  : within(source.load(first), own.begin - first, own.end - first));
        }
        store(to + done + v * kStep, divide(sum), outputs - done - v * kStep);
      }
      at += stride;
      done += length;
    }
  }

  // Zeroes the lanes outside [begin, end).
  static V within(V v, int64_t begin, int64_t end) {
    const auto lane = [](int64_t i) {
      return static_cast<Bit<R>>(std::clamp<int64_t>(i, 0, kStep));
    };
    return lane_numbers<R>() >= lane(begin) ? first_lanes<R>(v, lane(end)) : V{};
  }

  const Ranges ranges_;
  const int64_t width_;
  const LaneProgram<R> program_;
  const NarrowRows<R> narrow_;
  const Shuffle<4> replicate_;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
