// Stores that go past the caches, for large results that are written in whole, aligned vectors.
#pragma once

#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/cpu/simd.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

#if defined(__AVX2__)
inline constexpr bool kCanBypass = true;
#else
inline constexpr bool kCanBypass = false;
#endif

// Whether to use them for a result that is made of runs of `run_bytes`, in stores of `store_bytes`.
inline bool bypasses(const void* result, int64_t bytes, int64_t run_bytes, int64_t store_bytes) {
  return kCanBypass && bytes >= bypass_bytes() && run_bytes % store_bytes == 0 &&
         reinterpret_cast<uintptr_t>(result) % store_bytes == 0;
}

// Stores whole vectors, in one way or the other.
struct Stores {
  bool bypass = false;

  template <typename V>
  JAXGRAD_INLINE void operator()(void* to, V v) const {
#if defined(__AVX2__)
    if (bypass) {
      if constexpr (sizeof(V) == 16) _mm_stream_si128(static_cast<__m128i*>(to), as<__m128i>(v));
      if constexpr (sizeof(V) == 32) _mm256_stream_si256(static_cast<__m256i*>(to), as<__m256i>(v));
      if constexpr (sizeof(V) == 64) _mm512_stream_si512(static_cast<__m512i*>(to), as<__m512i>(v));
      return;
    }
#endif
    store_raw(to, v);
  }
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
