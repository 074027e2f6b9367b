// Products with no sum: multiply itself, and the gradient of an operand that was not broadcast.
#pragma once

#include <optional>

#include "xla_ffi/cpu/loops/terms/cycle.h"
#include "xla_ffi/cpu/loops/terms/line.h"
#include "xla_ffi/cpu/simd/stores.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

template <typename T, Product kProduct>
class Products {
  using Reader = FactorReader<T>;
  static constexpr int64_t kItem = sizeof(T), kAhead = kPrefetchBytes / kItem;
  static constexpr int64_t kCacheLine = kCacheLineBytes / kItem;
  // Aligning the stores of a shorter line would take longer than it saves.
  static constexpr int64_t kLongLine = 8 * kLanes<T>;
  static constexpr int64_t kJoined = (4 << 10) / kItem;

 public:
  Products(const Steps& steps, const Reader& a, const Reader& b, const Axes& b_axes,
           const Axes& axes, T* result, int64_t traffic)
      : steps_(steps),
        a_(a),
        b_(b),
        result_(result),
        past_caches_(bypasses(axes.elements() * kItem, traffic)),
        whole_vectors_(
            in_whole_stores(result, axes.size[steps.axis] * steps.block * kItem, kVectorBytes)) {
    const bool stands_in_vectors = b.advance == 0 && steps.width() == kLanes<T>;
    if (kTuned && a.in_place && !b.in_place && !stands_in_vectors) cycle_.emplace(steps, b_axes);
  }

  // `lines` of `blocks` each, with offsets for a, b and the result. `ahead` is for prefetches.
  template <Motion kMotion>
  void run(Odometer<3>& lines, int64_t blocks, Offsets<2> ahead) const {
    using L = Line<T, kProduct, kMotion>;
    const int64_t length = blocks * steps_.block;
    if constexpr (kTuned) {
      if (cycle_ && cycle_->suits && blocks >= cycle_->blocks) {
        return visit_bypass(whole_vectors_ && bypasses_from(lines.offset[kResult], length),
                            [&](auto past) { by_cycles<past, L::kStands>(lines, blocks); });
      }
      if constexpr (kMotion == Motion::kStreams) {
        if (const int64_t joined = lines_to_join(lines, length); joined > 1)
          return by_joined_lines<L>(lines, length, joined);
      }
      if constexpr (kMotion != Motion::kAny) {
        if (!cycle_ && length >= L::kStoreLanes)
          return in_vectors<L>(lines, length, b_, ahead, whole_vectors_);
      }
    }
    by_steps<L>(lines, length);
  }

 private:
  enum { kA, kB, kResult };

  // A box may start or end within a vector.
  bool bypasses_from(int64_t first, int64_t length) const {
    return past_caches_ && in_whole_stores(result_ + first, length * kItem, kVectorBytes);
  }

  template <typename L>
  void in_vectors(Odometer<3>& lines, int64_t length, const Reader& b, Offsets<2> ahead,
                  bool whole_vectors) const {
    if (!past_caches_ && length < kLongLine) return short_lines<L>(lines, length, b, ahead);
    visit_bypass(whole_vectors && bypasses_from(lines.offset[kResult], length),
                 [&](auto past) { by_vectors<L, past>(lines, length, b, ahead); });
  }

  // Short lines that lie end to end and share their `b` make one long line, beside copies of that.
  // This many are whole cache lines, if there are enough to repay the copying.
  static int64_t lines_to_join(const Odometer<3>& lines, int64_t length) {
    if (lines.stride() != Offsets<3>{length, 0, length} || 4 * length > kJoined) return 1;
    const int64_t most = std::min(kJoined / length, lines.inner_count() / 4),
                  unit = kCacheLine / std::gcd(length, kCacheLine);
    return 2 * most * length < kLongLine ? 1 : most < unit ? most : most / unit * unit;
  }

