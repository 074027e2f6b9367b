// Planners for a convolution and for its filter's gradient. The input's gradient is a convolution.
//
// The filter has the rank of x: its leading axes are x's or 1, and its channels are one axis.
#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad {
namespace {

// Keeps every position along a padded and dilated axis far from overflow.
constexpr int64_t kMaxExtent = int64_t{1} << 60;

Taps read_axis(const Call& call, int i, int64_t size, int64_t count, int64_t taps) {
  const auto& given = call.attributes;
  const Taps axis{size, count, taps, given[0][i], given[1][i], given[2][i], given[3][i]};
  const int64_t lengths[] = {count, taps, size};
  for (int k = 0; k < 3; ++k) {
    require(1 <= given[k][i] && given[k][i] < kMaxExtent / std::max<int64_t>(lengths[k], 1),
            kConvAttributes[k], " must be positive, and under 2^60 over an axis, got ", given[k]);
  }
  require(-kMaxExtent < axis.pad_low && axis.pad_low < kMaxExtent,
          "pad_low must be under 2^60 in size, got ", given[3]);
  return axis;
}

// One of the flags, which a target of version 1 may lack.
bool option(const Call& call, size_t i, bool otherwise = false) {
  if (i >= call.attributes.size()) return otherwise;
  return flag(scalar(call.attributes[i], kConvAttributes[i]), kConvAttributes[i]);
}

void append(Walk<1>& walk, int64_t size, int64_t stride) {
  require(walk.rank < kMaxRank, "there may be at most ", kMaxRank, " batch axes");
  walk.axes[walk.rank++] = {size, {stride}};
}

std::optional<Convolution> convolution(const Call& call, const Array& x, const Array& y,
                                       const Array& filter, const Array* bias) {
  require_real(x, "x");
  require_alike(x, y);
  require_alike(x, filter);
  const auto& given = call.attributes;
  const int rank = static_cast<int>(std::min<size_t>(given[0].size(), 4));
  require(1 <= rank && rank <= 3 && rank < x.rank(),
          "stride must hold 1 to 3 numbers, for axes of ", x.dims, ", got ", given[0]);
  for (int k = 1; k <= 3; ++k) {
    require(given[k].size() == given[0].size(), kConvAttributes[k],
            " must be as long as stride, got ", given[k]);
  }

  Convolution plan{};
  plan.dtype = x.dtype;
  plan.groups = scalar(given[4], "groups");
  plan.channels_last = option(call, 5), plan.flipped = option(call, 6);
  plan.swapped = option(call, 7), plan.direct = option(call, 8, true);
  require(!plan.swapped || plan.groups == 1, "swapped needs one group, got ", plan.groups);
  plan.x = x.data, plan.y = y.data, plan.filter = filter.data;

  const int leading = x.rank() - rank - 1, first = leading + !plan.channels_last;
  const int channel = plan.channels_last ? x.rank() - 1 : leading;
  require(
      plan.groups > 0 && x.dims[channel] % plan.groups == 0 && y.dims[channel] % plan.groups == 0,
      "groups must divide the channels of ", x.dims, " and ", y.dims, ", got ", plan.groups);
  plan.inputs = x.dims[channel] / plan.groups;
  plan.outputs = y.dims[channel] / plan.groups;
  require_same_outside(x, y, leading, x.rank());
  for (int i = 0; i < rank; ++i) {
    const int a = first + i;
    plan.axes[3 - rank + i] = read_axis(call, i, x.dims[a], y.dims[a], filter.dims[a]);
  }
  if (bias) {
    require_alike(x, *bias);
    for (int a = 0; a < x.rank(); ++a) {
      require(bias->dims[a] == (a < leading    ? filter.dims[a]
                                : a == channel ? y.dims[a]
                                               : 1),
              "the bias ", bias->dims, " must have the batch of the filter ", filter.dims,
              " and the channels of ", y.dims);
    }
    require(filter.size() > 0 || bias->size() == 0, "the filter is empty but the bias is not");
    plan.bias = bias->data;
  }
  if (!has_work(call.operands[0], call.results[0]) ||
      !has_work(call.operands[1], call.results[0])) {
    return {};
  }

  require(filter.dims[channel] % plan.inputs == 0 &&
              filter.dims[channel] / plan.inputs == y.dims[channel],
          "the filter ", filter.dims, " must have ", plan.inputs, " weights for each of ",
          y.dims[channel], " channels");
  for (int a = leading - 1; a >= 0; --a) {
    require(filter.dims[a] == 1 || filter.dims[a] == x.dims[a], "the filter ", filter.dims,
            " must broadcast to the batch of ", x.dims);
    if (x.dims[a] == 1) continue;
    append(filter.dims[a] == 1 ? plan.sharers : plan.sets, x.dims[a], x.size(a + 1, leading));
  }
  return plan;
}

}  // namespace

std::optional<Plan> plan_conv(const Call& call) {
  const bool has_bias = option(call, 9), has_residual = option(call, 10);
  require_arity(call, 2 + has_bias + has_residual, 1);
  const Array &y = call.results[0], &residual = call.operands.back();
  if (has_residual) {
    require_alike(residual, y);
    require_same_outside(residual, y, 0, 0);
  }
  const auto plan = convolution(call, call.operands[0], y, call.operands[1],
                                has_bias ? &call.operands[2] : nullptr);
  if (!plan) return {};
  return ConvPlan{*plan, has_residual ? residual.data : nullptr, option(call, 11)};
}

std::optional<Plan> plan_conv_filter_grad(const Call& call) {
  const bool has_bias = call.results.size() == 3;
  require_arity(call, 2, 2 + has_bias);
  const Scratch scratch = scratch_of(call);
  const auto plan = convolution(call, call.operands[0], call.operands[1], call.results[0],
                                has_bias ? &call.results[1] : nullptr);
  if (!plan) return {};
  return ConvFilterGradPlan{*plan, scratch};
}

}  // namespace jaxgrad
