// The planner for products of matrices.
#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad {

std::optional<Plan> plan_product(const Call& call) {
  const auto option = [&](int i) {
    return flag(scalar(call.attributes[i], kProductAttributes[i]), kProductAttributes[i]);
  };
  const bool has_bias = option(2), has_residual = option(3);
  require_arity(call, 2 + has_bias + has_residual, 1);
  const Array &a = call.operands[0], &b = call.operands[1], &y = call.results[0];
  require(a.rank() == 3 && y.rank() == 3, "a ", a.dims, " and y ", y.dims, " must have 3 axes");

  ProductPlan plan{};
  plan.a_is_transposed = option(0), plan.b_is_transposed = option(1), plan.rectifies = option(4);
  plan.batch = y.dims[0], plan.rows = y.dims[1], plan.columns = y.dims[2];
  plan.terms = a.dims[plan.a_is_transposed ? 1 : 2];
  const auto matrices = [&](const Array& array, int64_t rows, int64_t columns, bool is_transposed,
                            std::string_view name) {
    const int64_t dims[] = {plan.batch, is_transposed ? columns : rows,
                            is_transposed ? rows : columns};
    return typed(array, dims, name);
  };
  plan.a = matrices(a, plan.rows, plan.terms, plan.a_is_transposed, "a");
  plan.b = matrices(b, plan.terms, plan.columns, plan.b_is_transposed, "b");
  plan.y = typed(y, y.dims, "y");
  const int64_t one_row[] = {1, 1, plan.columns};
  if (has_bias) plan.bias = typed(call.operands[2], one_row, "the bias");
  if (has_residual) plan.residual = typed(call.operands.back(), y.dims, "the residual");
  if (!has_work(a, y)) return {};
  return plan;
}

}  // namespace jaxgrad
