// Shows a block of a `Typed` array as lines of floats, so that a loop is compiled once for all
// dtypes. Float32 is used where it lies, and any other dtype goes through a buffer.
#pragma once

#include "xla_ffi/cpu/runtime/threads.h"
#include "xla_ffi/cpu/simd/exp.h"
#include "xla_ffi/cpu/simd/stores.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// Rows at equal distances in an array, counted in elements.
struct Extent {
  int64_t offset, rows, width, pitch;
};

struct Lines {
  float* data;
  int64_t pitch;
  float* operator[](int64_t row) const { return data + row * pitch; }
};

inline int64_t padded(int64_t width) { return ceil_div(width, kLanes<float>) * kLanes<float>; }

inline int64_t item_bytes(const Typed& array) {
  return !array.present ? 0 : array.dtype == DType::kOther ? 1 : real_bytes(array.dtype);
}

inline Typed as_typed(float* data) { return {DType::kF32, data, true}; }

// Calls `f` with the array's data as a pointer to its own type.
template <typename F>
void visit_typed(const Typed& array, const F& f) {
  if (array.dtype == DType::kF16) return f(static_cast<Float16*>(array.data));
  if (array.dtype == DType::kBF16) return f(static_cast<BFloat16*>(array.data));
  f(static_cast<float*>(array.data));
}

// Copies times a factor, and fills each line's last vector with zeros. Booleans become 0 and 1.
void widen(const Typed& from, const Extent& extent, const Lines& to, float factor = 1);
// The way back. `from` has whole vectors.
void narrow(const Lines& from, const Typed& to, const Extent& extent);
// Swaps lines and columns, in whole vectors.
void turn(const Lines& from, int64_t rows, int64_t width, const Lines& to);

// Where a loop writes a block of the array. `write_back` must follow.
inline Lines lines_for(const Typed& array, const Extent& extent, float* buffer) {
  if (!array.present) return {};
  if (array.dtype != DType::kF32) return {buffer, padded(extent.width)};
  return {static_cast<float*>(array.data) + extent.offset, extent.pitch};
}
inline void write_back(const Lines& lines, const Typed& array, const Extent& extent) {
  if (array.dtype != DType::kF32) narrow(lines, array, extent);
}

inline Lines read_lines(const Typed& array, const Extent& extent, float* buffer) {
  const Lines lines = lines_for(array, extent, buffer);
  if (array.present && array.dtype != DType::kF32) widen(array, extent, lines);
  return lines;
}

// Whether a result of this size goes past the caches, in an op with this much traffic.
inline bool bypasses(const Typed& result, int64_t size, int64_t traffic) {
  return result.dtype == DType::kF32 && bypasses(4 * size, traffic);
}

// Hands out a thread's workspace piece by piece.
class Arena {
 public:
  template <typename T = float>
  T* take(int64_t count) {
    // One more cache line keeps equal pieces from falling on the same sets of the cache.
    const int64_t lines = ceil_div(count * sizeof(T), kCacheLineBytes) + 1;
    return reinterpret_cast<T*>(std::exchange(next_, next_ + lines * kCacheLineBytes));
  }
  Lines lines(int64_t rows, int64_t width) { return {take(rows * padded(width)), padded(width)}; }

 private:
  std::byte* next_ = workspace();
};

// In place of a count of lanes, for all of them.
struct AllLanes {};

template <typename T>
JAXGRAD_INLINE inline Floats get(const T* from, AllLanes) {
  return load(from);
}
template <typename T>
JAXGRAD_INLINE inline Floats get(const T* from, int64_t lanes) {
  return load(from, lanes);
}

template <bool kBypass = false>
JAXGRAD_INLINE inline void put(float* to, Floats v, AllLanes) {
  store_whole<kBypass>(to, v);
}
template <bool = false>
JAXGRAD_INLINE inline void put(float* to, Floats v, int64_t lanes) {
  store(to, v, lanes);
}

// Gives the other lanes this value.
JAXGRAD_INLINE inline Floats only(Floats v, AllLanes, float = 0) { return v; }
JAXGRAD_INLINE inline Floats only(Floats v, int64_t lanes, float rest = 0) {
  return lane_numbers<float>() < static_cast<int32_t>(lanes) ? v : splat(rest);
}

// Calls `f(i, lanes)` for each vector of [begin, end).
template <typename F>
JAXGRAD_INLINE inline void for_vectors(int64_t begin, int64_t end, const F& f) {
  for (; begin + kLanes<float> <= end; begin += kLanes<float>) f(begin, AllLanes{});
  if (begin < end) f(begin, end - begin);
}

// Writes lines of a result, through the caches or past them.
class LineWriter {
 public:
  // The lines begin at `first`, and then at multiples of `pitch`.
  LineWriter(bool bypass, const float* first, int64_t pitch)
      : streams_(kCanBypass && bypass && in_whole_stores(first, 4 * pitch, kVectorBytes)),
        staging_(buffer_, bypass && !streams_) {}
  ~LineWriter() { staging_.finish(); }

  // `value(i, lanes)` gives each vector.
  template <typename F>
  JAXGRAD_INLINE void write(float* line, int64_t width, const F& value) {
    const bool streams = streams_, stages = staging_.used();
    const int64_t step = stages ? Staging::kPieceBytes / 4 : width;
    for (int64_t at = 0; at < width; at += step) {
      const int64_t end = std::min(at + step, width);
      float* const to = staging_.open(line + at);
      for_vectors(at, end, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
        const Floats v = value(i, lanes);
        if (streams) return put<true>(to + (i - at), v, lanes);
        if (!stages) prefetch_at(to, kPrefetchBytes / 8, i);
        put(to + (i - at), v, lanes);
      });
      staging_.close(4 * (end - at));
    }
  }

 private:
  Staging::Buffer buffer_;
  const bool streams_;
  Staging staging_;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
