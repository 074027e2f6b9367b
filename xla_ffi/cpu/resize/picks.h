// A band along rows that are narrower than a vector, compiled to shuffles. Each vector of a line of
// results is a sum of terms: a load, a shuffle that gives a lane its source or zero, and weights.
#pragma once

#include <vector>

#include "xla_ffi/cpu/resize/rows.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

template <typename R>
class Picks {
  using V = Vector<R>;
  static constexpr int64_t kStep = kLanes<R>;

 public:
  static bool suits(const Band& band, int64_t width, int64_t lines) {
    // A longer sum is blocked, a longer program would not stay in the cache, and fewer lines would
    // not repay the compiling.
    constexpr int64_t kMaxTaps = 64, kMaxTerms = 8 << 10, kMinLines = 4;
    const int64_t loads = std::min(band.size / band.count + 2, kStep / width + 2);
    return width < kStep && lines >= kMinLines && band.taps <= kMaxTaps &&
           ceil_div(band.count * width, kStep) * band.taps * loads <= kMaxTerms;
  }

  Picks(const Band& band, int64_t width) {
    for (int64_t first = 0, j = 0, column = 0; first < band.count * width; first += kStep) {
      starts_.push_back({terms_.size()});
      int64_t sources[kStep], lengths[kStep] = {};
      const R* weights[kStep];
      for (int lane = 0; lane < kStep && j < band.count; ++lane) {
        const Band::Run run = band.clipped(band.runs[j], band.sources<int64_t>({j, j + 1}, 1));
        sources[lane] = run.begin * width + column;
        lengths[lane] = run.length;
        weights[lane] = static_cast<const R*>(band.weights) + j * band.taps;
        only_picks_ &= run.length == 0 || (run.length == 1 && *weights[lane] == 1);
        if (++column == width) column = 0, ++j;
      }
      // Each term begins at the least source that is still wanted, and serves every lane in reach.
      int64_t least = band.sources<int64_t>({first / width, first / width + 1}, 1).begin * width;
      do {
        for (int lane = 0, seen = 0; lane < kStep; ++lane) {
          if (lengths[lane] && (!seen++ || sources[lane] < least)) least = sources[lane];
        }
        V factors{};
        const Shuffle<4> pick(sizeof(R), [&](int lane) -> int64_t {
          if (!lengths[lane] || sources[lane] - least >= kStep) return kNoLane;
          --lengths[lane];
          factors[lane] = *weights[lane]++;
          return std::exchange(sources[lane], sources[lane] + width) - least;
        });
        terms_.push_back({pick, factors});
        loads_.push_back({least});
      } while (std::any_of(lengths, lengths + kStep, [](int64_t n) { return n > 0; }));
    }
    starts_.push_back({terms_.size()});
  }

