// Arithmetic on vectors of float or double that goes beyond the built-in operators.
#pragma once

#include <cmath>
#include <utility>

#include "xla_ffi/cpu/convert.h"
#include "xla_ffi/cpu/shuffle.h"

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

// Lane i of the result is lane `(i & And) ^ Xor`.
template <typename R, int And, int Xor>
inline Vector<R> within_pairs(Vector<R> v) {
  return [v]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(v, v, ((I & And) ^ Xor)...);
#else
    return __builtin_shuffle(v, Bits<R>{((I & And) ^ Xor)...});
#endif
  }(std::make_integer_sequence<int, kLanes<R>>());
}

// The products of complex numbers held as pairs of lanes.
template <typename R>
inline Vector<R> complex_product(Vector<R> a, Vector<R> b) {
  const Vector<R> b_real = within_pairs<R, ~1, 0>(b), b_imag = within_pairs<R, ~1, 1>(b);
  return a * b_real - within_pairs<R, ~0, 1>(a) * flip_signs<R>(b_imag, odd_signs<R>(true));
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
      const auto halves = as<HalfPair>(v);
      for (int i = 0; i < 2; ++i) parts_[i] += widen(halves.half[i]);
    }
  }

  Vector<R> rounded() const {
    if constexpr (sizeof(R) == 8) {
      return parts_[0];
    } else {
      return as<Vector<R>>(HalfPair{
          {__builtin_convertvector(parts_[0], Half), __builtin_convertvector(parts_[1], Half)}});
    }
  }

 private:
  using Half = Vector<float, kVectorBytes / 2>;
  struct HalfPair {
    Half half[2];
  };

  // GCC 12 converts a quarter at a time.
  static Vector<double> widen(Half half) {
#if defined(__AVX512BW__)
    return _mm512_maskz_cvtps_pd(0xff, half);
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(half);
#else
    return __builtin_convertvector(half, Vector<double>);
#endif
  }

  Vector<double> parts_[sizeof(R) == 8 ? 1 : 2];
};

// Divides by a constant, by multiplying where that gives the same bits.
template <typename R>
class Divisor {
 public:
  explicit Divisor(double divisor = 1) {
    int exponent;
    exact_ = std::abs(std::frexp(divisor, &exponent)) == 0.5;
    by_ = static_cast<R>(exact_ ? 1 / divisor : divisor);
  }
  Vector<R> operator()(Vector<R> v) const { return exact_ ? v * by_ : v / by_; }

 private:
  bool exact_;
  R by_;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
