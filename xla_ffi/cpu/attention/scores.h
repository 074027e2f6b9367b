// The scores of attention, a tile at a time. A tile has a line for each key, and a panel of queries
// in its lanes, so that softmax never has to look across a vector.
//
// A tile that is masked may be skipped, but only where that changes no result. Its weights must be
// exactly zero, which they are not in a row that is wholly masked. And what they multiply must be
// finite, since 0 * NaN is NaN.
#pragma once

#include <atomic>
#include <vector>

#include "xla_ffi/cpu/loops/lines.h"
#include "xla_ffi/cpu/loops/products.h"

namespace jaxgrad::cpu::JAXGRAD_ISA::attention {

using Strided = Attention::Strided;

// A tile fits in L1, and the product loop takes its keys six at a time.
inline constexpr int64_t kQueries = 64, kKeys = 96;

// Some tokens of one sharer of one head.
struct Tokens {
  int64_t index;  // head * sharers + sharer
  int64_t begin, end;
  int64_t count() const { return end - begin; }
};

// Where the tokens lie in an array.
Extent extent_of(const Attention& plan, const Strided& array, const Tokens& tokens, int64_t width);

inline int64_t panels_of(const Attention& plan) { return ceil_div(plan.queries, kQueries); }

// One of a head's panels, of which each sharer has `panels_of`.
inline Tokens panel_at(const Attention& plan, int64_t head, int64_t i) {
  const int64_t begin = i % panels_of(plan) * kQueries;
  return {head * plan.sharers + i / panels_of(plan), begin,
          std::min(begin + kQueries, plan.queries)};
}

inline Tokens tile_at(const Tokens& keys, int64_t at) {
  return {keys.index, at, std::min(at + kKeys, keys.end)};
}

// Those of the keys that the window shows to any of the queries.
inline Tokens within_window(const Attention& plan, const Tokens& queries, const Tokens& keys) {
  const int64_t begin = std::clamp(queries.begin - plan.before, keys.begin, keys.end);
  return {keys.index, begin, std::clamp(queries.end + plan.after, begin, keys.end)};
}

// A panel of queries, or of cotangents, as its products with keys or values need it.
struct Factor {
  Factor(Arena& arena, int64_t depth)
      : depth(depth),
        lines(arena.lines(kQueries, depth)),
        turned(arena.lines(padded(depth), kQueries)) {}
  void load(const Typed& array, const Extent& at, float factor);

  int64_t depth, count = 0;
  Lines lines, turned;
};

// tile[key][query] = keys[key] . panel[query]
void multiply_into_tile(const Factor& panel, const Lines& keys, int64_t count, float* tile,
                        Prefetcher& ahead);
// sums[query] += tile[key][query] * lines[key], over the keys.
void add_for_queries(const float* tile, int64_t keys, int64_t queries, const Lines& lines,
                     const Lines& sums, Prefetcher& ahead);
// sums[key] += tile[key][query] * lines[query], over the queries.
void add_for_keys(const float* tile, int64_t keys, int64_t queries, const Lines& lines,
                  const Lines& sums, Prefetcher& ahead);

// `array` has the strides of `like`.
void prefetch(Prefetcher& ahead, const Attention& plan, const Typed& array, const Strided& like,
              const Tokens& tokens, int64_t width);

// The largest magnitudes in each head's arrays, found when they are first needed.
class Magnitudes {
 public:
  enum Of { kQ, kK, kV, kCotangent, kCount };
  Magnitudes(const Attention& plan, const Typed& cotangent)
      : plan_(plan), cotangent_(cotangent), known_(plan.heads * kCount) {}

  // Infinite if there is a NaN.
  float operator()(int64_t head, Of of, float* buffer) const;

 private:
  struct Entry {
    std::atomic<float> value{-1};
  };
  const Attention& plan_;
  Typed cotangent_;
  mutable std::vector<Entry> known_;
};

// What the masks and the bias leave of a tile.
struct Sight {
  Tokens keys;  // Without those that the window hides from every query. There may be none.
  // The scores of the keys that were left out are at most `fill`, or with `is_faint`, at most the
  // product of a query and a key, plus `bias`.
  bool is_faint = false;
  float bias = -kInfinity;
};

class Scores {
 public:
  Scores(const Attention& plan, Arena& arena)
      : tile(arena.take(kKeys * kQueries)),
        visible(arena.take(kKeys * kQueries)),
        kept(arena.take(kKeys * kQueries)),
        buffer(
            arena.take(kQueries * std::max(kKeys, padded(std::max(plan.depth, plan.value_depth))))),
        plan_(plan) {}

  Sight sight(const Tokens& queries, const Tokens& keys) const;
  // A bound on the scores that `sight` left out.
  float ceiling(const Sight& sight, const Magnitudes& magnitudes) const;

  // Fills `tile`. It fills `visible` if it sets `is_masked`, and `kept` if it sets `is_dropped`.
  void compute(const Factor& q, const Tokens& queries, const Lines& k, const Tokens& keys,
               Prefetcher& ahead);
  bool keeps_any(const Tokens& query) const;

  float *const tile, *const visible, *const kept, *const buffer;
  bool is_masked = false, is_dropped = false;

 private:
  enum class Share { kNone, kSome, kAll };
  Share share_of(const Strided& mask, const Tokens& queries, const Tokens& keys) const;
  Lines lines_of(const Strided& array, const Tokens& queries, const Tokens& keys) const;
  void load_tile(const Strided& array, const Tokens& queries, const Tokens& keys, float* to) const;

  const Attention& plan_;
};

// Calls `f` with the offset of each vector of a tile.
template <typename F>
JAXGRAD_INLINE inline void for_tile(int64_t keys, int64_t queries, const F& f) {
  for (int64_t lane = 0; lane < queries; lane += kLanes<float>) {
    for (int64_t key = 0; key < keys; ++key) f(key * kQueries + lane, key, lane);
  }
}

// A row's scores are shifted by this. It is finite, so that a score of -inf has the weight 0.
JAXGRAD_INLINE inline Floats shift_for(Floats maxima) {
  return greater(splat(std::numeric_limits<float>::lowest()), maxima);
}

// Whether no score up to `ceiling` has any weight in these rows.
bool outweigh(const float* maxima, const float* sums, int64_t count, float ceiling);

}  // namespace jaxgrad::cpu::JAXGRAD_ISA::attention
