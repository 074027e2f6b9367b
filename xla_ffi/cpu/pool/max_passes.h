// Maxima and their indices in small, regular windows: a pass along each axis of a padded stage.
#pragma once

#include <optional>

#include "xla_ffi/cpu/loops/stage.h"
#include "xla_ffi/cpu/runtime/kernels.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

struct MaxTiles {
  // Past this, scans are quicker, since their cost does not grow with a window.
  static constexpr int64_t kMostTaps = 16;

  // Nothing if the windows do not suit.
  static std::optional<MaxTiles> of(const MaxPoolPlan& plan, int64_t threads);

  // Lanes hold channels, or else each holds an example, with a vector for each of its channels.
  bool lanes_of_maps;
  int64_t groups, blocks;  // A block is some groups of lanes.
  int64_t width;           // The vectors at each position.
  Triple results, staged;  // A tile's extents.
};

void run(const MaxPoolPlan& plan, const MaxTiles& tiles, const Threads& threads);

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
