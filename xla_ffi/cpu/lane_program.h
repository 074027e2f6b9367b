// Range sums along an axis whose rows are short, as a list of shuffles.
#pragma once

#include <vector>

#include "xla_ffi/cpu/arithmetic.h"
#include "xla_ffi/cpu/ranges.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// Computes one block of outputs. Each of its vectors is a sum of taps: loads, shuffled so that a
// lane gets one of its sources or nothing.
template <typename R>
struct LaneProgram {
  struct Tap {
    Shuffle<4> pick;
  };
  struct Offset {
    int64_t value;
  };

  int64_t vectors = 0;  // Zero if there is no program.
  int64_t depth = 0;    // The taps of each vector. Those that it does not need pick nothing.
  std::vector<Tap> taps;
  std::vector<Offset> offsets;  // Where each tap loads from, counted from the block's first source.

  // A block is either some whole slabs or, if `periodic`, some periods of one. Sizes count lanes.
  bool periodic = false;
  int64_t block_outputs = 0, block_sources = 0;
  int64_t least_offset = 0, end_offset = 0;  // The bounds of the sources that a block picks.

  // The program for rows of `width` lanes, if it would beat a loop over the rows. The axis
  // will be run at most `piece` outputs at a time, for `slabs` slabs in all.
  static LaneProgram compile(const Ranges& ranges, int64_t width, int64_t piece, int64_t slabs);

 private:
  static LaneProgram for_block(const Ranges& ranges, int64_t width, int64_t rows, bool periodic);
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
