// Arithmetic on vectors of float or double that goes beyond the built-in operators.
#pragma once

#include <cmath>
#include <limits>
#include <utility>

#include "xla_ffi/cpu/simd/convert.h"
#include "xla_ffi/cpu/simd/shuffle.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

template <typename R>
using Bit = std::conditional_t<sizeof(R) == 8, int64_t, int32_t>;
template <typename R>
using Bits = Vector<Bit<R>>;

template <typename R>
inline Bits<R> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Bits<R>{I...};
  }(std::make_integer_sequence<int, kLanes<R>>());
}

// Zeroes all but the first `lanes`, which must be small.
template <typename R>
inline Vector<R> first_lanes(Vector<R> v, int64_t lanes) {
  return lane_numbers<R>() < static_cast<Bit<R>>(lanes) ? v : Vector<R>{};
}

// `a > b ? a : b`, where neither is a NaN. Beside another use of that test, GCC would blend.
template <typename R>
JAXGRAD_INLINE inline Vector<R> greater(Vector<R> a, Vector<R> b) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  if constexpr (sizeof(R) == 4) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

// The sign bits of the odd lanes, which hold imaginary parts, or nothing.
template <typename R>
inline Bits<R> odd_signs(bool wanted) {
  return (lane_numbers<R>() & static_cast<Bit<R>>(wanted)) != 0 ? as<Bits<R>>(-Vector<R>{})
                                                                : Bits<R>{};
}

template <typename R>
inline Vector<R> flip_signs(Vector<R> v, Bits<R> signs) {
  return as<Vector<R>>(as<Bits<R>>(v) ^ signs);
}

// Lane i of the result is lane `From{}(i)` of `a` followed by `b`.
template <typename R, typename From>
inline Vector<R> pick_lanes(Vector<R> a, Vector<R> b, From) {
  return [=]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, From{}(I)...);
#else
    return __builtin_shuffle(a, b, Bits<R>{From{}(I)...});
#endif
  }(std::make_integer_sequence<int, kLanes<R>>());
}

// Adds neighbouring pieces of `kPiece` lanes: first those of `a` and then those of `b`, within each
// group of `kGroup` lanes.
template <typename R, int kPiece, int kGroup>
JAXGRAD_INLINE inline Vector<R> add_neighbours(Vector<R> a, Vector<R> b) {
  const auto addends = [&]<int kOdd>(std::integral_constant<int, kOdd>) JAXGRAD_INLINE {
    return pick_lanes<R>(a, b, [](int lane) {
      const int place = lane % kGroup, from = (place / kPiece * 2 + kOdd) * kPiece + lane % kPiece;
      return from / kGroup * kLanes<R> + lane - place + from % kGroup;
    });
  };
  return addends(std::integral_constant<int, 0>{}) + addends(std::integral_constant<int, 1>{});
}

// Shuffles are cheapest within groups of so many lanes.
template <typename R>
inline constexpr int kNearLanes = 16 / sizeof(R);

// Lane i of the result is the sum of the lanes of `vectors[i]`.
template <typename R, int kCount = kLanes<R>>
JAXGRAD_INLINE inline Vector<R> sums_of_lanes(const Vector<R>* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    constexpr bool kNear = kCount <= kNearLanes<R>;
    return add_neighbours<R, kNear ? 1 : kNearLanes<R>, kNear ? kNearLanes<R> : kLanes<R>>(
        sums_of_lanes<R, kCount / 2>(vectors), sums_of_lanes<R, kCount / 2>(vectors + kCount / 2));
  }
}

// Lane i of the result is `from[2 * i] + from[2 * i + 1]`.
template <typename T>
JAXGRAD_INLINE inline Reals<T> sums_of_pairs(const T* from) {
  using R = Real<T>;
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto [even, odd] = load_even_and_odd(from);
    return even + odd;
  } else {
    const auto mixed =
        as<Vector<double>>(add_neighbours<R, 1, kNearLanes<R>>(load(from), load(from + kLanes<T>)));
    return as<Vector<R>>(pick_lanes<double>(mixed, mixed, [](int lane) {
      return 2 * lane % kLanes<double> + 2 * lane / kLanes<double>;
    }));
  }
}

// Lane i of the result is the sum of run i of `kRun` lanes, in the vectors `next()` gives in turn.
template <typename R, int kRun, typename Next>
JAXGRAD_INLINE inline Vector<R> sums_of_runs(Next& next) {
  if constexpr (kRun == 1) {
    return next();
  } else {
    const Vector<R> first = sums_of_runs<R, kRun / 2>(next);
    return add_neighbours<R, 1, kLanes<R>>(first, sums_of_runs<R, kRun / 2>(next));
  }
}

