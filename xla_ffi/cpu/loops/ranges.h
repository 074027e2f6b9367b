// One pooled axis, in either direction: each output is the sum of a range of sources.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "xla_ffi/cpu/simd/vector.h"
#include "xla_ffi/plan/windows.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// Output j sums the sources from floor((j * pace + low) / scale) up to floor((j * pace + high) /
// scale). That one form covers sliding windows and adaptive bins, and the transposes of both.
class Ranges {
 public:
  int64_t outputs, sources;

  // An axis that pools nothing.
  static Ranges identity(int64_t size) { return {size, size, 1, 0, 1, 1}; }

  static Ranges elements(const Windows& w) {
    if (w.adaptive()) return {w.count, w.size, w.size, 0, w.size + w.count - 1, w.count};
    return {w.count, w.size, w.stride, -w.pad_low, w.window - w.pad_low, 1};
  }

  static Ranges holders(const Windows& w) {
    if (w.adaptive()) return {w.size, w.count, w.count, 0, w.size + w.count - 1, w.size};
    return {w.size, w.count, 1, w.pad_low - w.window + w.stride, w.pad_low + w.stride, w.stride};
  }

  bool operator==(const Ranges&) const = default;

  bool is_identity() const {
    return outputs == sources && pace_ == 1 && scale_ == 1 && low_ == 0 && high_ == 1;
  }

  // If output j is of the n sources from j * n on, with none left over, n. Otherwise 0.
  int64_t run() const {
    const int64_t n = pace_ / scale_;
    return pace_ % scale_ == 0 && sources == n * outputs && low_ == 0 && high_ / scale_ == n ? n
                                                                                             : 0;
  }

  // Whether each range is the one before, moved on by one source.
  bool slides() const { return pace_ == scale_; }

  // The outputs whose ranges the ends of the axis do not cut.
  Bounds<int64_t> interior() const {
    const int64_t begin = std::min(ceil_div(std::max<int64_t>(-low_, 0), pace_), outputs);
    const int64_t room = std::max<int64_t>((sources + 1) * scale_ - high_, 0);
    return {begin, std::clamp(ceil_div(room, pace_), begin, outputs)};
  }

  JAXGRAD_INLINE Bounds<int64_t> of(int64_t j) const {
    return {clipped(j * pace_ + low_), clipped(j * pace_ + high_)};
  }
  // The sources of outputs [begin, end) together.
  Bounds<int64_t> of(int64_t begin, int64_t end) const {
    return {of(begin).begin, of(end - 1).end};
  }

  // As if the axis had no ends.
  Bounds<int64_t> unclipped(int64_t j) const {
    return {floor_div(j * pace_ + low_), floor_div(j * pace_ + high_)};
  }

  // An upper bound on the sources of any `count` neighbouring outputs.
  int64_t reach(int64_t count) const {
    return std::min(ceil_div((std::min(count, outputs) - 1) * pace_ + high_ - low_, scale_),
                    sources);
  }

  // About how many outputs past the end of a range still need one of its sources.
  int64_t overlap() const { return std::min(ceil_div(high_ - low_, pace_), outputs) - 1; }

  // The first output after `j` that may have another range.
  int64_t next_change(int64_t j) const {
    if (pace_ >= scale_) return j + 1;
    const auto change = [&](int64_t edge) {
      return ceil_div((floor_div(j * pace_ + edge) + 1) * scale_ - edge, pace_);
    };
    return std::min(change(low_), change(high_));
  }

  // The ranges repeat every `period()` outputs, which take `advance(period())` sources.
  int64_t period() const { return scale_ / std::gcd(pace_, scale_); }
  int64_t advance(int64_t periodic_outputs) const { return periodic_outputs * pace_ / scale_; }

 private:
  Ranges(int64_t outputs, int64_t sources, int64_t pace, int64_t low, int64_t high, int64_t scale)
      : outputs(outputs), sources(sources), pace_(pace), low_(low), high_(high), scale_(scale) {
    const bool small = scale <= UINT32_MAX && (outputs - 1) * pace + high <= UINT32_MAX;
    inverse_ = small && scale > 1 ? UINT64_MAX / scale + 1 : 0;
  }

  int64_t floor_div(int64_t n) const { return n / scale_ - (n % scale_ < 0); }

  // A division takes as long as a short row does, so this multiplies wherever that is exact.
  JAXGRAD_INLINE int64_t clipped(int64_t n) const {
    n = std::max<int64_t>(n, 0);
    if (scale_ > 1) n = inverse_ ? static_cast<unsigned __int128>(inverse_) * n >> 64 : n / scale_;
    return std::min(n, sources);
  }

  int64_t pace_, low_, high_, scale_;
  uint64_t inverse_;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
