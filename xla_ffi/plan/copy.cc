// Planners for expand, its transpose reduce, reverse, and the limit they are measured against.
#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"
#include "xla_ffi/plan/walk_builder.h"

namespace jaxgrad {
namespace {

// Walks `full`, each element being `unit` wide, with `small` following.
Walk<1> broadcast_walk(const Array& small, const Array& full, int unit) {
  WalkBuilder<1> builder;
  builder.add(unit, {kForward});
  for (int i = full.rank() - 1; i >= 0; --i) {
    builder.add(full.dims[i], {forward_if(small.dims[i] != 1)});
  }
  return builder.finish();
}

CopyPlan copy_plan(const Walk<1>& walk, const Array& source, const Array& result) {
  int64_t origin = 0;
  for (int i = 0; i < walk.rank; ++i) {
    if (walk.axes[i].stride[0] < 0) origin -= (walk.axes[i].size - 1) * walk.axes[i].stride[0];
  }
  return {walk, static_cast<const std::byte*>(source.data), origin,
          static_cast<std::byte*>(result.data)};
}

}  // namespace

std::optional<Plan> plan_expand(const Call& call) {
  require_arity(call, 1, 1);
  const Array &x = call.operands[0], &y = call.results[0];
  require_alike(x, y);
  require_broadcasts(x, y, "the operand");
  if (!has_work(x, y)) return {};
  return ExpandPlan{copy_plan(broadcast_walk(x, y, x.item_bytes), x, y)};
}

std::optional<Plan> plan_reduce(const Call& call) {
  require_arity(call, 1, 2);
  const Array &y = call.operands[0], &x = call.results[0];
  require_inexact(y, "the operand");
  require_alike(y, x);
  require_broadcasts(x, y, "the result");
  const Scratch scratch = scratch_of(call);
  if (!has_work(y, x)) return {};
  return ReducePlan{
      real_type(y.dtype), broadcast_walk(x, y, components(y.dtype)), y.data, x.data, 1, scratch};
}

std::optional<Plan> plan_reverse(const Call& call) {
  require_arity(call, 1, 1);
  const Array &x = call.operands[0], &y = call.results[0];
  const Ints axes = call.attributes[0];
  require_alike(x, y);
  require_same_outside(x, y, 0, 0);
  require_axes(axes, x.rank(), "axes");
  if (!has_work(x, y)) return {};
  WalkBuilder<1> builder;
  builder.add(x.item_bytes, {kForward});
  for (int i = x.rank() - 1; i >= 0; --i) {
    builder.add(x.dims[i], {contains(axes, i) ? kBackward : kForward});
  }
  return ReversePlan{copy_plan(builder.finish(), x, y)};
}

std::optional<Plan> plan_limit(const Call& call) {
  LimitPlan plan{};
  int64_t total = 0;
  const auto fill = [&](std::span<const Array> arrays, LimitPlan::Buffer* buffers) {
    require(arrays.size() <= LimitPlan::kMaxBuffers, "expected at most ", LimitPlan::kMaxBuffers,
            " operands and as many results, got ", arrays.size());
    for (const Array& array : arrays) {
      require(array.item_bytes > 0, "every dtype must be of whole bytes");
      *buffers++ = {static_cast<std::byte*>(array.data), array.bytes()};
      total += array.bytes();
    }
  };
  fill(call.operands, plan.sources);
  fill(call.results, plan.results);
  if (total == 0) return {};
  return plan;
}

}  // namespace jaxgrad
