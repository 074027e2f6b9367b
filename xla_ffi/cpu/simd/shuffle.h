// Permutations that are chosen at run time. They let one loop serve every small inner shape.
#pragma once

#include "xla_ffi/cpu/simd/vector.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// A lane that takes its value from nowhere, and is zero.
inline constexpr int kNoLane = -1;

// Byte i of the result is byte `index[i]` of `v`, or zero if that is negative.
JAXGRAD_INLINE inline Raw<16> pick_bytes(Raw<16> v, Vector<int8_t, 16> index) {
#if defined(__x86_64__)
  return as<Raw<16>>(_mm_shuffle_epi8(as<__m128i>(v), as<__m128i>(index)));
#elif defined(__aarch64__)
  return as<Raw<16>>(vqtbl1q_u8(as<uint8x16_t>(v), as<uint8x16_t>(index)));
#else
  return tabulate<Raw<16>>([&](int i) { return index[i] < 0 ? 0 : v[index[i]]; });
#endif
}

// Moves pieces of `Unit` bytes (1, 2 or 4) within the widest vector that can do so cheaply.
template <int Unit>
class Shuffle {
 public:
  static constexpr int kBytes = Unit == 1 ? std::min(kVectorBytes, 32) : kVectorBytes;

  Shuffle() = default;

  // Lane i of the result is lane `from(i)` of the argument. Lanes have `lane_bytes` each.
  template <typename From>
  Shuffle(int lane_bytes, From from) {
    const int pieces = lane_bytes / static_cast<int>(sizeof(Index));
    for (int lane = 0, i = 0; lane < kBytes / lane_bytes; ++lane) {
      const int source = static_cast<int>(from(lane));
      for (int piece = 0; piece < pieces; ++piece) {
        index_[i++] = static_cast<Index>(source == kNoLane ? -1 : source * pieces + piece);
      }
    }
  }

  template <typename V>
  JAXGRAD_INLINE V operator()(V v) const {
    return apply<true>(v);
  }

  // Quicker, where the lanes that come from nowhere may hold anything.
  template <typename V>
  JAXGRAD_INLINE V pick(V v) const {
    return apply<false>(v);
  }

 private:
  template <bool kZeroes, typename V>
  JAXGRAD_INLINE V apply(V v) const {
    static_assert(sizeof(V) == kBytes);
#if defined(__AVX512BW__)
    // An index of -1 picks from the second vector.
    if constexpr (kBytes == 64 && Unit == 4) {
      return as<V>(_mm512_permutex2var_epi32(as<__m512i>(v), as<__m512i>(index_), __m512i{}));
    } else if constexpr (kBytes == 64) {
      const __mmask32 used = kZeroes ? ~_mm512_movepi16_mask(as<__m512i>(index_)) : ~0u;
      return as<V>(_mm512_maskz_permutexvar_epi16(used, as<__m512i>(index_), as<__m512i>(v)));
    }
#endif
#if defined(__AVX2__)
    if constexpr (kBytes == 32 && Unit == 4) {
      const auto picked =
          as<Indices>(_mm256_permutevar8x32_epi32(as<__m256i>(v), as<__m256i>(index_)));
      return as<V>(kZeroes ? picked & (index_ >= 0) : picked);
    } else if constexpr (kBytes == 32) {
      // Bytes move only within a half, so some come from a copy with its halves swapped.
      const Indices crosses = ((index_ ^ as<Indices>(_mm256_set_epi64x(-1, -1, 0, 0))) & 16) != 0;
      const __m256i own = as<__m256i>(v), swapped = _mm256_permute2x128_si256(own, own, 1);
      return as<V>(_mm256_shuffle_epi8(own, as<__m256i>(index_ | crosses)) |
                   _mm256_shuffle_epi8(swapped, as<__m256i>(index_ | ~crosses)));
    }
#endif
    if constexpr (kBytes == 16) return as<V>(pick_bytes(as<Raw<16>>(v), index_));
  }

  using Index = std::conditional_t<kBytes == 16 || (kBytes == 32 && Unit < 4), int8_t,
                                   std::conditional_t<Unit == 2, int16_t, int32_t>>;
  using Indices = Vector<Index, kBytes>;
  Indices index_{};
};

// Fills the widest vector from 16 bytes, in one step whatever the size of the pieces.
class Spread {
 public:
  static constexpr int kBytes = 16;  // Of the argument.

  Spread() = default;

  // As for Shuffle.
  template <typename From>
  Spread(int lane_bytes, From from)
      : index_(tabulate<Raw<kVectorBytes>>([&](int i) {
          return std::max<int>(from(i / lane_bytes), 0) * lane_bytes + i % lane_bytes;
        })) {}

  JAXGRAD_INLINE Raw<kVectorBytes> pick(Raw<kBytes> v) const {
#if defined(__AVX512BW__)
    const __m512i copies = _mm512_maskz_broadcast_i32x4(0xffff, as<__m128i>(v));
    return as<Raw<64>>(_mm512_shuffle_epi8(copies, as<__m512i>(index_)));
#elif defined(__AVX2__)
    const __m256i copies = _mm256_broadcastsi128_si256(as<__m128i>(v));
    return as<Raw<32>>(_mm256_shuffle_epi8(copies, as<__m256i>(index_)));
#else
    return pick_bytes(v, as<Vector<int8_t, 16>>(index_));
#endif
  }

 private:
  Raw<kVectorBytes> index_{};
};

// Calls `f` with the largest unit that a shuffle of items of `item_bytes` can use.
template <typename F>
void visit_unit(int64_t item_bytes, F f) {
  if (item_bytes % 4 == 0) return f(std::integral_constant<int, 4>{});
  if constexpr (Shuffle<2>::kBytes > Shuffle<1>::kBytes) {
    if (item_bytes % 2 == 0) return f(std::integral_constant<int, 2>{});
  }
  f(std::integral_constant<int, 1>{});
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
