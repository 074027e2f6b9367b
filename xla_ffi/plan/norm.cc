// Planners for normalization and its gradient.
#include <vector>

#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"
#include "xla_ffi/plan/walk_builder.h"

namespace jaxgrad {
namespace {

// Sorts x's axes into those of the plan, from the innermost out.
void arrange(Normalization& plan, const Array& x, const Array& scale, Ints reduced) {
  int axis = x.rank();
  const auto take = [&](bool is_reduced, bool scale_varies) {
    int64_t size = 1;
    for (; axis > 0; size *= x.dims[--axis]) {
      const bool fits =
          contains(reduced, axis - 1) == is_reduced && (scale.dims[axis - 1] > 1) == scale_varies;
      if (!fits && x.dims[axis - 1] > 1) break;
    }
    return size;
  };
  const int64_t kept_run = take(false, false);
  plan.run = kept_run > 1 ? kept_run : take(true, false);
  plan.members = take(true, true);
  plan.groups = take(false, true);
  plan.rows = kept_run > 1 ? 1 : take(true, false);
  const bool is_layer = kept_run > 1 || plan.rows * plan.run == 1;
  plan.over = is_layer ? Normalization::Over::kMembers : Normalization::Over::kMembersAndRuns;
  if (plan.has_lines()) plan.rows = take(false, false);

  WalkBuilder<1> sets;
  while (axis-- > 0) {
    require(x.dims[axis] == 1 || !contains(reduced, axis), "the kernel has no loop for axes ",
            reduced, " of ", x.dims, " with a scale of ", scale.dims);
    sets.add(x.dims[axis], {forward_if(scale.dims[axis] > 1)});
  }
  plan.sets = sets.finish(0);
  const int64_t most = plan.has_lines() ? plan.kMostInLine : plan.kMostMembers;
  require(plan.members <= most, "the kernel takes a scale of at most ", most,
          " along the normalized axes, got ", plan.members);
}

// `inputs` are x, the scale and the bias, and `statistics` the mean and the variance.
std::optional<Normalization> normalization(const Call& call, const Array* inputs,
                                           const Array* statistics) {
  const Array &x = inputs[0], &scale = inputs[1];
  const Ints axes = call.attributes[0];
  require_axes(axes, x.rank(), "axes");
  require_broadcasts(scale, x, "the scale");
  std::vector<int64_t> kept(x.dims.begin(), x.dims.end());
  for (const int64_t axis : axes) kept[axis] = 1;
  const int64_t activation = scalar(call.attributes[2], "activation");
  require(0 <= activation && activation <= 2, "activation must be 0, 1 or 2, got ", activation);

  Normalization plan{};
  plan.centres = flag(scalar(call.attributes[1], "centres"), "centres");
  plan.epsilon = static_cast<float>(call.reals[0]);
  plan.activation = static_cast<Normalization::Activation>(activation);
  plan.x = typed(x, x.dims, "x");
  plan.scale = floats(scale, scale.dims, "the scale");
  plan.bias = floats(inputs[2], scale.dims, "the bias");
  plan.mean = floats(statistics[0], kept, "the mean");
  plan.variance = floats(statistics[1], kept, "the variance");
  if (!has_work(x, call.results[1]) || x.size() == 0) return {};
  arrange(plan, x, scale, axes);
  return plan;
}

}  // namespace

std::optional<Plan> plan_norm(const Call& call) {
  require_arity(call, call.operands.size() == 4 ? 4 : 3, 3);
  const Ints dims = call.operands[0].dims;
  const Typed y = typed(call.results[0], dims, "y");
  const Typed residual =
      call.operands.size() == 4 ? typed(call.operands[3], dims, "the residual") : Typed{};
  const auto plan = normalization(call, &call.operands[0], &call.results[1]);
  if (!plan) return {};
  return NormPlan{*plan, residual, y};
}

std::optional<Plan> plan_norm_grad(const Call& call) {
  require_arity(call, call.operands.size() == 7 ? 7 : 6, 3);
  const Ints dims = call.operands[3].dims, weights = call.operands[4].dims;
  const Typed dy = typed(call.operands[0], dims, "dy"), dx = typed(call.results[0], dims, "dx");
  const Typed addend =
      call.operands.size() == 7 ? typed(call.operands[6], dims, "the addend") : Typed{};
  float *dscale = floats(call.results[1], weights, "the scale's gradient"),
        *dbias = floats(call.results[2], weights, "the bias's gradient");
  const auto plan = normalization(call, &call.operands[3], &call.operands[1]);
  if (!plan) return {};
  return NormGradPlan{*plan, dy, addend, dx, dscale, dbias};
}

}  // namespace jaxgrad
