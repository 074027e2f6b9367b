// Two ways to take a tile of windows through the part of them that a stage holds.
#pragma once

#include "xla_ffi/cpu/loops/stage.h"
#include "xla_ffi/cpu/runtime/kernels.h"
#include "xla_ffi/plan/operators.h"

namespace jaxgrad::cpu::JAXGRAD_ISA::maxima {

constexpr int64_t kSourceBytes = 192 << 10, kResultBytes = 64 << 10;

// Which index is wanted.
enum class Rule { kNone, kPyTorch, kXla };

inline Rule rule_of(const MaxPoolPlan& plan) {
  return !plan.indices ? Rule::kNone : plan.as_xla ? Rule::kXla : Rule::kPyTorch;
}

// What is known of a run of elements. XLA may choose another element than a NaN.
template <typename R>
struct Best {
  Vector<R> maximum, chosen;
  Bits<R> index;
};

constexpr int64_t kMostResults = kResultBytes / kVectorBytes, kLongestLine = kMostResults / 2;

template <typename R>
struct Stages {
  Vector<R> source[kSourceBytes / kVectorBytes], maxima[kMostResults], chosen[kMostResults];
  Bits<R> indices[kMostResults];
  Bounds<int32_t> spans[3][kMostResults];  // Of the tile's windows, within the source's stage.
  Best<R> of_rows[kMostResults], of_slices[kMostResults], suffixes[kLongestLine];
};
static_assert(sizeof(Stages<float>) <= kWorkspaceCapacity);

inline bool within(int64_t i, int64_t size) {
  return static_cast<uint64_t>(i) < static_cast<uint64_t>(size);
}

// Visits every element of every window.
template <typename R, int kWidth, Rule kRule>
[[gnu::noinline]] void scan(const MaxPoolPlan& plan, Stages<R>& stages, const Triple& tile,
                            const Region& staged, bool starts) {
  using V = Vector<R>;
  const int64_t depth = plan.axes[0].size, height = plan.axes[1].size, length = plan.axes[2].size;
  const Triple step = for_axes([&](int a) { return plan.axes[a].dilation; });
  const int64_t corner =
      (staged.begin[0] * staged.extent[1] + staged.begin[1]) * staged.extent[2] + staged.begin[2];

  for (int64_t i = 0, out = 0; i < tile[0] * tile[1]; ++i) {
    const auto slices = stages.spans[0][i / tile[1]], rows = stages.spans[1][i % tile[1]];
    for (int64_t o = 0; o < tile[2]; ++o, out += kWidth) {
      const auto columns = stages.spans[2][o];
      V maximum[kWidth], chosen[kWidth];
      Bits<R> index[kWidth];
      unrolled<kWidth>([&](auto v) JAXGRAD_INLINE {
        maximum[v] = starts ? static_cast<R>(Max::kIdentity) - V{} : stages.maxima[out + v];
        if (kRule != Rule::kNone) index[v] = starts ? Bits<R>{} - 1 : stages.indices[out + v];
        if (kRule == Rule::kXla)
          chosen[v] = starts ? static_cast<R>(NAN) - V{} : stages.chosen[out + v];
      });
      if (kRule == Rule::kPyTorch && slices.begin < slices.end && rows.begin < rows.end &&
          columns.begin < columns.end) {
        // The first element stands, even if it is -infinity.
        const Bit<R> first = (slices.begin * height + rows.begin) * length + columns.begin;
        unrolled<kWidth>(
            [&](auto v) JAXGRAD_INLINE { index[v] = index[v] < 0 ? first + Bits<R>{} : index[v]; });
      }
      for (int64_t d = slices.begin; d < slices.end; d += step[0]) {
        for (int64_t h = rows.begin; h < rows.end; h += step[1]) {
          const int64_t row = (d * staged.extent[1] + h) * staged.extent[2] - corner;
          const bool has_row = kRule != Rule::kXla || (within(d, depth) && within(h, height));
          const int64_t start = has_row ? (d * height + h) * length : 0;
          for (int64_t w = columns.begin; w < columns.end; w += step[2]) {
            const bool is_element = kRule != Rule::kXla || (has_row && within(w, length));
            const Bits<R> here = static_cast<Bit<R>>(is_element ? start + w : -1) + Bits<R>{};
            unrolled<kWidth>([&](auto v) JAXGRAD_INLINE {
              const V x = stages.source[(row + w) * kWidth + v];
              if (kRule == Rule::kPyTorch)
                index[v] = x != x ? here : x > maximum[v] ? here : index[v];
              if (kRule == Rule::kXla) {
                index[v] = chosen[v] >= x ? index[v] : here;
                chosen[v] = chosen[v] >= x ? chosen[v] : x;
              }
              maximum[v] = Max::combine(x, maximum[v]);
            });
          }
        }
      }
      unrolled<kWidth>([&](auto v) JAXGRAD_INLINE {
        stages.maxima[out + v] = maximum[v];
        if (kRule != Rule::kNone) stages.indices[out + v] = index[v];
        if (kRule == Rule::kXla) stages.chosen[out + v] = chosen[v];
      });
    }
  }
}

// Puts the run `b` after the run `a`, and touches only the fields that the rule needs.
template <Rule kRule, typename R>
JAXGRAD_INLINE inline Best<R> then(Best<R> a, const Best<R>& b) {
  if (kRule == Rule::kPyTorch)
    a.index = b.maximum != b.maximum ? b.index : b.maximum > a.maximum ? b.index : a.index;
  if (kRule == Rule::kXla) {  // It forgets all that came before a NaN.
    const Vector<R> rival = b.maximum != b.maximum ? b.maximum : b.chosen;
    a.index = a.chosen >= rival ? a.index : b.index;
    a.chosen = a.chosen >= rival ? a.chosen : b.chosen;
  }
  a.maximum = Max::combine(b.maximum, a.maximum);
  return a;
}

template <Rule kRule, typename R>
JAXGRAD_INLINE inline void keep(Best<R>& to, const Best<R>& best) {
  to.maximum = best.maximum;
  if (kRule != Rule::kNone) to.index = best.index;
  if (kRule == Rule::kXla) to.chosen = best.chosen;
}

// Calls `put(o, best)` for each span that is not empty. A span is a suffix of what lies before a
// pivot and a prefix of what lies after it, so an element is combined twice however wide they are.
template <Rule kRule, typename R>
JAXGRAD_INLINE inline void slide(const Bounds<int32_t>* spans, int64_t count, Best<R>* suffixes,
                                 const auto& get, const auto& put) {
  int64_t pivot = INT64_MIN, reached = 0;
  Best<R> prefix{};
  for (int64_t o = 0; o < count; ++o) {
    const auto [begin, end] = spans[o];
    if (begin == end) continue;
    if (begin >= pivot) {
      pivot = reached = end;
      Best<R> suffix = get(pivot - 1);
      keep<kRule>(suffixes[0], suffix);
      for (int64_t k = 1; k < end - begin; ++k)
        keep<kRule>(suffixes[k], suffix = then<kRule>(get(pivot - 1 - k), suffix));
    }
    for (; reached < end; ++reached)
      prefix = reached == pivot ? get(reached) : then<kRule>(prefix, get(reached));
    const Best<R>& suffix = suffixes[pivot - 1 - begin];
    put(o, end == pivot ? suffix : then<kRule>(suffix, prefix));
  }
}

// Slides along one axis after another, with one vector for each position and no dilation.
template <typename R, Rule kRule>
[[gnu::noinline]] void scan_by_axes(const MaxPoolPlan& plan, Stages<R>& stages, const Triple& tile,
                                    const Region& staged, bool starts) {
  const auto& [corner, extent] = staged;
  const int64_t depth = plan.axes[0].size, height = plan.axes[1].size, length = plan.axes[2].size;
  const int64_t area = tile[1] * tile[2];
  for (int64_t out = 0; starts && out < tile.volume(); ++out) {
    stages.maxima[out] = static_cast<R>(Max::kIdentity) - Vector<R>{};
    if (kRule != Rule::kNone) stages.indices[out] = Bits<R>{} - 1;
    if (kRule == Rule::kXla) stages.chosen[out] = static_cast<R>(NAN) - Vector<R>{};
  }

  for (int64_t z = 0; z < extent[0]; ++z) {
    for (int64_t y = 0; y < extent[1]; ++y) {
      const int64_t d = corner[0] + z, h = corner[1] + y;
      const int64_t row = (z * extent[1] + y) * extent[2] - corner[2];
      const bool has_row = within(d, depth) && within(h, height);
      const int64_t start = has_row ? (d * height + h) * length : 0;
      slide<kRule>(
          stages.spans[2], tile[2], stages.suffixes,
          [&](int64_t w) JAXGRAD_INLINE {
            const Vector<R> x = stages.source[row + w];
            const Bit<R> here = has_row && within(w, length) ? start + w : -1;
            return Best<R>{x, x, here + Bits<R>{}};
          },
          [&](int64_t o, const Best<R>& best)
              JAXGRAD_INLINE { keep<kRule>(stages.of_rows[o * extent[1] + y], best); });
    }
    for (int64_t x = 0; x < tile[2]; ++x) {
      if (stages.spans[2][x].size() == 0) continue;
      slide<kRule>(
          stages.spans[1], tile[1], stages.suffixes,
          [&](int64_t h) JAXGRAD_INLINE { return stages.of_rows[x * extent[1] + h - corner[1]]; },
          [&](int64_t o, const Best<R>& best)
              JAXGRAD_INLINE { keep<kRule>(stages.of_slices[z * area + o * tile[2] + x], best); });
    }
  }
  for (int64_t y = 0, i = 0; y < tile[1]; ++y) {
    for (int64_t x = 0; x < tile[2]; ++x, ++i) {
      if (stages.spans[1][y].size() == 0 || stages.spans[2][x].size() == 0) continue;
      slide<kRule>(
          stages.spans[0], tile[0], stages.suffixes,
          [&](int64_t d) JAXGRAD_INLINE { return stages.of_slices[(d - corner[0]) * area + i]; },
          [&](int64_t o, const Best<R>& best) JAXGRAD_INLINE {
            const int64_t out = o * area + i;
            Best<R> all{stages.maxima[out], stages.chosen[out], stages.indices[out]};
            // The first element stands, even if it is -infinity.
            if (kRule == Rule::kPyTorch) all.index = all.index < 0 ? best.index : all.index;
            all = then<kRule>(all, best);
            stages.maxima[out] = all.maximum;
            if (kRule != Rule::kNone) stages.indices[out] = all.index;
            if (kRule == Rule::kXla) stages.chosen[out] = all.chosen;
          });
    }
  }
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA::maxima
