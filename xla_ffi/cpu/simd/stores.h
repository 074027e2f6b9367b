// The ways that a result gets to memory: through the caches or, if it would not stay there until it
// is read, past them. An ordinary store first reads the line that it overwrites.
#pragma once

#include "xla_ffi/cpu/runtime/memory.h"
#include "xla_ffi/cpu/simd/vector.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

#if defined(__AVX2__)
inline constexpr bool kCanBypass = true;
#else
inline constexpr bool kCanBypass = false;
#endif

// Whether a result should go past the caches, in an op that moves `traffic` bytes in all.
inline bool bypasses(int64_t result_bytes, int64_t traffic) {
  constexpr int64_t kLeastShare = 4;  // A smaller part of the traffic has little to save.
  return kCanBypass && traffic >= bypass_bytes() && result_bytes >= bypass_bytes() / kLeastShare;
}

// Whether runs of `run_bytes` from `first` on are whole, aligned stores of `store_bytes`.
inline bool in_whole_stores(const void* first, int64_t run_bytes, int64_t store_bytes) {
  return (reinterpret_cast<uintptr_t>(first) | run_bytes) % store_bytes == 0;
}

// The bytes from `at` up to the next multiple of `alignment`.
inline int64_t bytes_to_align(const void* at, int64_t alignment) {
  return -reinterpret_cast<uintptr_t>(at) % alignment;
}

// Asks for the line that a loop will soon overwrite, which the processor would do too late. It need
// not exist.
template <typename T>
JAXGRAD_INLINE inline void prefetch_result(const T* to, int64_t index = 0) {
  const uintptr_t base = reinterpret_cast<uintptr_t>(to) + kPrefetchBytes / 2;
  __builtin_prefetch(reinterpret_cast<const T*>(base) + index);
}

// Stores a whole vector, which must be aligned if it goes past the caches.
template <bool kBypass, typename V>
JAXGRAD_INLINE inline void store_whole(void* to, V v) {
#if defined(__AVX2__)
  if constexpr (kBypass) {
    if constexpr (sizeof(V) == 16) _mm_stream_si128(static_cast<__m128i*>(to), as<__m128i>(v));
    if constexpr (sizeof(V) == 32) _mm256_stream_si256(static_cast<__m256i*>(to), as<__m256i>(v));
    if constexpr (sizeof(V) == 64) _mm512_stream_si512(static_cast<__m512i*>(to), as<__m512i>(v));
    return;
  }
#endif
  store_raw(to, v);
}

// Calls `f` with `bypass` as a constant, since a test for each vector would slow a loop by a third.
template <typename F>
JAXGRAD_INLINE inline void visit_bypass(bool bypass, F f) {
  if constexpr (kCanBypass) {
    if (bypass) return f(std::true_type{});
  }
  f(std::false_type{});
}

// Takes a result past the caches when its stores are unaligned or overlap. They go to a buffer in
// the L1 cache, whose whole cache lines are sent on. Without a buffer, they go straight to the
// result. Write each piece between `open` and `close`, best in rising order, and then `finish`.
class Staging {
 public:
  // With pieces any longer, reading and writing take turns, and do not overlap.
  static constexpr int64_t kPieceBytes = 512;
  struct alignas(kCacheLineBytes) Buffer {
    std::byte bytes[4 * kPieceBytes];
  };

  Staging(Buffer& buffer, bool used) : buffer_(kCanBypass && used ? buffer.bytes : nullptr) {}

  bool used() const { return kCanBypass && buffer_; }

  // Where to write the piece that belongs at `to`. A buffer has room for two `kPieceBytes` and a
  // vector.
  template <typename T>
  JAXGRAD_INLINE T* open(T* to) {
    if (!used()) return to;
    if (reinterpret_cast<std::byte*>(to) != end_) [[unlikely]] {
      finish();
      end_ = reinterpret_cast<std::byte*>(to);
    }
    return reinterpret_cast<T*>(buffer_ + held_);
  }

  JAXGRAD_INLINE void close(int64_t bytes) {
    if (!used()) return;
    end_ += bytes;
    if ((held_ += bytes) >= kPieceBytes) held_ = send(buffer_, held_, end_);
  }

  JAXGRAD_INLINE void finish() {
    if (used() && held_ > 0) std::memcpy(end_ - held_, buffer_, held_);
    held_ = 0;
  }

 private:
  // Moves what is left over to the front, and gives its size.
  [[gnu::noinline]] static int64_t send(std::byte* buffer, int64_t held, std::byte* end) {
    std::byte* const to = end - held;
    int64_t sent = bytes_to_align(to, kCacheLineBytes);
    if (sent > 0) std::memcpy(to, buffer, sent);
    for (; sent + kCacheLineBytes <= held; sent += kCacheLineBytes) {
#pragma GCC unroll 4
      for (int i = 0; i < kCacheLineBytes; i += kVectorBytes)
        store_whole<true>(to + sent + i, load_raw<kVectorBytes>(buffer + sent + i));
    }
#pragma GCC unroll 4
    for (int i = 0; i < kCacheLineBytes; i += kVectorBytes)
      store_raw(buffer + i, load_raw<kVectorBytes>(buffer + sent + i));
    return held - sent;
  }

  std::byte* const buffer_;
  std::byte* end_ = nullptr;  // In the result, of what the buffer holds.
  int64_t held_ = 0;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
