// The exponential of a vector of floats, and what is made of it.
#pragma once

#include "xla_ffi/cpu/simd/arithmetic.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
// The exponential of anything below this is zero, since subnormal numbers are flushed.
inline constexpr float kLeastExponent = -88;

JAXGRAD_INLINE inline Floats splat(float value) { return value - Floats{}; }

// Where either is NaN, these give `b`.
JAXGRAD_INLINE inline Floats greater(Floats a, Floats b) { return a > b ? a : b; }
JAXGRAD_INLINE inline Floats lesser(Floats a, Floats b) { return a < b ? a : b; }

// Within 1.1 ulp. It is infinite from 88.38 on, a third of a unit early.
JAXGRAD_INLINE inline Floats exp(Floats x) {
  // x = n log 2 + r. Adding kRound leaves n in the low bits, with the bias of a float's exponent.
  constexpr float kRound = 0x1.8p23f + 127;
  x = lesser(splat(88.5f), greater(splat(kLeastExponent), x));
  const Floats biased = x * 1.44269504f + kRound, n = biased - kRound;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // The first product is exact.
  // A minimax fit on |r| <= log 2 / 2, with a relative error of 3.1e-9.
  Floats p = r * 1.38143206e-3f + 8.36885162e-3f;
  p = p * r + 4.16684002e-2f;
  p = p * r + 0.166665196f;
  p = p * r + 0.49999994f;
  p = p * r + 1;
  return (p * r + 1) * as<Floats>(as<Words>(biased) << 23);
}

JAXGRAD_INLINE inline Floats logistic(Floats x) { return 1 / (1 + exp(-x)); }

// Combines all lanes by `f`, in halves.
template <int kStep = kLanes<float> / 2, typename F>
JAXGRAD_INLINE inline float fold_lanes(Floats v, const F& f) {
  if constexpr (kStep == 0) {
    return v[0];
  } else {
    const Floats other = pick_lanes<float>(v, v, [](int lane) { return lane ^ kStep; });
    return fold_lanes<kStep / 2>(f(v, other), f);
  }
}

JAXGRAD_INLINE inline float sum_of_lanes(Floats v) {
  return fold_lanes(v, [](Floats a, Floats b) JAXGRAD_INLINE { return a + b; });
}
JAXGRAD_INLINE inline float greatest_lane(Floats v) {
  return fold_lanes(v, [](Floats a, Floats b) JAXGRAD_INLINE { return greater(a, b); });
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
