// Planners for the sums behind softmax and cross-entropy, and their gradient.
#include <vector>

#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad {
namespace {

std::vector<int64_t> shape_of_rows(const Array& x) {
  require(x.rank() > 0, "x must have an axis");
  std::vector<int64_t> dims(x.dims.begin(), x.dims.end());
  dims.back() = 1;
  return dims;
}

Typed labels_of(const Array& labels, const Array& x) {
  if (labels.dtype != DType::kS32) return typed(labels, x.dims, "the labels");
  require_shape(labels, shape_of_rows(x), "integer labels");
  return {labels.dtype, labels.data, true};
}

void describe(Exponentials& plan, const Array& x, const Array& maxima) {
  plan.maxima = floats(maxima, shape_of_rows(x), "the maxima");
  plan.x = typed(x, x.dims, "x");
  plan.rows = maxima.size(), plan.width = x.dims.back();
}

}  // namespace

std::optional<Plan> plan_exp_sums(const Call& call) {
  const bool has_labels = call.operands.size() == 2;
  require_arity(call, 1 + has_labels, 2 + 2 * has_labels);
  const Array &x = call.operands[0], &maxima = call.results.back();
  ExpSumsPlan plan{};
  describe(plan, x, maxima);
  plan.sums = floats(call.results[0], maxima.dims, "the sums");
  if (has_labels) {
    plan.labels = labels_of(call.operands[1], x);
    plan.labelled = floats(call.results[1], maxima.dims, "the sums with labels");
    plan.label_sums = floats(call.results[2], maxima.dims, "the labels' sums");
  }
  if (!has_work(x, maxima)) return {};
  return plan;
}

std::optional<Plan> plan_exp_sums_grad(const Call& call) {
  const bool has_labels = call.operands.size() == 5;
  require_arity(call, 3 + 2 * has_labels, 1);
  const Array &maxima = call.operands[1 + has_labels], &x = call.operands[2 + has_labels];
  ExpSumsGradPlan plan{};
  describe(plan, x, maxima);
  plan.sums = floats(call.operands[0], maxima.dims, "the first cotangent");
  plan.dx = typed(call.results[0], x.dims, "dx");
  if (has_labels) {
    plan.labelled = floats(call.operands[1], maxima.dims, "the second cotangent");
    plan.labels = labels_of(call.operands[4], x);
  }
  if (x.size() == 0) return {};
  return plan;
}

}  // namespace jaxgrad
