#include "xla_ffi/cpu/lane_program.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// A program must stay in the L1 cache, and be quick to compile.
constexpr int64_t kMaxTaps = 384;
// Compiling a program takes about as long as this many runs of it save.
constexpr int64_t kMinRuns = 32;
// Starting one row's sum takes about as long as this many taps.
constexpr int64_t kTapsPerRow = 6;

// The sources that a lane has still to add: `next`, and every `width` after it, below `end`.
struct Pending {
  int64_t next = 0, end = 0;
};

// Serves the lowest source left, and with it every lane whose next source is in the same vector.
// Gives the offset of the load. Each lane gets its sources in order.
template <typename R>
int64_t serve(Pending (&lanes)[kLanes<R>], int64_t width, int (&picks)[kLanes<R>]) {
  int64_t offset = INT64_MAX;
  for (const Pending& lane : lanes)
    offset = lane.next < lane.end ? std::min(offset, lane.next) : offset;
  for (int i = 0; i < kLanes<R>; ++i) {
    const bool served = lanes[i].next < lanes[i].end && lanes[i].next - offset < kLanes<R>;
    picks[i] = served ? static_cast<int>(lanes[i].next - offset) : kNoLane;
    if (served) lanes[i].next += width;
  }
  return offset;
}

}  // namespace

template <typename R>
LaneProgram<R> LaneProgram<R>::compile(const Ranges& ranges, int64_t width, int64_t piece,
                                       int64_t slabs) {
  constexpr int64_t kStep = kLanes<R>;
  if (width >= 2 * kStep || width == kStep || ranges.reach(kStep) > kMaxTaps * kStep) return {};
  // As many repeats of `unit` rows as fit in a vector, and at least one.
  const auto block_of = [&](int64_t unit) {
    return std::max<int64_t>(kStep / width / unit, 1) * unit;
  };
  const auto worthwhile = [&](int64_t rows) {
    return rows <= kMaxTaps * kStep / width && slabs * ranges.outputs >= kMinRuns * rows;
  };
  // Whole slabs have no ends to check.
  if (const int64_t rows = block_of(ranges.outputs); piece == ranges.outputs && worthwhile(rows)) {
    if (LaneProgram program = for_block(ranges, width, rows, false); program.vectors > 0)
      return program;
  }
  const int64_t rows = block_of(ranges.period());
  if (2 * width > kStep || rows > piece || !worthwhile(rows)) return {};
  // Past the axis's ends, windows and strides can be of any length.
  if (ranges.unclipped(0).size() > kMaxTaps || ranges.advance(rows) > kMaxTaps * kStep) return {};
  return for_block(ranges, width, rows, true);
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

  const auto sources_of = [&](int64_t vector, Pending(&lanes)[kStep]) {
    for (int64_t i = 0; i < kStep; ++i) {
      const auto at = static_cast<uint32_t>(vector * kStep + i),
                 row = at / static_cast<uint32_t>(width);
      const auto slab = program.periodic ? 0 : row / static_cast<uint32_t>(unit);
      const Bounds<int64_t> range =
          program.periodic ? ranges.unclipped(row) : ranges.of(row - slab * unit);
      const int64_t origin = slab * ranges.sources * width + at - row * width;
      lanes[i] = row < rows ? Pending{origin + range.begin * width, origin + range.end * width}
                            : Pending{};
    }
  };

  // First count the taps, then make them.
  Pending lanes[kStep];
  int picks[kStep];
  const int64_t budget = std::min(kMaxTaps, rows * (kTapsPerRow + ranges.reach(1) * width / kStep));
  for (int64_t vector = 0; vector < vectors; ++vector) {
    sources_of(vector, lanes);
    for (int64_t depth = 1; serve<R>(lanes, width, picks) != INT64_MAX; ++depth) {
      program.depth = std::max(program.depth, depth);
      if (program.depth * vectors > budget) return {};
    }
  }
  program.vectors = vectors;
  program.taps.reserve(program.depth * vectors);
  program.offsets.reserve(program.depth * vectors);
  for (int64_t vector = 0; vector < vectors; ++vector) {
    sources_of(vector, lanes);
    for (int64_t i = 0; i < program.depth; ++i) {
      const int64_t found = serve<R>(lanes, width, picks), offset = found == INT64_MAX ? 0 : found;
      program.taps.push_back({Shuffle<4>(sizeof(R), [&](int lane) { return picks[lane]; })});
      program.offsets.push_back({offset});
      program.least_offset = std::min(program.least_offset, offset);
      program.end_offset = std::max(program.end_offset, offset + kStep);
    }
  }
  return program;
}

template struct LaneProgram<float>;
template struct LaneProgram<double>;

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
