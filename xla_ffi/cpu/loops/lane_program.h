// Range sums along an axis whose rows are short, as a list of shuffles.
#pragma once

#include <vector>

#include "xla_ffi/cpu/loops/ranges.h"
#include "xla_ffi/cpu/simd/arithmetic.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// Computes one block of outputs. Each of its vectors is a sum of taps. A tap adds a run of loads,
// each one row after the last, and shuffles their sum so that a lane gets its sources or nothing.
template <typename R>
struct LaneProgram {
  struct Tap {
    int64_t offset;  // Of the first load, counted from the block's first source.
    int32_t run;
    int32_t output;  // Where in the block its vector goes, or kMore if that has more taps.
  };
  static constexpr int32_t kMore = -1;

  // The last vector comes first, since it may run on into the next block. Empty if no program
  // suits.
  std::vector<Tap> taps;
  std::vector<Shuffle<4>> picks;  // One for each tap. They are kept apart for their alignment.

  // A block is either some whole slabs or, if `periodic`, some periods of one. Sizes count lanes.
  bool periodic = false;
  int64_t block_outputs = 0, block_sources = 0;
  int64_t least_offset = 0, end_offset = 0;  // The bounds of what a block loads.

  // The program for rows of `width` lanes, if it would beat a loop over the rows. The axis
  // will be run at most `piece` outputs at a time, for `slabs` slabs in all.
  static LaneProgram of(const Ranges& ranges, int64_t width, int64_t piece, int64_t slabs);

 private:
  double cost() const;  // For each output.
  static LaneProgram compile(const Ranges& ranges, int64_t width, int64_t piece, int64_t slabs);
  static LaneProgram for_block(const Ranges& ranges, int64_t width, int64_t rows, bool periodic);
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
