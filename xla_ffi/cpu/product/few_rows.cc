// A few rows times a matrix, as in decoding. The matrix is read once, in order, where it lies.
#include "xla_ffi/cpu/product/product.h"
#include "xla_ffi/cpu/simd/transpose.h"

namespace jaxgrad::cpu::JAXGRAD_ISA::product {
namespace {

constexpr int64_t kLines = 4;  // Of the matrix, which are read side by side.
// Sums start again from zero after so many terms in a lane, which keeps them accurate.
constexpr int64_t kRun = 128, kMostTerms = kRun * kLanes<float>;

// A short group of lines repeats its last.
template <typename T>
struct Group {
  Group(const T* first, int64_t pitch, int64_t count) {
    unrolled<kLines>(
        [&](auto j) JAXGRAD_INLINE { lines[j] = first + std::min<int64_t>(j, count - 1) * pitch; });
    ahead = kLines * pitch;
  }
  JAXGRAD_INLINE Floats operator()(int j, int64_t i, auto lanes) const {
    prefetch_at(lines[j], ahead, i);
    return get(lines[j] + i, lanes);
  }
  const T* lines[kLines];
  int64_t ahead;
};

// sums[row][column] += a[row] . b[column]
template <typename T>
void add_dots(const Lines& a, int64_t rows, const T* b, const Extent& at, const Lines& sums) {
  for (int64_t column = 0; column < at.rows; column += kLines) {
    const Group<T> group(b + at.offset + column * at.pitch, at.pitch, at.rows - column);
    for (int64_t row = 0; row < rows; ++row) {
      Floats totals[kLines] = {};
      for_vectors(0, at.width, [&, own = a[row]](int64_t i, auto lanes) JAXGRAD_INLINE {
        unrolled<kLines>([&](auto j)
                             JAXGRAD_INLINE { totals[j] += load(own + i) * group(j, i, lanes); });
      });
      unrolled<kLines>([&](auto j)
                           JAXGRAD_INLINE { sums[row][column + j] += sum_of_lanes(totals[j]); });
    }
  }
}

// sums[row] += a[row][term] * b[term]
template <typename T>
void add_multiples(const Lines& a, int64_t rows, const T* b, const Extent& at, const Lines& sums) {
  for (int64_t term = 0; term < at.rows; term += kLines) {
    const int64_t count = std::min(kLines, at.rows - term);
    const Group<T> group(b + at.offset + term * at.pitch, at.pitch, count);
    for (int64_t row = 0; row < rows; ++row) {
      float factors[kLines];
      std::memcpy(factors, a[row] + term, sizeof(factors));
      for_vectors(0, at.width, [&, own = sums[row]](int64_t i, auto lanes) JAXGRAD_INLINE {
        Floats total = group(0, i, lanes) * factors[0];
        unrolled<kLines - 1>([&](auto j) JAXGRAD_INLINE {
          if (j + 1 < count) total += group(j + 1, i, lanes) * factors[j + 1];
        });
        store(own + i, load(own + i) + total);
      });
    }
  }
}

}  // namespace

void run_on_few_rows(const ProductPlan& plan, const Threads& threads) {
  const Side a = side_a(plan), b = side_b(plan);
  const int64_t traffic = plan.batch * plan.columns * plan.terms * item_bytes(plan.b);
  // Lines that run along the columns should be long, and the others need not come many at a time.
  const int64_t pieces = std::max(ceil_div(plan.columns, kMostColumns), threads.worth(traffic));
  const int64_t step = b.has_terms_last ? 64 : padded(ceil_div(plan.columns, pieces));
  const int64_t tasks = ceil_div(plan.columns, step),
                most = b.has_terms_last ? kMostTerms : kLines * kRun;
  parallel_for(threads, plan.batch * tasks, traffic, [&](int64_t begin, int64_t end) {
    Arena arena;
    const Lines rows = arena.lines(kLanes<float>, most), sums = arena.lines(kFew, step),
                recent = arena.lines(kFew, step), unturned = arena.lines(most, kFew);
    float* const buffer = arena.take(2 * kMostColumns);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t batch = i / tasks, first = i % tasks * step;
      const Span columns{first, std::min(step, plan.columns - first)};
      for (int64_t term = 0; term < plan.terms; term += most) {
        const Span terms{term, std::min(most, plan.terms - term)};
        const bool is_loaded = i > begin && first > 0 && terms.count == plan.terms;
        if (!is_loaded)
          widen(a.array, a.block(batch, {0, plan.rows}, terms), a.has_terms_last ? rows : unturned);
        if (!is_loaded && !a.has_terms_last) turn(unturned, terms.count, plan.rows, rows);

        const Lines& own = term ? recent : sums;
        std::memset(own.data, 0, plan.rows * own.pitch * sizeof(float));
        visit_typed(plan.b, [&]<typename T>(const T* data) {
          (b.has_terms_last ? add_dots<T> : add_multiples<T>)(rows, plan.rows, data,
                                                              b.block(batch, columns, terms), own);
        });
        for (int64_t at = 0; term && at < plan.rows * own.pitch; at += kLanes<float>)
          store(sums.data + at, load(sums.data + at) + load(own.data + at));
      }
      finish(plan, batch, {0, plan.rows}, columns, sums, buffer);
    }
  });
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA::product
