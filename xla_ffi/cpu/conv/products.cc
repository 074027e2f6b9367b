#include "xla_ffi/cpu/conv/products.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// So many rows hide the latency of an addition, and leave a register for each one's address.
constexpr int kMostRows = 9, kFewRows = 3;
// Terms are taken in blocks, whose factors stay in the L1 cache while all rows use them. That also
// keeps each running sum short.
constexpr int64_t kBlockBytes = 16 << 10, kBlockTerms = 256;

// Lists the lattice's first `rank` progressions, and gives the end of the list.
Link* tabulate_links(const Lattice& lattice, int rank, Link* table) {
  int64_t size = 1;
  table[0] = lattice.first;
  for (int a = rank - 1; a >= 0; --a) {
    const auto [count, step] = lattice.along[a];
    for (int64_t i = size; i < size * count; ++i) {
      table[i] = {table[i - size].x + step.x, table[i - size].other + step.other};
    }
    size *= count;
  }
  return table + size;
}

// Runs of terms, each with the progression `run`.
struct Block {
  const Link *begin, *end;
  Progression run;
  bool starts;
};

// Rows past the first `count` repeat the last, and are not stored.
template <typename R, int kRows, int kWidth, bool kBroadcasts>
JAXGRAD_INLINE inline void add_rows(const R* x, const R* factors, R* sums, const Link* rows,
                                    int64_t count, const Block& block) {
  using V = Vector<R>;
  V totals[kRows][kWidth] = {};
  const R* from[kRows];
  unrolled<kRows>([&](auto r)
                      JAXGRAD_INLINE { from[r] = x + rows[std::min<int64_t>(r, count - 1)].x; });
  const int64_t x_step = block.run.step.x, factor_step = block.run.step.other;
  for (const Link* term = block.begin; term != block.end; ++term) {
    const R *factor = factors + term->other, *last = factor + (block.run.count - 1) * factor_step;
    for (int64_t at = term->x;; at += x_step, factor += factor_step) {
      asm("" : "+r"(at));  // One index for all rows, where the compiler would step each address.
      V by[kWidth];
      unrolled<kWidth>([&](auto v) JAXGRAD_INLINE { by[v] = load(factor + v * kLanes<R>); });
      unrolled<kRows>([&](auto r) JAXGRAD_INLINE {
        unrolled<kWidth>([&](auto v) JAXGRAD_INLINE {
          if constexpr (kBroadcasts) {
            totals[r][v] += from[r][at] * by[v];
          } else {
            totals[r][v] += load(from[r] + at + v * kLanes<R>) * by[v];
          }
        });
      });
      if (factor == last) break;
    }
  }
  const bool starts = block.starts;
  unrolled<kRows>([&](auto r) JAXGRAD_INLINE {
    if (r >= count) return;
    V* to = reinterpret_cast<V*>(sums + rows[r].other);
    unrolled<kWidth>([&](auto v)
                         JAXGRAD_INLINE { to[v] = starts ? totals[r][v] : to[v] + totals[r][v]; });
  });
}

template <typename R, int kWidth, bool kBroadcasts>
[[gnu::noinline]] void add_block(const R* x, const R* factors, R* sums, const Link* rows,
                                 const Link* end, const Block block) {
  constexpr int kRows = std::min(kMostRows, kRegistersForSums / kWidth);
  if constexpr (kTuned && kRows > kFewRows) {
    for (; end - rows > kRows / 2; rows += std::min<int64_t>(kRows, end - rows)) {
      add_rows<R, kRows, kWidth, kBroadcasts>(x, factors, sums, rows, end - rows, block);
    }
  }
  for (; rows != end; rows += std::min<int64_t>(kFewRows, end - rows)) {
    add_rows<R, kFewRows, kWidth, kBroadcasts>(x, factors, sums, rows, end - rows, block);
  }
}

}  // namespace

template <typename R>
void add_products(const Products<R>& p) {
  // The innermost progression that has several terms needs no table.
  int rank = 3;
  while (rank > 0 && p.terms.along[rank].count == 1) --rank;
  const Progression run = p.terms.along[rank];
  Link *rows = p.tables, *runs = tabulate_links(p.rows, 4, rows);
  const Link* end = run.count ? tabulate_links(p.terms, rank, runs) : runs;

  const auto add = [&](int64_t skipped, const Block& block) {
    const R *x = p.x + skipped * run.step.x, *factors = p.factors + skipped * run.step.other;
    visit_width(p.width, [&](auto width) {
      (p.broadcasts ? add_block<R, width, true> : add_block<R, width, false>)(x, factors, p.sums,
                                                                              rows, runs, block);
    });
  };
  if (runs == end) return add(0, {runs, end, run, p.starts});

  const int64_t most = std::min(kBlockTerms, kBlockBytes / (p.width * kVectorBytes));
  const int64_t length = std::min(run.count, most);
  const int64_t together = ceil_div(end - runs, ceil_div(end - runs, most / length));
  for (int64_t skipped = 0; skipped < run.count; skipped += length) {
    const Progression piece{std::min(length, run.count - skipped), run.step};
    for (int64_t i = 0; i < end - runs; i += together) {
      add(skipped, {runs + i, runs + std::min<int64_t>(i + together, end - runs), piece,
                    p.starts && !skipped && !i});
    }
  }
}

template void add_products(const Products<float>&);
template void add_products(const Products<double>&);

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
