// Routes a product of matrices, and applies its epilogue.
#include "xla_ffi/cpu/product/product.h"

#include "xla_ffi/cpu/runtime/kernels.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

void product::finish(const ProductPlan& plan, int64_t batch, const Span& rows, const Span& columns,
                     const Lines& sums, float* buffer) {
  const Extent block{(batch * plan.rows + rows.begin) * plan.columns + columns.begin, rows.count,
                     columns.count, plan.columns};
  const float* bias = read_lines(plan.bias, {columns.begin, 1, columns.count, 0}, buffer).data;
  const bool rectifies = plan.rectifies;
  for (int64_t row = 0; row < rows.count && (bias || plan.residual.present || rectifies); ++row) {
    const Extent line{block.offset + row * block.pitch, 1, columns.count, 0};
    const float* residual = read_lines(plan.residual, line, buffer + kMostColumns).data;
    float* own = sums[row];
    for_vectors(0, columns.count, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
      Floats v = load(own + i);
      if (bias) v += get(bias + i, lanes);
      if (residual) v += get(residual + i, lanes);
      store(own + i, rectifies ? greater(Floats{}, v) : v);
    });
  }
  narrow(sums, plan.y, block);
}

void run(const ProductPlan& plan, const Threads& threads) {
  if (plan.rows <= product::kFew) return product::run_on_few_rows(plan, threads);
  product::run_in_tiles(plan, threads);
}

const char* strategy(const ProductPlan& plan) {
  if (plan.rows <= product::kFew) return "few rows";
  return product::takes_pairs(plan) ? "tiles of bfloat16 pairs" : "tiles";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
