// Reduce: one term, with no second factor.
#include "xla_ffi/cpu/loops/terms/shared_pass.h"
#include "xla_ffi/cpu/runtime/kernels.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// Longer runs of copies fill vectors well enough by themselves.
constexpr int64_t kMaxWindow = 16;
// And so do wider items.
constexpr int64_t kMaxItem = 4 * kLanes<float>;

// The sum of a few neighbouring copies of a narrow item is a pooling, with windows side by side.
// That adds whole rows before it shuffles, and fills each vector of results.
std::optional<PoolPlan> as_pooling(const ReducePlan& plan) {
  const Walk<1>& walk = plan.walk;
  PoolPlan pool{{plan.dtype, 1, 1, {}, plan.divisor, plan.source, plan.result}, {}};
  int i = 0;
  if (walk.axes[0].stride[0] != 0) pool.channels = walk.axes[i++].size;
  if (pool.channels > kMaxItem) return {};
  const int64_t longest =
      NarrowRows<float>::suits(pool.channels) ? std::max(kLanes<float>, 8) : kMaxWindow;
  // Axes that are summed and axes that are kept take turns.
  for (int axis = 2; i < walk.rank; i += 2, --axis) {
    if (axis < 0 || i + 1 == walk.rank || walk.axes[i].size > longest) return {};
    const int64_t window = walk.axes[i].size, count = walk.axes[i + 1].size;
    if (walk.axes[i].stride[0] != 0 || walk.axes[i + 1].stride[0] == 0) return {};
    pool.axes[axis] = {window * count, count, window, window};
  }
  return pool;
}

}  // namespace

void run(const ReducePlan& plan, const Threads& threads) {
  if (const auto pool = as_pooling(plan)) return run(*pool, threads);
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
  if (as_pooling(plan)) return "window sums";
  return summing(axes_of(plan.walk, 0), plan.dtype) == Summing::kLines ? "row sums" : "column sums";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
