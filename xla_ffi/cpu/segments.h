// Finds the segment at any row, so that threads can share out the rows however uneven the counts.
#pragma once

#include <algorithm>
#include <cstdint>

#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// Segment `number` covers rows [begin, end).
struct Segment {
  int64_t number, begin, end;
};

// The segments of one set of counts.
class Segments {
 public:
  Segments(const Ragged& ragged, int64_t batch) : ragged_(ragged) {
    const int64_t count_bytes = ragged.wide_counts ? 8 : 4;
    ragged_.counts =
        static_cast<const std::byte*>(ragged.counts) + batch * ragged.segments * count_bytes;
  }

  Segment at(int64_t number, int64_t begin) const {
    const bool last = number + 1 == ragged_.segments;
    return {number, begin,
            last ? ragged_.rows : std::min(begin + ragged_.count(0, number), ragged_.rows)};
  }
  bool is_last(const Segment& segment) const { return segment.number + 1 == ragged_.segments; }
  Segment after(const Segment& segment) const { return at(segment.number + 1, segment.end); }

 private:
  Ragged ragged_;  // With the counts of this batch alone.
};

// How many steps of `rows_per_step` cover twice the mean count, or 1 if that takes many. A loop of
// that many steps for every segment is quicker than one whose end the processor cannot predict.
inline int64_t usual_steps(const Ragged& ragged, int64_t rows_per_step) {
  constexpr int64_t kMaxSteps = 8;  // A mispredicted branch costs about as much.
  const int64_t steps = ceil_div(2 * ragged.rows, ragged.segments * rows_per_step);
  return steps <= kMaxSteps ? steps : 1;
}

// The first rows of a bounded number of evenly spaced segments.
class SegmentIndex {
 public:
  explicit SegmentIndex(const Ragged& ragged)
      : ragged_(ragged),
        marks_(std::min(kMaxMarks / ragged.batch, ragged.segments / kMinSpacing)),
        spacing_(ragged.segments / (marks_ + 1)) {
    for (int64_t b = 0; marks_ > 0 && b < ragged.batch; ++b) {
      for (int64_t mark = 0, number = 0, row = 0; mark < marks_; ++mark) {
        for (const int64_t stop = number + spacing_; number < stop && row < ragged.rows; ++number)
          row += ragged.count(b, number);
        rows_[b * marks_ + mark] = std::min(row, ragged.rows);
      }
    }
  }

  // The first segment that holds `row`, or is empty and begins there.
  Segment find(int64_t batch, int64_t row) const {
    const int64_t* rows = rows_ + batch * marks_;
    const int64_t passed = std::lower_bound(rows, rows + marks_, row) - rows;
    const Segments segments(ragged_, batch);
    Segment segment = segments.at(passed * spacing_, passed ? rows[passed - 1] : 0);
    while (segment.begin < row && segment.end <= row) segment = segments.after(segment);
    return segment;
  }

 private:
  static constexpr int64_t kMaxMarks = 2048;  // They live on the stack.
  static constexpr int64_t kMinSpacing = 64;  // Walking this far costs less than a search.

  const Ragged& ragged_;
  const int64_t marks_, spacing_;  // For each batch.
  int64_t rows_[kMaxMarks];
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
