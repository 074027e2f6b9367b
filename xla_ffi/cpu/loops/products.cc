#include "xla_ffi/cpu/loops/products.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

#ifdef __AVX512BW__
constexpr bool kHasPairs = true;

// In assembly, since the rest of this build runs on processors that lack it.
JAXGRAD_INLINE inline void add_pair(Floats& total, float x, Floats factors) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(_mm512_set1_ps(x)), "v"(factors));
}
#else
constexpr bool kHasPairs = false;
[[maybe_unused]] void add_pair(Floats&, float, Floats) {}
#endif

// Terms are taken in blocks, whose factors stay in the L1 cache while all rows use them. That also
// keeps each running sum short.
constexpr int64_t kBlockBytes = 16 << 10, kBlockTerms = 256;
constexpr int64_t kShortRun = 8;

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
  Prefetcher* ahead;
};

// Rows past the first `count` repeat the last, and are not stored.
template <typename R, int kRows, int kWidth, Operand kOperand>
JAXGRAD_INLINE inline void add_rows(const R* x, const R* factors, R* sums, const Link* rows,
                                    int64_t count, const Block& block) {
  using V = Vector<R>;
  block.ahead->advance((block.end - block.begin) * block.run.count * kRows * kWidth);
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
          if constexpr (kOperand == Operand::kPair) {
            add_pair(totals[r][v], from[r][at], by[v]);
          } else if constexpr (kOperand == Operand::kNumber) {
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

template <typename R, int kWidth, Operand kOperand>
[[gnu::noinline]] void add_block(const R* x, const R* factors, R* sums, const Link* rows,
                                 const Link* end, const Block block) {
  // So many rows hide the latency of an addition, and leave a register for each one's address.
  // Dense rows mostly come in fours, and those of a depthwise filter in threes.
  constexpr bool kIsDense = kOperand != Operand::kVectors;
  constexpr int kRows = std::min(kIsDense ? 8 : 9, kRegistersForSums / kWidth);
  constexpr int kFewRows = std::min(kIsDense ? 4 : 3, kRows);
  if constexpr (kTuned && kRows > kFewRows) {
    const auto waste = [](int64_t count, int group) { return (group - count % group) % group; };
    for (int64_t left; (left = end - rows) > kFewRows; rows += std::min<int64_t>(kRows, left)) {
      if (left < 2 * kRows && waste(left, kFewRows) < waste(left, kRows) &&
          (left < kRows || waste(left, kFewRows) < waste(left - kRows, kFewRows))) {
        break;
      }
      add_rows<R, kRows, kWidth, kOperand>(x, factors, sums, rows, left, block);
    }
  }
  for (; rows != end; rows += std::min<int64_t>(kFewRows, end - rows)) {
    add_rows<R, kFewRows, kWidth, kOperand>(x, factors, sums, rows, end - rows, block);
  }
}

template <typename R, int kWidth>
auto block_function(Operand operand) {
  if constexpr (kHasPairs && sizeof(R) == 4) {
    if (operand == Operand::kPair) return &add_block<R, kWidth, Operand::kPair>;
  }
  return operand == Operand::kVectors ? &add_block<R, kWidth, Operand::kVectors>
                                      : &add_block<R, kWidth, Operand::kNumber>;
}

}  // namespace

bool multiplies_pairs([[maybe_unused]] DType dtype) {
#ifdef __AVX512BW__
  // AMD's cores take a pair as fast as a float. Intel's are said not to, and were not measured.
  return dtype == DType::kBF16 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void pair_up(float* stage, int64_t size, int64_t distance) {
  const auto pair = [](Floats low, Floats high) {
    return as<Floats>(as<Words>(low) >> 16 | as<Words>(high));
  };
  int64_t i = 0;
  for (; i + distance + kLanes<float> <= size; i += kLanes<float>)
    store(stage + i, pair(load(stage + i), load(stage + i + distance)));
  if (const int64_t rest = size - distance - i; rest > 0)
    store(stage + i, pair(load(stage + i), load(stage + i + distance, rest)));
}

template <typename R>
void add_products(const Products<R>& p) {
  // The innermost progression that has several terms needs no table. If it is short, as an image's
  // channels are, a longer one takes its place.
  Lattice terms = p.terms;
  int rank = 3;
  while (rank > 0 && terms.along[rank].count == 1) --rank;
  if (rank == 3 && terms.along[3].count < std::min(kShortRun, terms.along[2].count))
    std::swap(terms.along[2], terms.along[3]);
  const Progression run = terms.along[rank];
  Link *rows = p.tables, *runs = tabulate_links(p.rows, 4, rows);
  const Link* end = run.count ? tabulate_links(terms, rank, runs) : runs;

  const auto add = [&](int64_t skipped, const Block& block) {
    const R *x = p.x + skipped * run.step.x, *factors = p.factors + skipped * run.step.other;
    visit_width(p.width, [&](auto width) {
      block_function<R, width>(p.operand)(x, factors, p.sums, rows, runs, block);
    });
  };
  if (runs == end) return add(0, {runs, end, run, p.starts, p.ahead});

  const int64_t most = std::min(kBlockTerms, kBlockBytes / (p.width * kVectorBytes));
  const int64_t length = std::min(run.count, most);
  const int64_t together = ceil_div(end - runs, ceil_div(end - runs, most / length));
  for (int64_t skipped = 0; skipped < run.count; skipped += length) {
    const Progression piece{std::min(length, run.count - skipped), run.step};
    for (int64_t i = 0; i < end - runs; i += together) {
      add(skipped, {runs + i, runs + std::min<int64_t>(i + together, end - runs), piece,
                    p.starts && !skipped && !i, p.ahead});
    }
  }
}

void add_products(const Matrices& m) {
  const auto link = [&](const Matrices::Side& side) {
    return Link{static_cast<int32_t>(side.x_step), m.width * kLanes<float>};
  };
  Link rows[Matrices::kMostRows], first{};
  const Link* end = tabulate_links({{}, {{m.rows.count, link(m.rows)}}}, 1, rows);
  const Block block{&first, &first + 1, {m.terms.count, link(m.terms)}, m.starts, m.ahead};
  visit_width(m.width, [&](auto width) {
    for (int64_t i = 0; i < m.count; ++i) {
      add_block<float, width, Operand::kNumber>(
          reinterpret_cast<const float*>(m.x + i * m.x_pitch),
          reinterpret_cast<const float*>(m.factors + i * m.factor_pitch),
          reinterpret_cast<float*>(m.sums + i * m.sum_pitch), rows, end, block);
    }
  });
}

void add_products(const MatrixProduct& m) {
  Link rows[Matrices::kMostRows], first{};
  const Link* end = tabulate_links({{}, {m.rows}}, 1, rows);
  const Block block{&first, &first + 1, m.terms, m.starts, m.ahead};
  for (int64_t at = 0, panels = ceil_div(m.width, kPanelWidth); panels > 0; --panels) {
    const int64_t width = ceil_div(m.width - at, panels), column = at * kLanes<float>;
    visit_width(static_cast<int>(width), [&](auto vectors) {
      block_function<float, vectors>(m.operand)(m.x, m.factors + column, m.sums + column, rows, end,
                                                block);
    });
    at += width;
  }
}

int64_t multiply_adds(int64_t rounds) {
  Floats totals[kRegistersForSums];
  unrolled<kRegistersForSums>([&](auto i) JAXGRAD_INLINE { totals[i] = Floats{} + 1.0f * i; });
  const Floats half = Floats{} + 0.5f;
  for (int64_t round = 0; round < rounds; ++round)
    unrolled<kRegistersForSums>([&](auto i)
                                    JAXGRAD_INLINE { totals[i] = totals[i] * half + half; });
  Floats sum{};
  unrolled<kRegistersForSums>([&](auto i) JAXGRAD_INLINE { sum += totals[i]; });
  asm volatile("" : : "m"(sum));
  return rounds * kRegistersForSums * kLanes<float>;
}

template void add_products(const Products<float>&);
template void add_products(const Products<double>&);

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