  template <typename L>
  [[gnu::noinline]] void by_joined_lines(const Odometer<3>& lines, int64_t length,
                                         int64_t joined) const {
    alignas(kCacheLineBytes) T copies[kJoined];
    Reader b = b_;
    b.data = copies;
    const int64_t total = lines.inner_count() * length, line = joined * length;
    Odometer<3> groups = lines.outer();
    for (int64_t left = groups.count(); left > 0; --left, groups.next()) {
      const auto [a_at, b_at, first] = groups.offset;
      std::memcpy(copies, b_.data + b_at, length * kItem);
      for (int64_t done = length; done < line; done *= 2)
        std::memcpy(copies + done, copies, std::min(done, line - done) * kItem);
      // The rest overlaps what is before it, if it is under a vector.
      const int64_t rest = total % line, last = rest < L::kStoreLanes ? 2 * rest : rest;
      Odometer<3> whole, tail;
      whole.add(total / line, {line, 0, line});
      whole.offset = {a_at, 0, first};
      tail.offset = {a_at + total - last, 0, first + total - last};
      in_vectors<L>(whole, line, b, {kAhead, 0}, true);
      if (rest > 0) in_vectors<L>(tail, last, b, {kAhead, 0}, true);
    }
  }

  // Calls `write(to, begin, end)` for pieces of a line of `length` units, each of `unit` elements.
  // None is shorter than `least`.
  template <typename Write>
  JAXGRAD_INLINE static void in_pieces(Staging& staging, T* to, int64_t length, int64_t unit,
                                       int64_t least, Write write) {
    for (int64_t begin = 0, end; begin < length; begin = end) {
      end = staging.used() && length - begin >= 2 * least ? begin + least : length;
      write(staging.open(to + begin * unit), begin, end);
      staging.close((end - begin) * unit * kItem);
    }
  }

  // A line's last vector overlaps the one before, so nothing is read or written past its end.
  template <typename L>
  [[gnu::noinline]] void short_lines(Odometer<3>& lines, int64_t length, const Reader& given,
                                     Offsets<2> ahead) const {
    const Reader a = a_, b = given;
    T* const result = result_;
    const int64_t last = length - L::kStoreLanes;
    lines.for_each([&](const Offsets<3>& at) JAXGRAD_INLINE {
      const L line(a, b, at[kA], at[kB]);
      T* const to = result + at[kResult];
#pragma GCC unroll 8
      for (int i = 0; i < kLongLine; i += L::kStoreLanes) {
        if (i % kCacheLine == 0) line.prefetch(i, ahead), prefetch_result(to, i);
        if (i >= last) break;
        store_raw(to + i, line.encoded_at(a, b, i));
      }
      store_raw(to + last, line.encoded_at(a, b, last));
    });
  }

  // The same, with stores that are aligned or go past the caches.
  template <typename L, bool kBypass>
  [[gnu::noinline]] void by_vectors(Odometer<3>& lines, int64_t length, const Reader& given,
                                    Offsets<2> ahead) const {
    constexpr int64_t kStep = L::kStoreLanes;
    const Reader a = a_, b = given;
    T* const result = result_;
    Staging::Buffer buffer;
    Staging staging(buffer, !kBypass && past_caches_);
    // A vector must start where a standing block or a complex number does. Those are a power of
    // two long.
    const bool in_pairs = kProduct == Product::kComplex || b.signs[1] != 0;
    const int64_t unit = std::max<int64_t>(L::kStreams ? 1 : steps_.block, 1 + in_pairs);
    const bool aligns =
        !kBypass && !staging.used() && bytes_to_align(result, kStep * kItem) % (unit * kItem) == 0;
    lines.for_each([&](const Offsets<3>& at) JAXGRAD_INLINE {
      const L line(a, b, at[kA], at[kB]);
      const auto write = [&](T* to, int64_t begin, int64_t end) JAXGRAD_INLINE {
        const auto put = [&](int64_t i) JAXGRAD_INLINE {
          store_whole<kBypass>(to + (i - begin), line.encoded_at(a, b, i));
        };
        int64_t i = begin;
        if (aligns) {
          put(i);
          i += kStep - reinterpret_cast<uintptr_t>(to) / kItem % kStep;
        }
        for (; i + kCacheLine <= end; i += kCacheLine) {
          line.prefetch(i, ahead);
          if (!kBypass) prefetch_result(to, i - begin);
#pragma GCC unroll 8
          for (int j = 0; j < kCacheLine; j += kStep) put(i + j);
        }
        if (i == end) return;
        line.prefetch(i, ahead);
        if (!kBypass) prefetch_result(to, i - begin);
        for (; i < end - kStep; i += kStep) put(i);
        put(end - kStep);
      };
      in_pieces(staging, result + at[kResult], length, 1, Staging::kPieceBytes / kItem, write);
    });
    staging.finish();
  }

