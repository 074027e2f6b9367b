// A band along rows that are narrower than a vector, compiled to shuffles. Each vector of a line of
// results is a sum of terms: a load, a shuffle that gives a lane its source or zero, and weights.
#pragma once

#include <array>
#include <vector>

#include "xla_ffi/cpu/simd/transpose.h"
#include "xla_ffi/plan/band.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

template <typename R>
class Picks {
  static constexpr int64_t kStep = kLanes<R>;

 public:
  // Lines that share the loads of a term. Fewer would not repay the compiling either.
  static constexpr int kLines = 4;

  static bool suits(const Band& band, int64_t width, int64_t lines) {
    // A longer sum is blocked, and a longer program would not stay in the cache.
    constexpr int64_t kMaxTaps = 64, kMaxTerms = 8 << 10;
    const int64_t loads = std::min(band.size / band.count + 2, kStep / width + 2);
    return width < kStep && lines >= kLines && band.taps <= kMaxTaps &&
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
      for (bool more = true; more;) {
        for (int lane = 0, seen = 0; lane < kStep; ++lane) {
          if (lengths[lane] && (!seen++ || sources[lane] < least)) least = sources[lane];
        }
        Vector<R> factors{};
        const Shuffle<4> pick(sizeof(R), [&](int lane) -> int64_t {
          if (!lengths[lane] || sources[lane] - least >= kStep) return kNoLane;
          --lengths[lane];
          factors[lane] = *weights[lane]++;
          return std::exchange(sources[lane], sources[lane] + width) - least;
        });
        more = std::any_of(lengths, lengths + kStep, [](int64_t n) { return n > 0; });
        terms_.push_back({pick, factors});
        loads_.push_back({least, more});
      }
    }
  }

  // Writes elements `part` of some lines, which start a vector. Each of `from` holds its line from
  // element `origin` on, and has a vector to spare. Meanwhile it asks for the memory in `ahead`.
  template <typename From, typename To>
  [[gnu::noinline]] void run(const std::array<const From*, kLines> from, int64_t origin,
                             const std::array<To*, kLines> to, const Bounds<int64_t> part,
                             Bounds<uintptr_t>& ahead) const {
    using V = Vector<R>;
    const auto each_vector = [&](auto combine) JAXGRAD_INLINE {
      const size_t first = starts_[part.begin / kStep].term;
      const Term* term = terms_.data() + first;
      const Load* next = loads_.data() + first;
      auto [wanted, last_wanted] = ahead;
      for (int64_t i = 0, size = part.size(); i < size; i += kStep) {
        V sums[kLines] = {};
        do {
          const int64_t at = next->offset - origin;
          unrolled<kLines>([&](auto line) JAXGRAD_INLINE {
            sums[line] = combine(sums[line], term->pick(load(from[line] + at)), term->factors);
          });
          ++term;
          if (wanted < last_wanted) prefetch_at(reinterpret_cast<const std::byte*>(wanted), 0);
          wanted += kCacheLineBytes;
        } while (next++->has_more);
        unrolled<kLines>([&](auto line)
                             JAXGRAD_INLINE { store(to[line] + i, sums[line], size - i); });
      }
      ahead.begin = wanted;
    };
    if (only_picks_) {  // The nearest element keeps its bits.
      each_vector([](V sum, V v, V)
                      JAXGRAD_INLINE { return as<V>(as<Bits<R>>(sum) | as<Bits<R>>(v)); });
    } else {
      each_vector([](V sum, V v, V factors) JAXGRAD_INLINE { return sum + v * factors; });
    }
  }

 private:
  struct Term {
    Shuffle<4> pick;
    Vector<R> factors;
  };
  struct Load {
    int64_t offset;
    bool has_more;  // Whether the next term is of the same vector.
  };
  struct Start {  // A type of this build's own, for the reason in simd/vector.h.
    size_t term;
  };
  std::vector<Term> terms_;
  std::vector<Load> loads_;  // One for each term. They are kept apart for its alignment.
  std::vector<Start> starts_;
  bool only_picks_ = true;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
