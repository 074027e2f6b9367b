// Planners for Hermitian completion (mirror) and its transpose (fold).
#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad {
namespace {

// Adds an axis outside those added so far.
void add_axis(MirroredAxes& run, int64_t size, bool negated) {
  if (size == 1) return;
  run.size *= size;
  if (!negated && run.rank > 0 && !run.axes[run.rank - 1].negated) {
    run.axes[run.rank - 1].size *= size;
    return;
  }
  require(run.rank < kMaxRank, "more than ", kMaxRank, " axes remain after merging");
  run.axes[run.rank++] = {size, negated};
}

// Elements are `unit` wide.
Hermitian hermitian(const Call& call, const Array& half, const Array& full, int unit) {
  const Ints axes = call.attributes[0];
  require_alike(call.operands[0], call.results[0]);
  require(!axes.empty(), "axes must not be empty");
  require_axes(axes, half.rank(), "axes");
  const int last = static_cast<int>(axes.back());
  require_same_outside(call.operands[0], call.results[0], last, last + 1);
  require(full.dims[last] > 0 && half.dims[last] == full.dims[last] / 2 + 1, "the half ", half.dims,
          " does not fit the full spectrum ", full.dims, " on axis ", last);

  Hermitian plan{{}, {}, half.dims[last], full.dims[last], unit};
  for (int i = half.rank() - 1; i >= 0; --i) {
    if (i == last) continue;
    const bool negated = contains(axes, i) && half.dims[i] > 2;  // Modulo 2, -k is k.
    if (i > last && !negated && plan.inner.rank == 0) {
      plan.item *= half.dims[i];
    } else {
      add_axis(i > last ? plan.inner : plan.outer, half.dims[i], negated);
    }
  }
  return plan;
}

bool conjugates(const Call& call) {
  return flag(scalar(call.attributes[1], "conjugate"), "conjugate") &&
         is_complex(call.operands[0].dtype);
}

}  // namespace

std::optional<Plan> plan_mirror(const Call& call) {
  require_arity(call, 1, 1);
  const Array &half = call.operands[0], &full = call.results[0];
  const MirrorPlan plan{
      hermitian(call, half, full, half.item_bytes), conjugates(call) ? half.item_bytes : 0,
      static_cast<const std::byte*>(half.data), static_cast<std::byte*>(full.data)};
  if (!has_work(half, full)) return {};
  return plan;
}

std::optional<Plan> plan_fold(const Call& call) {
  require_arity(call, 1, 1);
  const Array &full = call.operands[0], &half = call.results[0];
  require_inexact(full, "the operand");
  const FoldPlan plan{hermitian(call, half, full, components(full.dtype)), real_type(full.dtype),
                      conjugates(call), full.data, half.data};
  if (!has_work(full, half)) return {};
  return plan;
}

}  // namespace jaxgrad
