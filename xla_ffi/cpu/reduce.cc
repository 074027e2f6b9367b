// Reduce: one term, with no second factor.
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/terms.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

void run(const ReducePlan& plan, const Threads& threads) {
  Terms terms;
  terms.dense = axes_of(plan.walk, kDense);
  terms.a[0] = terms.b[0] = {plan.source, terms.dense, false};
  terms.axes[0] = axes_of(plan.walk, 0);
  terms.results[0] = plan.result;
  terms.divisor = plan.divisor;
  terms.scratch = plan.scratch;
  visit_real(plan.dtype, [&]<typename T>(T) { run_terms<T, Product::kNone>(terms, threads); });
}

const char* strategy(const ReducePlan& plan) {
  return summing(axes_of(plan.walk, 0), plan.dtype) == Summing::kLines ? "row sums" : "column sums";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
