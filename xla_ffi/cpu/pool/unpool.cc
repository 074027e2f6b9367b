#include "xla_ffi/cpu/pool/unpool.h"

#include "xla_ffi/cpu/loops/walk_copy.h"
#include "xla_ffi/cpu/simd/arithmetic.h"
#include "xla_ffi/plan/walk_builder.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

bool is_repeat(const PoolGradPlan& plan) {
  const auto side_by_side = [](const Windows& w) {
    return w.window == w.stride && w.pad_low == 0 && w.size % w.stride == 0 &&
           w.size / w.stride == w.count;
  };
  // In half precision, a repeat converts each vector both ways, and a short row leaves lanes idle.
  const bool converts = plan.dtype == DType::kF16 || plan.dtype == DType::kBF16;
  if (converts && plan.axes[2].size * plan.channels < 4 * kLanes<float>) return false;
  return kTuned && plan.divisor != 0 && std::all_of(plan.axes, plan.axes + 3, side_by_side);
}

void unpool(const PoolGradPlan& plan, const Threads& threads) {
  visit_real(plan.dtype, [&]<typename T>(T) {
    constexpr int kBytes = kStoredBytes<T>;
    WalkBuilder<1> builder;
    builder.add(plan.channels * sizeof(T), {kForward});
    for (int i = 2; i >= 0; --i) {
      builder.add(plan.axes[i].window, {kStill});
      builder.add(plan.axes[i].count, {kForward});
    }
    builder.add(plan.batch, {kForward});
    const CopyPlan copy{builder.finish(), static_cast<const std::byte*>(plan.source), 0,
                        static_cast<std::byte*>(plan.result)};
    const CopySteps steps(copy, kBytes);
    const Shuffle<4> shuffle(sizeof(Real<T>),
                             [&](int lane) { return steps.source_lane(lane, sizeof(T)); });
    const auto scale = static_cast<Real<T>>(1 / plan.divisor);
    // Every sum starts from +0, as in XLA.
    const auto arrange = [=](Raw<kBytes> v) {
      return encode<T>((shuffle.pick(decode<T>(v)) + 0) * scale);
    };
    copy_walk<kBytes>(copy, steps, arrange, threads);
  });
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
