// Turns a square of vectors about its diagonal, in registers.
#pragma once

#include "xla_ffi/cpu/simd/arithmetic.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// Transposes pieces of `kPiece` lanes within groups of `kGroup`, by rounds of perfect shuffles.
template <typename R, int kPiece, int kGroup>
JAXGRAD_INLINE inline void transpose_pieces(Vector<R> (&rows)[kLanes<R>]) {
  constexpr unsigned kSide = kGroup / kPiece;
  unrolled<std::countr_zero(kSide)>([&](auto) JAXGRAD_INLINE {
    Vector<R> next[kLanes<R>];
    unrolled<kLanes<R>>([&]<int kRow>(std::integral_constant<int, kRow>) JAXGRAD_INLINE {
      constexpr int kPlace = kRow % kGroup / kPiece, kFrom = kRow + (kPlace / 2 - kPlace) * kPiece;
      next[kRow] = pick_lanes<R>(rows[kFrom], rows[kFrom + kGroup / 2], [](int lane) {
        const int piece = lane % kGroup / kPiece;
        return piece % 2 * kLanes<R> + lane + (piece / 2 - piece) * kPiece +
               kPlace % 2 * kGroup / 2;
      });
    });
    unrolled<kLanes<R>>([&](auto row) JAXGRAD_INLINE { rows[row] = next[row]; });
  });
}

template <typename R>
JAXGRAD_INLINE inline void transpose(Vector<R> (&rows)[kLanes<R>]) {
  transpose_pieces<R, 1, kNearLanes<R>>(rows);
  transpose_pieces<R, kNearLanes<R>, kLanes<R>>(rows);
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
