// One term, result = the sum of a * b over the axes where the result stands still, computed box by
// box. Reduce has no b, and multiply has no sum.
#pragma once

#include "xla_ffi/cpu/boxes.h"
#include "xla_ffi/cpu/sums.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

enum class Product { kNone, kReal, kComplex };

struct Factor {
  const void* data;
  Axes axes;
  bool negate_odd;  // Whether to turn over the signs of each step's odd lanes.
};

// A factor as the steps see it.
template <typename T>
struct FactorReader {
  using R = Real<T>;

  FactorReader(const Factor& factor, const Steps& steps)
      : data(static_cast<const T*>(factor.data)),
        source(factor.data, size_of(factor.axes)),
        advance(steps.blocks * factor.axes.stride[steps.axis]),
        in_place(steps.offset(factor.axes, steps.width() - 1) == steps.width() - 1),
        spread(
            sizeof(R),
            [&](int lane) { return lane < steps.width() ? steps.offset(factor.axes, lane) : 0; }),
        signs(odd_signs<R>(factor.negate_odd)) {}

  // Whether steps are whole vectors that follow each other in memory.
  bool is_stream() const { return advance == kLanes<T>; }

  JAXGRAD_INLINE Vector<R> read(int64_t offset) const {
    const Vector<R> v = source.load(offset);
    return in_place ? v : spread(v);
  }

  const T* data;
  Source<T> source;
  int64_t advance;  // From one step to the next.
  bool in_place;    // Whether it needs no shuffle.
  Shuffle<4> spread;
  Bits<R> signs;
};

template <typename T, Product kProduct>
class Term {
  using R = Real<T>;
  using V = Vector<R>;
  using Reader = FactorReader<T>;
  static constexpr int64_t kStep = kLanes<T>;
  enum { kA, kB, kResult };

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
        fold_(steps, axes),
        result_(static_cast<T*>(result)),
        partials_(partials),
        size_(size_of(axes)),
        divisor_(divisor),
        divides_(divisor != 1),
        negates_(a.negate_odd || b.negate_odd) {
    for (int i = 0; i < axes.rank; ++i) sums_ |= axes.stride[i] == 0;
  }

  void run(const Box& box) const {
    // The result's own axes, and those that it sums.
    Odometer<3> kept;
    Odometer<2> summed;
    for (int i = steps_.axis + 1; i < axes_.rank; ++i) {
      if (axes_.stride[i]) {
        kept.add(box.size[i], {a_axes_.stride[i], b_axes_.stride[i], axes_.stride[i]});
      } else {
        summed.add(box.size[i], {a_axes_.stride[i], b_axes_.stride[i]});
      }
    }
    kept.offset[kA] = boxes_.offset(a_axes_, box);
    kept.offset[kB] = boxes_.offset(b_axes_, box);
    kept.offset[kResult] =
        boxes_.offset(axes_, box) + (partials_ ? boxes_.partial_of(axes_, box) * size_ : 0);

    const int64_t blocks = box.size[steps_.axis];
    if constexpr (kProduct != Product::kNone) {
      if (!sums_) return visit_b([&](auto b) { multiply<b>(kept, blocks); });
    }
    if (axes_.stride[steps_.axis])
      return visit_b([&](auto b) { sum_columns<b>(kept, summed, blocks); });
    visit_b([&](auto b) { sum_lines<b>(kept, summed, blocks); });
  }

  // Adds up the partial sums of the result's elements [begin, end).
  void finish(int64_t begin, int64_t end) const {
    sum_rows<R>(
        boxes_.partials(axes_), end - begin,
        [&](int64_t row) { return partials_ + row * size_ + begin; },
        [&](int64_t i, V sum) { store(result_ + begin + i, divided(sum), end - begin - i); });
  }

 private:
  // Loops are compiled for each way that b can move along a line beside an `a` that streams, and
  // once more for everything else.
  enum Motion { kStreams, kStands, kAny };

  template <typename F>
  void visit_b(F f) const {
    if constexpr (kTuned) {
      const bool plain = a_.is_stream() && (kProduct == Product::kComplex || !negates_);
      if (plain && (kProduct == Product::kNone || b_.advance == 0))
        return f(std::integral_constant<Motion, kStands>{});
      if constexpr (kProduct != Product::kNone) {
        if (plain && b_.is_stream()) return f(std::integral_constant<Motion, kStreams>{});
      }
    }
    f(std::integral_constant<Motion, kAny>{});
  }

  // The products along one line.
  template <Motion kMotion>
  class Line {
   public:
    Line() = default;
    JAXGRAD_INLINE Line(const Reader& b, int64_t a_offset, int64_t b_offset)
        : a_at_(a_offset), b_at_(b_offset) {
      if constexpr (kMotion == kStands && kProduct != Product::kNone) fixed_ = b.read(b_offset);
    }

    // A step that lies wholly in the line.
    JAXGRAD_INLINE V whole(const Reader& a, const Reader& b, int64_t step) const {
      if constexpr (kMotion == kAny) return any(a, b, step);
      const V first = load(a.data + a_at_ + step * kStep);
      return times(a, b, first, kMotion == kStands ? fixed_ : load(b.data + b_at_ + step * kStep));
    }