  // Writes elements `part` of some lines, which start a vector. A line of `from` holds its sources
  // from element `origin` on, and has a vector to spare. Each vector of results is made for all the
  // lines in turn, so that its terms stay in registers.
  template <typename From, typename To>
  [[gnu::noinline]] void run(const From* from, int64_t origin, To* to, const Bounds<int64_t> part,
                             const Strided lines, const Offsets<2> ahead) const {
    // The last vector comes first. If lines lie end to end, the next then covers its excess.
    const int64_t size = part.size(), vectors = ceil_div(size, kStep);
    const int64_t roomy =
        lines.to == size ? lines.size - ceil_div(vectors * kStep - size, size) : 0;
    for (int64_t turn = 0; turn < vectors; ++turn) {
      const int64_t vector = turn ? turn - 1 : vectors - 1, lanes = size - vector * kStep;
      const size_t first = starts_[part.begin / kStep + vector].term,
                   count = starts_[part.begin / kStep + vector + 1].term - first;
      const Term* const terms = &terms_[first];
      const Load* const loads = &loads_[first];
      const int64_t whole = lanes >= kStep ? lines.size : std::max<int64_t>(roomy, 0);
      const From* in = from + (loads[0].offset - origin);
      To* out = to + vector * kStep;
      int64_t line = 0;
      // Takes the lines that are left. `sum` is given where a vector's first term loads from.
      const auto for_lines = [&](auto sum) JAXGRAD_INLINE {
        for (; line < whole; ++line, in += lines.from, out += lines.to) {
          prefetch_at(in, ahead[0]), prefetch_at(out, ahead[1]);
          store(out, sum(in));
        }
        for (; line < lines.size; ++line, in += lines.from, out += lines.to)
          store(out, sum(in), lanes);
      };
      const auto of_few = [&]<int kCount>(std::integral_constant<int, kCount>,
                                          auto combine) JAXGRAD_INLINE {
        Term held[kCount];
        int64_t offsets[kCount];
        unrolled<kCount>([&](auto k) JAXGRAD_INLINE {
          held[k] = terms[k], offsets[k] = k ? loads[k].offset - loads[0].offset : 0;
        });
        for_lines([&](const From* in) JAXGRAD_INLINE {
          V sum{};
          unrolled<kCount>([&](auto k) JAXGRAD_INLINE {
            sum = combine(sum, held[k].pick(load(in + offsets[k])), held[k].factors);
          });
          return sum;
        });
      };
      // Lines share the loads of many terms instead.
      const auto of_many = [&](auto combine) JAXGRAD_INLINE {
        const auto add = [&]<int kLines>(V(&sums)[kLines], const From* first) JAXGRAD_INLINE {
          for (size_t k = 0; k < count; ++k) {
            const Term term = terms[k];
            const From* const at = first + (loads[k].offset - loads[0].offset);
            unrolled<kLines>([&](auto i) JAXGRAD_INLINE {
              sums[i] = combine(sums[i], term.pick(load(at + i * lines.from)), term.factors);
            });
          }
        };
        for (; line + 4 <= lines.size; line += 4, in += 4 * lines.from, out += 4 * lines.to) {
          V sums[4] = {};
          add(sums, in);
          unrolled<4>([&](auto i) JAXGRAD_INLINE {
            if (ahead[0]) prefetch_at(in, ahead[0] + i * lines.from);
            if (ahead[1]) prefetch_at(out, ahead[1] + i * lines.to);
            store(out + i * lines.to, sums[i], line + i < whole ? kStep : lanes);
          });
        }
        for_lines([&](const From* first) JAXGRAD_INLINE {
          V sums[1] = {};
          add(sums, first);
          return sums[0];
        });
      };
      // The nearest element keeps its bits.
      const auto keep = [](V sum, V v, V)
                            JAXGRAD_INLINE { return as<V>(as<Bits<R>>(sum) | as<Bits<R>>(v)); };
      const auto weigh = [](V sum, V v, V factors) JAXGRAD_INLINE { return sum + v * factors; };
      if (kTuned && only_picks_ && count == 1) {
        of_few(std::integral_constant<int, 1>{}, keep);
      } else if (only_picks_) {
        of_many(keep);
      } else if (kTuned && count == 2) {
        of_few(std::integral_constant<int, 2>{}, weigh);
      } else if (kTuned && count == 3) {
        of_few(std::integral_constant<int, 3>{}, weigh);
      } else if (kTuned && count == 4) {
        of_few(std::integral_constant<int, 4>{}, weigh);
      } else {
        of_many(weigh);
      }
    }
  }

 private:
  struct Term {
    Shuffle<4> pick;
    V factors;
  };
  // Types of this build's own, for the reason in simd/vector.h.
  struct Load {
    int64_t offset;
  };
  struct Start {
    size_t term;
  };
  std::vector<Term> terms_;
  std::vector<Load> loads_;  // One for each term. They are kept apart for its alignment.
  std::vector<Start> starts_;
  bool only_picks_ = true;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
