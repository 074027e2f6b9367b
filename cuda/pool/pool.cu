// Routes pooling and its gradient to the strategies of pool.cuh, or to a plainer kernel.
#include "cuda/pool/pool.cuh"

#include "xla_ffi/plan/walk_builder.h"

namespace jaxgrad::cuda {
namespace {

// A window's innermost run must fill a sector for the plainer kernels to be the faster.
constexpr int64_t kMinRunBytes = 32;

// Windows that cover the map exactly, without overlap, make pooling a reduction and its gradient a
// scaled broadcast.
bool is_plain(const Pooling& plan) {
  for (const Windows& axis : plan.axes) {
    const bool partitions = axis.window == axis.stride && axis.pad_low == 0 &&
                            axis.size % axis.stride == 0 && axis.size / axis.stride == axis.count;
    if (!partitions) return false;
  }
  const int64_t element_bytes =
      visit_real(plan.dtype, [](auto element) { return sizeof(element); });
  return plan.divisor != 0 && plan.axes[2].window * plan.channels * element_bytes >= kMinRunBytes;
}

// The map, with the means as its first follower. Any other follower stays still.
template <int N>
Walk<N> plain_walk(const Pooling& plan) {
  WalkBuilder<N> builder;
  builder.add(plan.channels, {kForward});
  for (int i = 2; i >= 0; --i) {
    builder.add(plan.axes[i].window, {kStill});
    builder.add(plan.axes[i].count, {kForward});
  }
  builder.add(plan.batch, {kForward});
  return builder.finish(1);
}

void enqueue_gather(const Gather& gather, Scratch scratch, Queue& queue) {
  if (enqueue_pool_strips(gather, queue) || enqueue_pool_slides(gather, queue)) return;
  if (!enqueue_pool_tiles(gather, queue)) enqueue_pool_windows(gather, scratch, queue);
}

}  // namespace

void enqueue(const PoolPlan& plan, Queue& queue) {
  if (!is_plain(plan)) return enqueue_gather({plan, true}, plan.scratch, queue);
  enqueue(ReducePlan{plan.dtype, plain_walk<1>(plan), plan.source, plan.result, plan.divisor,
                     plan.scratch},
          queue);
}

void enqueue(const PoolGradPlan& plan, Queue& queue) {
  if (!is_plain(plan)) return enqueue_gather({plan, false}, {}, queue);
  enqueue_scaled({plan.dtype, plain_walk<2>(plan), plan.source, nullptr, plan.result, {}},
                 1 / plan.divisor, queue);
}

}  // namespace jaxgrad::cuda
