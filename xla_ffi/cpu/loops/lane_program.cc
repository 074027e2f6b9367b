#include "xla_ffi/cpu/loops/lane_program.h"

#include <tuple>

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// A program must stay in the L1 cache, and be quick to compile.
constexpr int64_t kMaxTaps = 384;
// Compiling a program takes about as long as this many runs of it save.
constexpr int64_t kMinRuns = 32;
// Enough for both passes of a few layers.
constexpr size_t kMaxRemembered = 16;
// A tile holds fewer than eight slabs of this many lanes.
constexpr int64_t kLongSlab = 512;
// A tile has enough blocks of this many lanes for the quick loop, which takes four at a time.
constexpr int64_t kLongBlock = 96;
// A longer block leaves more of a tile to the slow loop, so it must cost this much less.
constexpr double kClearGain = 0.9;
// Costs count loads. A tap's shuffle takes about as long as one.
constexpr int64_t kShuffleCost = 1;
// Dividing, converting and storing a vector.
constexpr int64_t kStoreCost = 4;
// Without a program, starting one row's sum takes about as long as this many, or if two rows fit in
// a vector, that with adding its lanes.
constexpr int64_t kRowCost = 4, kNarrowRowCost = 12;

// The sources that each lane of a vector has still to add: `next`, and every `width` after it.
template <int kCount>
struct Pending {
  int64_t next[kCount], left[kCount];

  // Serves the lowest source left, and with it every lane whose next source is in the same vector.
  // With `whole_runs`, that is only those with as many left, and they get them all. Gives the
  // offset and the run of the tap, which is 0 if nothing was left.
  std::pair<int64_t, int64_t> serve(int64_t width, bool whole_runs, int (&picks)[kCount]) {
    int64_t offset = INT64_MAX, run = 0;
    for (int i = 0; i < kCount; ++i) {
      if (left[i] > 0 && next[i] < offset) offset = next[i], run = whole_runs ? left[i] : 1;
    }
    for (int i = 0; i < kCount; ++i) {
      const bool served =
          left[i] > 0 && next[i] - offset < kCount && (!whole_runs || left[i] == run);
      picks[i] = served ? static_cast<int>(next[i] - offset) : kNoLane;
      if (served) next[i] += width, left[i] -= run;
    }
    return {run ? offset : 0, run};
  }

  bool done() const {
    return std::all_of(left, left + kCount, [](int64_t n) { return n == 0; });
  }

  // The cost of serving every lane, or anything above `limit` if it is more than that.
  int64_t cost(int64_t width, bool whole_runs, int64_t limit) const {
    Pending rest = *this;
    int picks[kCount];
    int64_t total = 0;
    while (total <= limit && !rest.done())
      total += rest.serve(width, whole_runs, picks).second + kShuffleCost;
    return total;
  }
};

}  // namespace

template <typename R>
LaneProgram<R> LaneProgram<R>::of(const Ranges& ranges, int64_t width, int64_t piece,
                                  int64_t slabs) {
  // Compiling takes as long as pooling a small array, so each thread remembers its latest programs.
  struct Entry {
    std::tuple<Ranges, int64_t, int64_t, int64_t> key;
    LaneProgram program;
  };
  thread_local std::vector<Entry> entries;
  const std::tuple key{ranges, width, piece, slabs};
  for (const Entry& entry : entries) {
    if (entry.key == key) return entry.program;
  }
  if (entries.size() == kMaxRemembered) entries.erase(entries.begin());
  entries.push_back({key, compile(ranges, width, piece, slabs)});
  return entries.back().program;
}

template <typename R>
double LaneProgram<R>::cost() const {
  int64_t total = ceil_div(block_outputs, kLanes<R>) * kStoreCost;
  for (const Tap& tap : taps) total += tap.run + kShuffleCost;
  return static_cast<double>(total) / block_outputs;
}

