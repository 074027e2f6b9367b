// Dense convolutions by minimal filtering.
#pragma once

#include "xla_ffi/cpu/conv/tiling.h"
#include "xla_ffi/cpu/runtime/threads.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// Each gives false if a result was not finite, and then leaves any values behind. A tile mixes its
// elements, so a NaN or an overflow may have reached results that direct sums would keep from it.
bool run_by_points(const ConvPlan& plan, Tiling tiling, const Threads& threads);
bool run_by_points(const ConvFilterGradPlan& plan, Tiling tiling, const Threads& threads);

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
