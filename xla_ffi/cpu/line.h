// The products a * b along one line of steps.
#pragma once

#include "xla_ffi/cpu/arithmetic.h"
#include "xla_ffi/cpu/steps.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

enum class Product { kNone, kReal, kComplex };

// How b moves along a line. Loops are compiled for each.
enum class Motion { kStands, kStreams, kAny };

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
        source(factor.data, factor.axes.elements()),
        stride(factor.axes.stride[steps.axis]),
        advance(steps.blocks * stride),
        in_place(advance == steps.width()),
        spread(
            sizeof(R),
            [&](int lane) { return lane < steps.width() ? steps.offset(factor.axes, lane) : 0; }),
        signs(odd_signs<R>(factor.negate_odd)) {}

  // How many steps of a line of `blocks` can load a whole vector from within the line.
  int64_t whole_steps(int64_t blocks) const {
    if (stride == 0) return INT64_MAX;
    return blocks * stride < kLanes<T> ? 0 : (blocks * stride - kLanes<T>) / advance + 1;
  }

  const T* data;
  Source<T> source;
  int64_t stride, advance;  // From one block to the next, and from one step to the next.
  bool in_place;            // Whether it moves as the dense array does.
  Shuffle<4> spread;
  Bits<R> signs;
};

template <typename T, Product kProduct, Motion kMotion>
class Line {
  using R = Real<T>;
  using V = Vector<R>;
  using Reader = FactorReader<T>;

 public:
  Line() = default;
  JAXGRAD_INLINE Line(const Reader& b, int64_t a_offset, int64_t b_offset)
      : a_at_(a_offset), b_at_(b_offset) {
    if constexpr (kMotion == Motion::kStands && kProduct != Product::kNone) {
      fixed_ = flip_signs<R>(b.spread(b.source.load(b_offset)), b.signs);
    }
  }

  // One of the `whole_steps` of both factors, where `a` is in place.
  JAXGRAD_INLINE V whole(const Reader& a, const Reader& b, int64_t step) const {
    const V first = load(a.data + a_at_ + step * a.advance);
    if constexpr (kMotion == Motion::kStands) return times(a, first, fixed_);
    if constexpr (kMotion == Motion::kStreams)
      return times(a, first, signed_b(b, load(b.data + b_at_ + step * a.advance)));
    return times(a, first, signed_b(b, b.spread(load(b.data + b_at_ + step * b.advance))));
  }

  // Two `whole` steps of full width in bfloat16, encoded. Taking the even and the odd elements of
  // one load apart costs a third less than widening and narrowing them in order.
  static constexpr bool kHasPairs =
      kTuned && std::is_same_v<T, BFloat16> && kMotion != Motion::kAny;
  JAXGRAD_INLINE Words pair(const Reader& a, const Reader& b, int64_t step) const {
    constexpr uint32_t kUpper = 0xffff0000;
    const auto split = [&](const T* from) JAXGRAD_INLINE {
      const Words both = as<Words>(load_raw<kVectorBytes>(from + step * kLanes<T>));
      return std::pair{as<Floats>(both << 16), as<Floats>(both & kUpper)};
    };
    const auto [a_even, a_odd] = split(a.data + a_at_);
    const auto [b_even, b_odd] =
        kMotion == Motion::kStreams
            ? split(b.data + b_at_)
            : std::pair{pick_lanes<R>(fixed_, fixed_, [](int lane) { return 2 * lane; }),
                        pick_lanes<R>(fixed_, fixed_, [](int lane) { return 2 * lane + 1; })};
    return round_to_bfloat16(a_even * b_even) >> 16 | (round_to_bfloat16(a_odd * b_odd) & kUpper);
  }

  // Any step. Lanes past the end of the line are unspecified.
  JAXGRAD_INLINE V any(const Reader& a, const Reader& b, int64_t step) const {
    V first = a.source.load(a_at_ + step * a.advance);
    if constexpr (kMotion == Motion::kStands) return times(a, first, fixed_);
    const V second = b.source.load(b_at_ + step * b.advance);
    if constexpr (kMotion == Motion::kStreams) return times(a, first, signed_b(b, second));
    return times(a, a.spread(first), signed_b(b, b.spread(second)));
  }

  // Of several steps in a row, whether the `nth` may be the first to reach some cache line.
  static constexpr bool starts_cache_line(int nth) {
    return nth * kStoredBytes<T> % kCacheLineBytes == 0;
  }

  // Asks for what `whole` would read `a_ahead` and `b_ahead` elements on.
  JAXGRAD_INLINE void prefetch(const Reader& a, const Reader& b, int64_t step, int64_t a_ahead,
                               int64_t b_ahead) const {
    prefetch_at(a.data, a_at_ + step * a.advance + a_ahead);
    if constexpr (kMotion == Motion::kStreams)
      prefetch_at(b.data, b_at_ + step * a.advance + b_ahead);
  }

 private:
  // A real product keeps its signs in b, and takes kAny if b moves and has some.
  JAXGRAD_INLINE static V signed_b(const Reader& b, V v) {
    return kProduct == Product::kReal && kMotion == Motion::kStreams ? v
                                                                     : flip_signs<R>(v, b.signs);
  }

  JAXGRAD_INLINE static V times(const Reader& a, V first, V second) {
    if constexpr (kProduct == Product::kComplex)
      return complex_product<R>(flip_signs<R>(first, a.signs), second);
    return kProduct == Product::kReal ? first * second : first;
  }

  int64_t a_at_, b_at_;
  V fixed_;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