template <typename R>
LaneProgram<R> LaneProgram<R>::compile(const Ranges& ranges, int64_t width, int64_t piece,
                                       int64_t slabs) {
  constexpr int64_t kStep = kLanes<R>;
  if (width >= kStep || ranges.reach(kStep) > kMaxTaps * kStep) return {};
  // As many repeats of `unit` rows as fit in a vector, and at least one.
  const auto block_of = [&](int64_t unit) {
    return std::max<int64_t>(kStep / width / unit, 1) * unit;
  };
  const auto worthwhile = [&](int64_t rows) {
    return rows <= kMaxTaps * kStep / width && slabs * ranges.outputs >= kMinRuns * rows;
  };
  const auto of_slabs = [&] {
    // More slabs in a block may fill its vectors better.
    const int64_t first = block_of(ranges.outputs),
                  lanes = std::max(ranges.sources, ranges.outputs) * width;
    LaneProgram best;
    for (int64_t rows = first; piece == ranges.outputs && worthwhile(rows);
         rows += ranges.outputs) {
      if (rows > first && (rows / ranges.outputs * lanes > kLongBlock || best.taps.empty())) break;
      LaneProgram next = for_block(ranges, width, rows, false);
      if (rows == first || (!next.taps.empty() && next.cost() < kClearGain * best.cost()))
        best = std::move(next);
    }
    return best;
  };
  const auto of_periods = [&] {
    const int64_t rows = block_of(ranges.period());
    // Past the axis's ends, windows and strides can be of any length.
    const bool suits = 2 * width <= kStep && rows <= piece && worthwhile(rows) &&
                       ranges.unclipped(0).size() <= kMaxTaps &&
                       ranges.advance(rows) <= kMaxTaps * kStep;
    return suits ? for_block(ranges, width, rows, true) : LaneProgram{};
  };
  // Whole slabs have no ends to check, but a tile must have several for the quick loop to run.
  const bool long_slabs = std::max(ranges.sources, ranges.outputs) * width > kLongSlab;
  if (LaneProgram best = long_slabs ? of_periods() : of_slabs(); !best.taps.empty()) return best;
  return long_slabs ? of_slabs() : of_periods();
}

template <typename R>
LaneProgram<R> LaneProgram<R>::for_block(const Ranges& ranges, int64_t width, int64_t rows,
                                         bool periodic) {
  constexpr int64_t kStep = kLanes<R>;
  const int64_t unit = ranges.outputs;
  LaneProgram program;
  program.periodic = periodic;
  program.block_outputs = rows * width;
  program.block_sources =
      (program.periodic ? ranges.advance(rows) : rows / unit * ranges.sources) * width;
  const int64_t vectors = ceil_div(program.block_outputs, kStep);

  const auto sources_of = [&](int64_t vector) {
    Pending<kStep> lanes;
    for (int64_t i = 0; i < kStep; ++i) {
      const auto at = static_cast<uint32_t>(vector * kStep + i),
                 row = at / static_cast<uint32_t>(width);
      const auto slab = program.periodic ? 0 : row / static_cast<uint32_t>(unit);
      const Bounds<int64_t> range =
          program.periodic ? ranges.unclipped(row) : ranges.of(row - slab * unit);
      lanes.next[i] = (slab * ranges.sources + range.begin - row) * width + at;
      lanes.left[i] = row < rows ? range.size() : 0;
    }
    return lanes;
  };

  const int64_t row_cost = 2 * width <= kStep ? kNarrowRowCost : kRowCost;
  int64_t budget = std::min(kMaxTaps * (1 + kShuffleCost),
                            rows * (row_cost + 2 * ranges.reach(1) * width / kStep));
  for (int64_t turn = 0; turn < vectors; ++turn) {
    const int64_t vector = (turn + vectors - 1) % vectors;
    Pending<kStep> lanes = sources_of(vector);
    // Whole runs suit lanes that are alike, and single loads those that an edge has cut short.
    const int64_t in_runs = lanes.cost(width, true, budget);
    const int64_t singly = lanes.cost(width, false, std::min(in_runs, budget));
    if ((budget -= std::min(in_runs, singly)) < 0) return {};
    do {
      int picks[kStep];
      const auto [offset, wanted] = lanes.serve(width, in_runs < singly, picks);
      const int64_t run = std::max<int64_t>(wanted, 1);
      program.taps.push_back({offset, static_cast<int32_t>(run),
                              lanes.done() ? static_cast<int32_t>(vector * kStep) : kMore});
      program.picks.emplace_back(sizeof(R), [&](int lane) { return picks[lane]; });
      program.least_offset = std::min(program.least_offset, offset);
      program.end_offset = std::max(program.end_offset, offset + (run - 1) * width + kStep);
    } while (!lanes.done());
  }
  return program;
}

template struct LaneProgram<float>;
template struct LaneProgram<double>;

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
