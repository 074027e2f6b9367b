// What the two ways to multiply matrices share.
#pragma once

#include "xla_ffi/cpu/loops/lines.h"

namespace jaxgrad::cpu::JAXGRAD_ISA::product {

struct Span {
  int64_t begin, count;
};

// a or b. Its own axis is y's rows or y's columns, and the other has the terms.
struct Side {
  Typed array;
  int64_t size, terms;
  bool has_terms_last;

  Extent block(int64_t batch, const Span& own, const Span& some) const {
    const int64_t start = batch * size * terms;
    if (has_terms_last)
      return {start + own.begin * terms + some.begin, own.count, some.count, terms};
    return {start + some.begin * size + own.begin, some.count, own.count, size};
  }
};

inline Side side_a(const ProductPlan& plan) {
  return {plan.a, plan.rows, plan.terms, !plan.a_is_transposed};
}
inline Side side_b(const ProductPlan& plan) {
  return {plan.b, plan.columns, plan.terms, plan.b_is_transposed};
}

// With so few rows or columns, a product takes the time that it takes to read the other side.
inline constexpr int64_t kFew = 4;
inline constexpr int64_t kMostColumns = 1024;  // In one call of `finish`.

// Applies the epilogue to a block of sums, in place, and stores it. `buffer` holds two lines.
void finish(const ProductPlan& plan, int64_t batch, const Span& rows, const Span& columns,
            const Lines& sums, float* buffer);

void run_on_few_rows(const ProductPlan& plan, const Threads& threads);
bool takes_pairs(const ProductPlan& plan);
void run_in_tiles(const ProductPlan& plan, const Threads& threads);

}  // namespace jaxgrad::cpu::JAXGRAD_ISA::product
