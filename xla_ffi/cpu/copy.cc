// Expand and reverse.
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/walk_copy.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// The bytes that stay in one piece.
int64_t item_bytes(const CopyPlan& plan) {
  return plan.walk.axes[0].stride[0] == 1 ? plan.walk.axes[0].size : 1;
}

// Whether a step takes no more than one item, and so has nothing to rearrange.
bool has_long_items(const CopyPlan& plan) { return 2 * item_bytes(plan) > kVectorBytes; }

}  // namespace

void run(const CopyPlan& plan, const Threads& threads) {
  if (has_long_items(plan)) {
    const auto as_loaded = [](Raw<kVectorBytes> v) { return v; };
    return copy_walk<kVectorBytes>(plan, CopySteps(plan, kVectorBytes), as_loaded, threads);
  }
  if constexpr (kVectorBytes > Spread::kSourceBytes) {
    if (const CopySteps steps(plan, kVectorBytes); steps.span() <= Spread::kSourceBytes) {
      const Spread spread([&](int byte) { return steps.source_lane(byte, 1); });
      return copy_walk<Spread::kSourceBytes>(plan, steps, spread, threads);
    }
  }
  visit_unit(item_bytes(plan), [&]<int Unit>(std::integral_constant<int, Unit>) {
    constexpr int kBytes = Shuffle<Unit>::kBytes;
    const CopySteps steps(plan, kBytes);
    const Shuffle<Unit> shuffle(Unit, [&](int lane) { return steps.source_lane(lane, Unit); });
    copy_walk<kBytes>(plan, steps, [shuffle](Raw<kBytes> v) { return shuffle.pick(v); }, threads);
  });
}

const char* strategy(const CopyPlan& plan) {
  return has_long_items(plan) ? "copy rows" : "shuffle small items";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