  // A line's last cycle overlaps the one before.
  template <bool kBypass, bool kStands>
  [[gnu::noinline]] void by_cycles(Odometer<3>& lines, int64_t blocks) const {
    using C = Cycle<T, kProduct>;
    const Reader a = a_, b = b_;
    const C& pattern = *cycle_;
    const int64_t block = steps_.block, cycle = pattern.blocks, vectors = pattern.vectors;
    const int64_t piece = Staging::kPieceBytes / (cycle * block * kItem) * cycle;
    T* const result = result_;
    Staging::Buffer buffer;
    Staging staging(buffer, !kBypass && past_caches_ && piece > 0);
    lines.for_each([&](const Offsets<3>& at) JAXGRAD_INLINE {
      // A `b` that stands is lined up once.
      typename C::Factors held[kLanes<T>];
      if (kStands)
        pattern.for_each(b, at[kB], [&](int64_t i, auto v) JAXGRAD_INLINE { held[i] = v; });
      const auto put_cycle = [&](T* to, const T* from, int64_t b_at) JAXGRAD_INLINE {
        const auto put = [&](int64_t i, auto factors) JAXGRAD_INLINE {
          prefetch_at(from, kAhead, i * C::kStep);
          if (!kBypass) prefetch_result(to, i * C::kStep);
          store_whole<kBypass>(to + i * C::kStep, C::times(a, from + i * C::kStep, factors));
        };
        if constexpr (kStands) {
          for (int64_t i = 0; i < vectors; ++i) put(i, held[i]);
        } else {
          prefetch_at(b.data, kAhead, b_at);
          pattern.for_each(b, b_at, put);
        }
      };
      const auto write = [&](T* to, int64_t begin, int64_t end) JAXGRAD_INLINE {
        const T* from = a.data + at[kA] + begin * block;
        int64_t b_at = at[kB] + begin * b.stride, left = end - begin;
        for (; left >= cycle; left -= cycle) {
          put_cycle(to, from, b_at);
          to += cycle * block, from += cycle * block, b_at += cycle * b.stride;
        }
        if (const int64_t back = cycle - left; left > 0)
          put_cycle(to - back * block, from - back * block, b_at - back * b.stride);
      };
      in_pieces(staging, result + at[kResult], blocks, block, piece, write);
    });
    staging.finish();
  }

  template <typename L>
  [[gnu::noinline]] void by_steps(Odometer<3>& lines, int64_t length) const {
    const Reader a = a_, b = b_;
    const int64_t width = steps_.width();
    T* const result = result_;
    lines.for_each([&](const Offsets<3>& at) JAXGRAD_INLINE {
      const L line(a, b, at[kA], at[kB]);
      for (int64_t s = 0, done = 0; done < length; ++s, done += width)
        store(result + at[kResult] + done, line.any(a, b, s), length - done);
    });
  }

  const Steps& steps_;
  const Reader &a_, &b_;
  T* const result_;
  const bool past_caches_, whole_vectors_;
  std::optional<Cycle<T, kProduct>> cycle_;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