    // Lanes past the end of the line are unspecified.
    JAXGRAD_INLINE V any(const Reader& a, const Reader& b, int64_t step) const {
      const V first = a.read(a_at_ + step * a.advance);
      if constexpr (kProduct == Product::kNone) return first;
      return times(a, b, first, kMotion == kStands ? fixed_ : b.read(b_at_ + step * b.advance));
    }

   private:
    JAXGRAD_INLINE static V times(const Reader& a, const Reader& b, V first, V second) {
      if constexpr (kProduct == Product::kNone) return first;
      if constexpr (kProduct == Product::kComplex) {
        return complex_product<R>(flip_signs<R>(first, a.signs), flip_signs<R>(second, b.signs));
      }
      return kMotion == kAny ? flip_signs<R>(first, a.signs) * second : first * second;
    }

    int64_t a_at_, b_at_;
    V fixed_;
  };

  V divided(V sum) const { return divides_ ? divisor_(sum) : sum; }

  // Folds a step's sums, and stores as many as there is `room` for.
  JAXGRAD_INLINE void emit(int64_t offset, V sums, int64_t room) const {
    if (partials_) return store(partials_ + offset, fold_(sums), room);
    store(result_ + offset, divided(fold_(sums)), room);
  }

  template <Motion kMotion>
  void multiply(Odometer<3>& lines, int64_t blocks) const {
    const Reader a = a_, b = b_;
    const int64_t width = kMotion == kAny ? steps_.width() : kStep, length = blocks * steps_.block,
                  whole = length / width;
    T* const result = result_;
    for (int64_t n = lines.count(); n > 0; --n, lines.next()) {
      const Line<kMotion> line(b, lines.offset[kA], lines.offset[kB]);
      T* const to = result + lines.offset[kResult];
      for (int64_t s = 0; s < whole; ++s) {
        store(to + s * width, line.whole(a, b, s), kMotion == kAny ? length - s * width : kStep);
      }
      if (whole * width < length)
        store(to + whole * width, line.any(a, b, whole), length - whole * width);
    }
  }

  // The result moves along the line, so each step has a sum of its own.
  template <Motion kMotion>
  void sum_columns(Odometer<3>& kept, Odometer<2>& summed, int64_t blocks) const {
    constexpr int64_t kGroup = kProduct == Product::kNone ? 8 : 4;  // Eight streams either way.
    const Reader a = a_, b = b_;
    const int64_t whole = blocks / steps_.blocks, steps = ceil_div(blocks, steps_.blocks);
    const int64_t advance = steps_.blocks * axes_.stride[steps_.axis],
                  length = blocks * axes_.stride[steps_.axis];

    const auto add_group = [&](int64_t, int64_t count, int64_t begin, int64_t end,
                               auto use) JAXGRAD_INLINE {
      Line<kMotion> lines[kGroup];
      for (int64_t i = 0; i < count; ++i, summed.next()) {
        lines[i] = {b, kept.offset[kA] + summed.offset[kA], kept.offset[kB] + summed.offset[kB]};
      }
      int64_t s = begin;
      for (const int64_t stop = std::min(end, whole); s + 2 <= stop; s += 2) {
        V first{}, second{};
        for (int64_t i = 0; i < count; ++i) {
          first += lines[i].whole(a, b, s);
          second += lines[i].whole(a, b, s + 1);
        }
        use(s, first);
        use(s + 1, second);
      }
      for (; s < end; ++s) {
        V sum{};
        for (int64_t i = 0; i < count; ++i) sum += lines[i].any(a, b, s);
        use(s, sum);
      }
    };
    for (int64_t n = kept.count(); n > 0; --n, kept.next()) {
      const int64_t offset = kept.offset[kResult];
      sum_across<R>(summed.count(), kGroup, steps, add_group,
                    [&](int64_t s, V sums)
                        JAXGRAD_INLINE { emit(offset + s * advance, sums, length - s * advance); });
    }
  }

  // The result stands still along the line, so all its steps share one sum.
  template <Motion kMotion>
  void sum_lines(Odometer<3>& kept, Odometer<2>& summed, int64_t blocks) const {
    const Reader a = a_, b = b_;
    const int64_t whole = blocks / steps_.blocks, rest = blocks % steps_.blocks * steps_.block;
    const int64_t length = steps_.offset(axes_, steps_.block - 1) + 1, lines = summed.count();
    for (int64_t n = kept.count(); n > 0; --n, kept.next()) {
      V sum{};
      Total<R> total{};
      for (int64_t i = 0; i < lines; ++i, summed.next()) {
        const Line<kMotion> line(b, kept.offset[kA] + summed.offset[kA],
                                 kept.offset[kB] + summed.offset[kB]);
        sum = sum_along<R>(whole, [&](int64_t s) JAXGRAD_INLINE { return line.whole(a, b, s); });
        if (rest) sum += first_lanes<R>(line.any(a, b, whole), rest);
        if (lines > 1) total.add(sum);
      }
      if (lines > 1) sum = total.rounded();
      emit(kept.offset[kResult], sum, length);
    }
  }

  const Boxes& boxes_;
  const Steps steps_;
  const Axes &a_axes_, &b_axes_, &axes_;
  const Reader a_, b_;
  const Fold<R> fold_;
  T* const result_;
  R* const partials_;
  const int64_t size_;
  const Divisor<R> divisor_;
  const bool divides_, negates_;
  bool sums_ = false;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
