// Whether minimal filtering pays, and how it is cut up: y into tiles, tiles into strips that are
// staged together, strips into blocks that are multiplied together, and both kinds of channels.
#pragma once

#include <optional>

#include "xla_ffi/cpu/conv/transforms.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// A filter is transformed so many vectors at a time, which then stay in the L1 cache.
inline constexpr int64_t kFilterRun = 8;

// The vectors of each array in a thread's workspace.
struct Footprint {
  int64_t x, y, filter;  // For each point. They are odd, so that points fall in different sets.
  int64_t stage, totals;
  int64_t all;
};

struct Tiling {
  static constexpr int64_t kMostChannels = 128;

  // None where direct sums are quicker.
  static std::optional<Tiling> of(const Convolution& conv, bool for_filter);

  // These cut further, to keep all threads busy, in ways that leave the order of every sum alone.
  void share_results(const Convolution& conv, int64_t threads);
  void share_filter(const Convolution& conv, int64_t copies, int64_t threads);

  std::array<Filtering, 3> axes;
  int64_t points;
  Triple tiles, strip;      // The tiles of an example, and of a strip.
  int64_t strips;           // Of all the examples that share a filter.
  int64_t blocks;           // Of those.
  int64_t most_tiles;       // In a block.
  int64_t depth, channels;  // The inputs of a slice, and the outputs of a band.
  int64_t slices, bands;    // Of a group.
  int64_t kept_slices;      // Of the transformed filter: one, or all for a band.
  int64_t cost;             // As bytes of memory that take as long to move.
  Footprint footprint;

  int64_t first_strip(int64_t block) const { return block * strips / blocks; }
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
