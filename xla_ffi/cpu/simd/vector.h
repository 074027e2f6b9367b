// Vectors of the widest kind that this build has. Everything that differs between instruction sets
// is here, in shuffle.h and in convert.h.
//
// Each build has its own namespace, so that the linker cannot mix them. For the same reason,
// kernels instantiate the standard library's containers only with types from that namespace.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// For the lambdas in inner loops, which must not be left to the inliner's budget.
#define JAXGRAD_INLINE __attribute__((always_inline))

namespace jaxgrad::cpu::JAXGRAD_ISA {

#if defined(__AVX512BW__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

// Few x86 processors lack AVX2, so their build leaves out the loops that are only there for speed.
#if defined(__x86_64__) && !defined(__AVX2__)
inline constexpr bool kTuned = false;
#else
inline constexpr bool kTuned = true;
#endif

template <typename T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <typename T, int Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::type;

template <int Bytes>
using Raw = Vector<uint8_t, Bytes>;

template <typename To, typename From>
inline To as(From from) {
  return __builtin_bit_cast(To, from);
}

// Calls `f` with each of 0, 1, ... kCount - 1, as a constant.
template <int kCount, typename F>
JAXGRAD_INLINE inline void unrolled(const F& f) {
  [&]<int... I>(std::integer_sequence<int, I...>) JAXGRAD_INLINE {
    (f(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, kCount>());
}

// The vector whose lane i is `f(i)`.
template <typename V, typename F>
inline V tabulate(F f) {
  V v{};
  for (int i = 0; i < static_cast<int>(sizeof(V) / sizeof(v[0])); ++i) v[i] = f(i);
  return v;
}

template <int Bytes>
inline Raw<Bytes> load_raw(const void* from) {
  Raw<Bytes> v;
  std::memcpy(&v, from, Bytes);
  return v;
}

template <typename V>
inline void store_raw(void* to, V v) {
  std::memcpy(to, &v, sizeof(V));
}

// The slow way to move part of a vector, kept out of the loops that need it only at their ends.
template <int Bytes>
[[gnu::noinline]] Raw<Bytes> load_bytes(const void* from, int64_t bytes) {
  Raw<Bytes> v{};
  std::memcpy(&v, from, bytes);
  return v;
}
template <typename V>
[[gnu::noinline]] void store_bytes(void* to, V v, int64_t bytes) {
  std::memcpy(to, &v, bytes);
}

#if defined(__AVX2__) && !defined(__AVX512BW__)
// Selects the whole 32-bit words among the first `bytes`.
template <int Bytes>
inline Vector<int32_t, Bytes> word_mask(int64_t bytes) {
  static constexpr int32_t kEdge[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
  return as<Vector<int32_t, Bytes>>(load_raw<Bytes>(kEdge + 8 - bytes / 4));
}
#endif

// Reads only the first `bytes`, which are a multiple of `Unit`. The rest of the vector is zero.
template <int Bytes, int Unit>
inline Raw<Bytes> load_raw(const void* from, int64_t bytes) {
#if defined(__AVX512BW__)
  const uint64_t mask = _bzhi_u64(~uint64_t{0}, bytes);
  if constexpr (Bytes == 64) return as<Raw<Bytes>>(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (Bytes == 32) return as<Raw<Bytes>>(_mm256_maskz_loadu_epi8(mask, from));
  if constexpr (Bytes == 16) return as<Raw<Bytes>>(_mm_maskz_loadu_epi8(mask, from));
#elif defined(__AVX2__)
  const auto mask = word_mask<Bytes>(bytes);
  const int* words = static_cast<const int*>(from);
  if constexpr (Bytes == 32 && Unit >= 4) {
    return as<Raw<Bytes>>(_mm256_maskload_epi32(words, as<__m256i>(mask)));
  } else if constexpr (Bytes == 16 && Unit >= 2) {
    auto v = as<Vector<int32_t, 16>>(_mm_maskload_epi32(words, as<__m128i>(mask)));
    if (bytes & 2) {
      uint16_t last;
      std::memcpy(&last, words + bytes / 4, 2);
      v |= (word_mask<16>(bytes + 2) ^ mask) & last;
    }
    return as<Raw<Bytes>>(v);
  }
#endif
  return load_bytes<Bytes>(from, bytes);
}

// Writes only the first `bytes`, which are a multiple of `Unit` and fewer than the vector has.
template <int Unit, typename V>
inline void store_raw(void* to, V v, int64_t bytes) {
  [[maybe_unused]] constexpr int kBytes = sizeof(V);
#if defined(__AVX512BW__)
  const uint64_t mask = _bzhi_u64(~uint64_t{0}, bytes);
  if constexpr (kBytes == 64) return _mm512_mask_storeu_epi8(to, mask, as<__m512i>(v));
  if constexpr (kBytes == 32) return _mm256_mask_storeu_epi8(to, mask, as<__m256i>(v));
  if constexpr (kBytes == 16) return _mm_mask_storeu_epi8(to, mask, as<__m128i>(v));
#elif defined(__AVX2__)
  // In pieces, since AVX2's masked store takes some forty micro-ops on AMD before Zen 4.
  auto* at = static_cast<std::byte*>(to);
  __m128i rest;
  if constexpr (kBytes == 32) {
    rest = _mm256_castsi256_si128(as<__m256i>(v));
    if (bytes & 16) {
      store_raw(std::exchange(at, at + 16), rest);
      rest = _mm256_extracti128_si256(as<__m256i>(v), 1);
    }
  } else {
    rest = as<__m128i>(v);
  }
  const auto put = [&]<int kSize>(std::integral_constant<int, kSize>) JAXGRAD_INLINE {
    if (kSize < Unit || !(bytes & kSize)) return;
    const int64_t piece = _mm_cvtsi128_si64(rest);
    std::memcpy(std::exchange(at, at + kSize), &piece, kSize);
    rest = _mm_srli_si128(rest, kSize);
  };
  put(std::integral_constant<int, 8>{});
  put(std::integral_constant<int, 4>{});
  put(std::integral_constant<int, 2>{});
  return put(std::integral_constant<int, 1>{});
#endif
  store_bytes(to, v, bytes);
}

inline constexpr int kCacheLineBytes = 64;
// Far enough ahead to cover the latency of memory.
inline constexpr int64_t kPrefetchBytes = 4 << 10;

// Asks for element `ahead + index` to be brought to the L2 cache. It need not exist.
template <typename T>
JAXGRAD_INLINE inline void prefetch_at(const T* data, int64_t ahead, int64_t index = 0) {
  const uintptr_t base = reinterpret_cast<uintptr_t>(data) + ahead * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const T*>(base) + index, 0, 2);
}

// A buffer that whole vectors are read from at any offset, so that loops need no tails.
template <int Bytes>
class RawSource {
 public:
  RawSource(const void* data, int64_t size)
      : data_(static_cast<const std::byte*>(data)),
        size_(size),
        whole_(std::max<int64_t>(size - Bytes + 1, 0)) {}

  // What lies outside the buffer reads as zero. Without `kChecks`, nothing may.
  template <bool kChecks = true>
  Raw<Bytes> load(int64_t offset) const {
    if (!kChecks || static_cast<uint64_t>(offset) < whole_) [[likely]] {
      return load_raw<Bytes>(data_ + offset);
    }
    return load_clipped(data_, size_, offset);
  }

 private:
  [[gnu::noinline]] static Raw<Bytes> load_clipped(const std::byte* data, int64_t size,
                                                   int64_t offset) {
    const int64_t begin = std::max<int64_t>(-offset, 0),
                  end = std::min<int64_t>(size - offset, Bytes);
    if (begin == 0) return end > 0 ? load_raw<Bytes, 1>(data + offset, end) : Raw<Bytes>{};
    Raw<Bytes> v{};
    if (begin < end)
      std::memcpy(reinterpret_cast<std::byte*>(&v) + begin, data + (offset + begin), end - begin);
    return v;
  }

  const std::byte* data_;
  int64_t size_;
  uint64_t whole_;  // The offsets below this hold a whole vector.
};

// Writes as much of `v` as fits before `end`. A loop that fills memory in rising order can store
// whole vectors this way whatever its step, since each store covers the excess of the one before.
template <typename V>
inline void store_before(std::byte* to, const std::byte* end, V v) {
  if (end - to >= static_cast<int64_t>(sizeof(V))) [[likely]] {
    return store_raw(to, v);
  }
  store_raw<1>(to, v, end - to);
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
