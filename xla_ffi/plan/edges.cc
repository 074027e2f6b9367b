// Planners for sums along edges, and for their two transposes. Ids are (batch axes, count), rows
// are (batch axes, rows, groups, width), and weights are (batch axes, count, groups).
#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad {
namespace {

// With room for a block of them, edges and rows are counted in an int32.
constexpr int64_t kMaxCount = INT32_MAX - (1 << 16);

bool begins_with(const Array& array, Ints dims) {
  return array.dims.size() >= dims.size() &&
         std::ranges::equal(dims, array.dims.first(dims.size()));
}

// Elements are `unit` wide.
Edges edges(const Call& call, const Array& x, const Array& y, int unit) {
  const Array &to = call.operands[1],
              *from = call.operands.size() > 2 ? &call.operands[2] : nullptr;
  require_alike(x, y);
  const int axis = to.rank() - 1;
  require(to.dtype == DType::kS32 && axis >= 0, "the ids must be int32, with an axis");
  require(x.rank() == axis + 3 && begins_with(x, to.dims.first(axis + !from)), "the rows ", x.dims,
          " do not fit the ids ", to.dims);
  require_same_outside(x, y, axis, axis + 1);
  require(!from || (from->dtype == DType::kS32 && std::ranges::equal(from->dims, to.dims)),
          "both ends of the edges must be int32 of one shape");
  require(std::max({to.size(), x.size(0, axis + 1), y.size(0, axis + 1)}) <= kMaxCount,
          "there must be under 2^31 - 2^16 ids and rows");
  const int64_t outside = call.attributes.empty() ? 0 : scalar(call.attributes[0], "outside");
  require(Edges::kZero <= outside && outside <= Edges::kNaN, "outside must be 0, 1 or 2, got ",
          outside);
  require(call.results[0].size() == 0 || (x.size() > 0 && y.size() > 0 && to.size() > 0),
          "an operand is empty but the result ", call.results[0].dims, " is not");
  return {real_type(x.dtype),
          to.size(0, axis),
          to.dims[axis],
          x.dims[axis],
          y.dims[axis],
          x.dims[axis + 1],
          x.dims[axis + 2] * unit,
          static_cast<const int32_t*>(from ? from->data : nullptr),
          static_cast<const int32_t*>(to.data),
          from != nullptr,
          static_cast<Edges::Outside>(outside)};
}

void require_weights(const Call& call, const Array& weights, const Edges& edges) {
  const Array &x = call.operands[0], &to = call.operands[1];
  require_real(x, "a weighted operand");
  require(weights.dtype == x.dtype && weights.rank() == to.rank() + 1 &&
              begins_with(weights, to.dims) && weights.dims.back() == edges.groups,
          "the weights ", weights.dims,
          " must have the operand's dtype, and one entry for each of ", edges.groups,
          " groups of each id ", to.dims);
}

}  // namespace

std::optional<Plan> plan_edge_sum(const Call& call) {
  require_arity(call, std::clamp<size_t>(call.operands.size(), 2, 4), 2);
  const Array &x = call.operands[0], &y = call.results[0];
  require_inexact(x, "the operand");
  EdgeSumPlan plan{edges(call, x, y, components(x.dtype)), x.data, nullptr, y.data,
                   scratch_of(call)};
  if (call.operands.size() == 4) {
    require_weights(call, call.operands[3], plan);
    plan.weights = call.operands[3].data;
  }
  if (y.size() == 0) return {};
  require(plan.scratch.bytes >= 256, "the scratch must be aligned, and have at least 256 bytes");
  return plan;
}

std::optional<Plan> plan_edge_take(const Call& call) {
  require_arity(call, 2, 1);
  const Array &y = call.operands[0], &x = call.results[0];
  const EdgeTakePlan plan{edges(call, x, y, x.item_bytes), static_cast<const std::byte*>(y.data),
                          static_cast<std::byte*>(x.data)};
  if (x.size() == 0) return {};
  return plan;
}

std::optional<Plan> plan_edge_dots(const Call& call) {
  require_arity(call, 4, 1);
  const Array &x = call.operands[0], &y = call.operands[3], &weights = call.results[0];
  const EdgeDotsPlan plan{edges(call, x, y, 1), x.data, y.data, weights.data};
  require_weights(call, weights, plan);
  if (weights.size() == 0) return {};
  return plan;
}

}  // namespace jaxgrad
