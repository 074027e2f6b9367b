// The inner loop of a resize.
#pragma once

#include "xla_ffi/cpu/loops/sums.h"
#include "xla_ffi/cpu/simd/stores.h"
#include "xla_ffi/plan/band.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

struct BandPart {
  const Band& band;
  Bounds<int64_t> sources, results;
};

// Steps through both arrays.
struct Strided {
  int64_t size = 1, from = 0, to = 0;
};

// Makes each row of `to` from rows of `from`, in each of some lines. Both begin where the part
// does.
template <typename From, typename To>
[[gnu::noinline]] void weigh_rows(const BandPart part, const From* from, To* to, const Strided rows,
                                  int64_t width, const Strided lines, const Offsets<2> ahead) {
  using R = Real<From>;
  constexpr int64_t kStep = kLanes<R>;
  // A loop along so short a row would be mostly bookkeeping, so that goes down the columns.
  constexpr int64_t kShortRow = 3 * kStep;
  const Band band = part.band;
  for (int64_t j = part.results.begin; j < part.results.end; ++j, to += rows.to) {
    const Band::Run run = band.clipped(band.runs[j], part.sources);
    const R* const weights = static_cast<const R*>(band.weights) + j * band.taps;
    const From* const first = from + (run.begin - part.sources.begin) * rows.from;
    const int64_t last_row = (run.length - 1) * rows.from;
    const auto each_line = [&](auto f) JAXGRAD_INLINE {
      for (int64_t i = 0; i < lines.size; ++i) f(first + i * lines.from, to + i * lines.to);
    };

    // `sum(row)` is given a function that loads a vector of row k.
    const auto fill = [&](auto sum) JAXGRAD_INLINE {
      const auto at = [&](const From* in, auto... lanes) JAXGRAD_INLINE {
        return sum([&](int k) JAXGRAD_INLINE { return load(in + k * rows.from, lanes...); });
      };
      if (width < kStep) {
        return each_line([&](const From* in, To* out)
                             JAXGRAD_INLINE { store(out, at(in, width), width); });
      }
      // A row's last vector overlaps the one before.
      const int64_t last = width - kStep;
      if (width <= kShortRow && lines.size > 1) {
        for (int64_t i = 0; i < width; i += kStep) {
          const From* in = first + std::min(i, last);
          To* out = to + std::min(i, last);
          for (int64_t n = lines.size; n > 0; --n, in += lines.from, out += lines.to) {
            prefetch_at(in, ahead[0]), prefetch_at(out, ahead[1]);
            store(out, at(in));
          }
        }
        return;
      }
      // A pass is short of at most one of its arrays, and of that mostly the last row that it
      // reads.
      each_line([&](const From* in, To* out) JAXGRAD_INLINE {
        const auto along = [&](auto prefetch) JAXGRAD_INLINE {
          for (int64_t i = 0; i < last; i += kStep) prefetch(i), store(out + i, at(in + i));
        };
        if (ahead[1]) {
          along([&](int64_t i) JAXGRAD_INLINE { prefetch_result(out, i); });
        } else if (ahead[0]) {
          along([&](int64_t i) JAXGRAD_INLINE { prefetch_at(in, ahead[0] + last_row, i); });
        } else {
          along([](int64_t) JAXGRAD_INLINE {});
        }
        store(out + last, at(in + last));
      });
    };
    const auto of_few = [&]<int kRows>(std::integral_constant<int, kRows>) JAXGRAD_INLINE {
      R held[kRows];
      unrolled<kRows>([&](auto k) JAXGRAD_INLINE { held[k] = weights[k]; });
      fill([&](auto row) JAXGRAD_INLINE {
        Vector<R> sum{};
        unrolled<kRows>([&](auto k) JAXGRAD_INLINE { sum += row(k) * held[k]; });
        return sum;
      });
    };
    if (run.length == 2) {
      of_few(std::integral_constant<int, 2>{});
    } else if (run.length == 1 && weights[0] == 1) {  // The nearest element keeps its bits.
      fill([](auto row) JAXGRAD_INLINE { return row(0); });
    } else if (kTuned && run.length == 1) {
      of_few(std::integral_constant<int, 1>{});
    } else if (kTuned && run.length == 4) {
      of_few(std::integral_constant<int, 4>{});
    } else if (kTuned && run.length == 3) {
      of_few(std::integral_constant<int, 3>{});
    } else {
      each_line([&](const From* in, To* out) JAXGRAD_INLINE {
        const auto add_group = [&](int64_t done, int64_t count, int64_t begin, int64_t end,
                                   auto use) JAXGRAD_INLINE {
          add_rows<From>(
              count, width, begin, end,
              [&](int64_t k) JAXGRAD_INLINE { return in + (done + k) * rows.from; },
              [&](int64_t k, Vector<R> v) JAXGRAD_INLINE { return v * weights[done + k]; }, use);
        };
        sum_across<R>(run.length, ceil_div(width, kStep), add_group,
                      [&](int64_t step, Vector<R> sum)
                          JAXGRAD_INLINE { store(out + step * kStep, sum, width - step * kStep); });
      });
    }
  }
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