// The products of complex numbers held as pairs of lanes.
template <typename R>
inline Vector<R> complex_product(Vector<R> a, Vector<R> b) {
  const Vector<R> b_real = pick_lanes<R>(b, b, [](int lane) { return lane & ~1; });
  const Vector<R> b_imag = pick_lanes<R>(b, b, [](int lane) { return lane | 1; });
  const Vector<R> swapped = pick_lanes<R>(a, a, [](int lane) { return lane ^ 1; });
  return a * b_real - swapped * flip_signs<R>(b_imag, odd_signs<R>(true));
}

// A vector of running sums in double. Long sums add short blocks of terms to one of these, so that
// their error does not grow with their length.
template <typename R>
class Total {
 public:
  void add(Vector<R> v) {
    if constexpr (sizeof(R) == 8) {
      parts_[0] += v;
    } else {
#if defined(__AVX512BW__)
      // By hand, since GCC 12 would convert a quarter at a time, through memory.
      parts_[0] += _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, v, 0));
      parts_[1] += _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, v, 1));
#elif defined(__AVX2__)
      parts_[0] += _mm256_cvtps_pd(_mm256_castps256_ps128(v));
      parts_[1] += _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1));
#else
      parts_[0] += Vector<double>{v[0], v[1]};
      parts_[1] += Vector<double>{v[2], v[3]};
#endif
    }
  }

  Vector<R> rounded() const {
    if constexpr (sizeof(R) == 8) {
      return parts_[0];
    } else {
      using Half = Vector<float, kVectorBytes / 2>;
      const Half low = __builtin_convertvector(parts_[0], Half),
                 high = __builtin_convertvector(parts_[1], Half);
#if defined(__AVX512BW__)
      return _mm512_maskz_insertf32x8(0xffff, _mm512_maskz_broadcast_f32x8(0xffff, low), high, 1);
#elif defined(__AVX2__)
      return _mm256_set_m128(high, low);
#else
      return Vector<float>{low[0], low[1], high[0], high[1]};
#endif
    }
  }

 private:
  Vector<double> parts_[sizeof(R) == 8 ? 1 : 2];
};

// Divides by an integer. A product with its reciprocal can be off by a rounding, so that the mean
// of equal numbers is not quite that number, and a division is ten times as slow. With the
// reciprocal in two parts, the quotient by anything under 2^20 is rounded correctly (Brisebarre,
// Muller and Raina, 2004), unless it is so near underflow that the smaller product is flushed.
template <typename R>
class Divisor {
  using V = Vector<R>;

 public:
  Divisor() = default;
  explicit Divisor(double divisor)
      : needed_(true), divisor_(static_cast<R>(divisor)), high_(1 / divisor_) {
    // Both parts have one sign and neither is zero, or an infinity would give NaN.
    if (std::fma(high_, divisor_, R{-1}) > 0) high_ = std::nextafter(high_, R{0});
    const R rest = std::fma(-high_, divisor_, R{1});
    low_ = (rest > 0 ? rest : kNegligible) / divisor_;
  }

  // If not, it divides by 1 in a step that is not a sum's last, and a loop may leave it out.
  bool needed() const { return needed_; }

  // A sum of negative zeros gives +0, as it does in XLA, whose sums start from that.
  JAXGRAD_INLINE V operator()(V v) const {
#if defined(__AVX512BW__)
    if constexpr (sizeof(R) == 4) return _mm512_fmadd_ps(v, all(high_), v * low_ + 0);
    if constexpr (sizeof(R) == 8) return _mm512_fmadd_pd(v, all(high_), v * low_ + 0);
#elif defined(__AVX2__)
    if constexpr (sizeof(R) == 4) return _mm256_fmadd_ps(v, all(high_), v * low_ + 0);
    if constexpr (sizeof(R) == 8) return _mm256_fmadd_pd(v, all(high_), v * low_ + 0);
#elif defined(__aarch64__)
    if constexpr (sizeof(R) == 4) return vfmaq_f32(v * low_ + 0, v, all(high_));
    if constexpr (sizeof(R) == 8) return vfmaq_f64(v * low_ + 0, v, all(high_));
#else
    return (v + 0) / divisor_;
#endif
  }

 private:
  static constexpr R kNegligible = std::numeric_limits<R>::epsilon() / 8;  // Rounded away.
  JAXGRAD_INLINE static V all(R value) { return value - V{}; }

  bool needed_ = false;
  R divisor_ = 1, high_ = 1, low_ = kNegligible;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
