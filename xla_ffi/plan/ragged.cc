// Planners for repeating by a count per element, and for its transpose.
#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad {
namespace {

// Any leading axes of the counts are batch axes, shared with the arrays. Elements are `unit` wide.
Ragged ragged(const Call& call, const Array& compact, const Array& expanded, int unit) {
  const Array& counts = call.operands[1];
  require_alike(call.operands[0], call.results[0]);
  require(counts.dtype == DType::kS32 || counts.dtype == DType::kS64,
          "counts must be int32 or int64");
  const int64_t wanted = scalar(call.attributes[0], "axis");
  require_axes(call.attributes[0], compact.rank(), "axis");
  const int axis = static_cast<int>(wanted), batch_rank = counts.rank() - 1;
  require_same_outside(call.operands[0], call.results[0], axis, axis + 1);
  require(0 <= batch_rank && batch_rank <= axis && counts.dims.back() == compact.dims[axis] &&
              std::equal(counts.dims.begin(), counts.dims.end() - 1, compact.dims.begin()),
          "counts ", counts.dims, " must have leading axes of ", compact.dims,
          " and then its axis ", axis);
  return {compact.size(0, batch_rank),
          compact.size(batch_rank, axis),
          compact.dims[axis],
          expanded.dims[axis],
          compact.size(axis + 1, compact.rank()) * unit,
          counts.data,
          counts.dtype == DType::kS64};
}

}  // namespace

std::optional<Plan> plan_ragged_expand(const Call& call) {
  require_arity(call, 2, 2);
  const Array &x = call.operands[0], &y = call.results[0];
  const RaggedExpandPlan plan{ragged(call, x, y, x.item_bytes),
                              static_cast<const std::byte*>(x.data),
                              static_cast<std::byte*>(y.data), scratch_of(call)};
  if (!has_work(x, y)) return {};
  return plan;
}

std::optional<Plan> plan_segment_sum(const Call& call) {
  require_arity(call, 2, 2);
  const Array &y = call.operands[0], &x = call.results[0];
  require_inexact(y, "the operand");
  const SegmentSumPlan plan{ragged(call, x, y, components(y.dtype)), real_type(y.dtype), y.data,
                            x.data, scratch_of(call)};
  if (!has_work(y, x)) return {};
  return plan;
}

}  // namespace jaxgrad
