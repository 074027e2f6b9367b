// Sums lines across each other, so that every step has a sum of its own.
//
// A group of rows is added a strip of steps at a time, in registers. Memory is then read in a few
// long streams, and the sums of the groups are added in double.
#pragma once

#include <span>

#include "xla_ffi/cpu/loops/sums.h"
#include "xla_ffi/cpu/loops/terms/line.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

template <typename L>
class Columns {
  using R = typename L::R;
  using V = Vector<R>;
  using Reader = typename L::Reader;
  using Rows = std::span<const Offsets<2>>;
  enum { kA, kB };
  static constexpr int kStrip = 8;
  static constexpr int64_t kAhead = kPrefetchBytes / L::kItemBytes;
  static constexpr int64_t kListedRows = 256;  // A multiple of every group.

 public:
  static constexpr int64_t kMaxSteps = kTileSteps;

  // Each of the `rows` has `length` elements, and its first `whole` steps load only from within it.
  Columns(const Reader& a, const Reader& b, Odometer<2>& rows, int64_t length, int64_t whole)
      : a_(a), b_(b), rows_(rows), length_(length), whole_(whole), ahead_(rows.stride()) {
    // Processors follow one stream in each page. Short rows that lie end to end share pages, so
    // the next group is fetched as one stream, in order. Other rows are each a stream of their own.
    one_stream_ =
        ahead_[kA] == length && (!L::kStreams || ahead_[kB] == length) && length < kAhead / 2;
    // A few rows are one group, which spares the totals, and are each fetched along their length.
    const bool few = !L::kStreams && rows.count() <= kGroupRows;
    group_ = one_stream_ || few ? kGroupRows : L::kStreams ? 4 : 8;
    const bool by_groups = rows.count() > (length >= 2 * kAhead ? 3 * kGroupRows / 2 : group_);
    for (int64_t& elements : ahead_) elements = std::max(by_groups ? group_ * elements : 0, kAhead);
    if (rows.count() <= kListedRows) list(rows.count());
  }

  // The most steps to ask for at once. With nothing to keep, fewer let loads and stores overlap.
  int64_t tile() const { return rows_.count() > group_ ? kMaxSteps : 4 * kStrip; }

  // The sums of steps [begin, end) of the rows that start from `at`.
  JAXGRAD_INLINE void sum(const Offsets<2>& at, int64_t begin, int64_t end, V* sums) {
    const int64_t rows = rows_.count(), steps = end - begin;
    if (rows <= group_) return sum_group(at, Rows(listed_, rows), begin, end, sums);
    Total<R> totals[kMaxSteps];
    for (int64_t s = 0; s < steps; ++s) totals[s] = {};
    for (int64_t row = 0; row < rows; row += group_) {
      if (rows > kListedRows && row % kListedRows == 0) list(std::min(kListedRows, rows - row));
      sum_group(at, Rows(listed_ + row % kListedRows, std::min(group_, rows - row)), begin, end,
                sums);
      for (int64_t s = 0; s < steps; ++s) totals[s].add(sums[s]);
    }
    for (int64_t s = 0; s < steps; ++s) sums[s] = totals[s].rounded();
  }

 private:
  [[gnu::noinline]] void list(int64_t count) {
    Offsets<2>* next = listed_;
    rows_.for_each(count, [&](const Offsets<2>& row) JAXGRAD_INLINE {
      (*next)[kA] = row[kA];
      (*next++)[kB] = row[kB];
    });
  }

  JAXGRAD_INLINE void sum_group(const Offsets<2>& at, Rows rows, int64_t begin, int64_t end,
                                V* sums) const {
    if constexpr (kTuned && (L::kStands || L::kStreams)) {
      if (a_.advance == kLanes<R>) return sum_strips<true>(at, rows, begin, end, sums);
    }
    sum_strips<false>(at, rows, begin, end, sums);
  }

  // With `kFullSteps`, the steps of a strip are at constant offsets. `sums` has room for strips.
  template <bool kFullSteps>
  [[gnu::noinline]] void sum_strips(const Offsets<2>& at, Rows rows, int64_t begin, int64_t end,
                                    V* sums) const {
    const Reader a = a_, b = b_;
    const int64_t advance = kFullSteps ? kLanes<R> : a.advance, count = rows.size();
    const int64_t even = end + end % 2;
    const int64_t unchecked = !kTuned                                  ? 0
                              : even <= whole_ || fits(at, rows, even) ? even
                                                                       : std::min(whole_, end) & ~1;
    int64_t s = begin;
    while (s < unchecked) {
      const int64_t width = std::min<int64_t>(unchecked - s, kStrip);
      const int64_t a_at = at[kA] + s * advance, b_at = at[kB] + s * b.advance;
      const int64_t skew = one_stream_ ? width * advance - length_ : 0;
      const int64_t further = one_stream_ ? (count - 1) * s * advance : 0;
      Offsets<2> ahead{ahead_[kA] + further, ahead_[kB] + further};
      V strip[kStrip] = {};
      for (const Offsets<2>& row : rows) {
        const L line(a, b, a_at + row[kA], b_at + row[kB]);
#pragma GCC unroll 8
        for (int i = 0; i < kStrip; ++i) {
          if (i > 0 && i % 2 == 0 && i == width) break;
          if (L::starts_cache_line(i)) line.prefetch(i * kLanes<R>, ahead);
          strip[i] += kFullSteps ? line.at(a, b, i * advance) : line.whole(a, b, i);
        }
        ahead = {ahead[kA] + skew, ahead[kB] + skew};
      }
#pragma GCC unroll 8
      for (int i = 0; i < kStrip; ++i) sums[s - begin + i] = strip[i];
      s += width;
    }
    for (; s < end; ++s) {
      V sum{};
      for (const Offsets<2>& row : rows)
        sum += L(a, b, at[kA] + row[kA], at[kB] + row[kB]).any(a, b, s);
      sums[s - begin] = sum;
    }
  }

  // Whether `steps` from each row stay within the arrays. They may run on past the row.
  JAXGRAD_INLINE bool fits(const Offsets<2>& at, Rows rows, int64_t steps) const {
    if (at[kA] + rows.back()[kA] > a_.last_start(steps)) return false;
    const int64_t last = b_.last_start(steps) - at[kB];
    return L::kStands ||
           std::ranges::all_of(rows, [=](const Offsets<2>& row) { return row[kB] <= last; });
  }

  const Reader &a_, &b_;
  Odometer<2>& rows_;
  const int64_t length_, whole_;
  Offsets<2> ahead_;
  bool one_stream_;
  int64_t group_;
  Offsets<2> listed_[kListedRows];
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
