// Planners for average pooling and its transpose.
#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"
#include "xla_ffi/plan/walk_builder.h"

namespace jaxgrad {
namespace {

// Keeps every sum of a size, a window, a stride and paddings far from overflow.
constexpr int64_t kMaxExtent = int64_t{1} << 60;

// One window that is the whole axis.
bool is_global(const Windows& axis) {
  return axis.count == 1 && axis.window == axis.size && axis.pad_low == 0;
}

Windows read_axis(const Call& call, size_t i, int64_t size, int64_t count) {
  const auto& attributes = call.attributes;
  const bool count_padding = flag(scalar(attributes[5], "count_padding"), "count_padding");
  Windows axis{
      size,         count, attributes[1][i], attributes[2][i], attributes[3][i], attributes[4][i],
      count_padding};
  const auto within = [](int64_t value, int64_t low) { return low <= value && value < kMaxExtent; };
  require(within(axis.window, 0), "window must be in [0, 2^60), got ", axis.window);
  require(within(axis.stride, 1), "stride must be in [1, 2^60), got ", axis.stride);
  require(within(axis.pad_low, 0) && within(axis.pad_high, 0), "padding must be in [0, 2^60), got ",
          axis.pad_low, " and ", axis.pad_high);
  if (size == 0 || count == 0) return axis;

  if (axis.adaptive()) {
    require(axis.stride == 1 && axis.pad_low == 0 && axis.pad_high == 0,
            "an adaptive axis takes no stride or padding");
    require(count < kMaxExtent / size, "an adaptive axis of ", size, " cannot have ", count,
            " bins");
    if (size % count == 0) axis.window = axis.stride = size / count;
    return axis;
  }
  // The last window may overhang the padding (ceil_mode).
  const int64_t padded = axis.pad_low + size + axis.pad_high;
  require(axis.window < padded + axis.stride, "window ", axis.window,
          " is larger than the padded axis ", padded, " by a stride or more");
  axis.window = std::min(axis.window, padded);  // What overhangs never counts.
  const int64_t room = padded - axis.window;
  require(count - 1 >= room / axis.stride && count - 1 <= ceil_div(room, axis.stride) &&
              (count - 1) * axis.stride < padded,
          "an axis of ", size, " does not have ", count, " windows of ", axis.window, " at stride ",
          axis.stride);
  if (count == 1) axis.stride = axis.window;  // It means nothing, so make it harmless.
  return axis;
}

std::optional<Pooling> pooling(const Call& call, const Array& map, const Array& means) {
  const Array &source = call.operands[0], &result = call.results[0];
  require_inexact(source, "the operand");
  require_alike(source, result);
  const int64_t first = scalar(call.attributes[0], "axis");
  const int pooled = static_cast<int>(std::min<size_t>(call.attributes[1].size(), 4));
  require(1 <= pooled && pooled <= 3, "window must hold 1 to 3 sizes, got ", call.attributes[1]);
  for (int i = 2; i <= 4; ++i) {
    require(call.attributes[i].size() == call.attributes[1].size(), kPoolAttributes[i],
            " must be as long as window, got ", call.attributes[i]);
  }
  require(0 <= first && first <= map.rank() - pooled, "axis ", first, " and ", pooled,
          " windows do not fit the shape ", map.dims);
  const int begin = static_cast<int>(first), end = begin + pooled;
  require_same_outside(source, result, begin, end);

  Pooling plan{real_type(map.dtype),
               map.size(0, begin),
               map.size(end, map.rank()) * components(map.dtype),
               {},
               static_cast<double>(scalar(call.attributes[6], "divisor")),
               source.data,
               result.data};
  Windows axes[3];
  for (int i = 0; i < pooled; ++i) {
    axes[i] = read_axis(call, i, map.dims[begin + i], means.dims[begin + i]);
  }
  if (!has_work(source, result)) return {};

  // Axes at either end that pool nothing join the batch or the channels; global neighbours merge.
  int low = 0, high = pooled, slot = 3;
  while (high - low > 1 && axes[low].identity()) plan.batch *= axes[low++].size;
  while (high - low > 1 && axes[high - 1].identity()) plan.channels *= axes[--high].size;
  for (int i = high - 1; i >= low; --i) {
    if (slot < 3 && is_global(axes[i]) && is_global(plan.axes[slot])) {
      Windows& inner = plan.axes[slot];
      inner.size = inner.window = inner.stride = inner.size * axes[i].size;
    } else {
      plan.axes[--slot] = axes[i];
    }
  }
  if (plan.divisor == 0) {
    plan.divisor = 1;
    for (const Windows& axis : plan.axes)
      plan.divisor *= static_cast<double>(axis.common_divisor());
  }
  return plan;
}

}  // namespace

std::optional<Plan> plan_pool(const Call& call) {
  require_arity(call, 1, 2);
  const Scratch scratch = scratch_of(call);
  const std::optional<Pooling> plan = pooling(call, call.operands[0], call.results[0]);
  if (!plan) return {};

  // Global pooling is a plain reduction.
  const Windows* axes = plan->axes;
  const auto is_unit = [](const Windows& axis) { return axis.size == 1 && axis.identity(); };
  if (is_unit(axes[0]) && is_unit(axes[1]) && is_global(axes[2])) {
    WalkBuilder<1> builder;
    builder.add(plan->channels, {kForward});
    builder.add(axes[2].size, {kStill});
    builder.add(plan->batch, {kForward});
    return ReducePlan{plan->dtype,  builder.finish(), plan->source,
                      plan->result, plan->divisor,    scratch};
  }
  return PoolPlan{*plan, scratch};
}

std::optional<Plan> plan_pool_grad(const Call& call) {
  require_arity(call, 1, 1);
  const std::optional<Pooling> plan = pooling(call, call.results[0], call.operands[0]);
  if (!plan) return {};
  return PoolGradPlan{*plan};
}

}  // namespace jaxgrad
