#include "xla_ffi/cpu/attention/scores.h"

namespace jaxgrad::cpu::JAXGRAD_ISA::attention {
namespace {

// With so few queries most lanes would idle, so their products run along the features.
constexpr int64_t kFewQueries = kLanes<float> / 4;
// A bias below this is taken for a mask, as -1e4, -1e9 and -inf are.
constexpr float kFaintBias = -1000;

int32_t step(int64_t pitch) { return static_cast<int32_t>(pitch); }

}  // namespace

Extent extent_of(const Attention& plan, const Strided& array, const Tokens& tokens, int64_t width) {
  int64_t offset = tokens.begin * array.token, index = tokens.index;
  for (int a = 0; a < plan.rank; index /= plan.batch[a++])
    offset += index % plan.batch[a] * array.batch[a];
  return {offset, tokens.count(), width, array.token};
}

void Factor::load(const Typed& array, const Extent& at, float factor) {
  count = at.rows;
  widen(array, at, lines, factor);
  if (count > kFewQueries) turn(lines, count, depth, turned);
}

void multiply_into_tile(const Factor& panel, const Lines& keys, int64_t count, float* tile,
                        Prefetcher& ahead) {
  if (panel.count > kFewQueries) {
    return add_products(MatrixProduct{keys.data,
                                      panel.turned.data,
                                      tile,
                                      {count, {step(keys.pitch), kQueries}},
                                      {panel.depth, {1, kQueries}},
                                      ceil_div(panel.count, kLanes<float>),
                                      true,
                                      &ahead});
  }
  for (int64_t key = 0; key < count; ++key) store(tile + key * kQueries, Floats{});
  for (int64_t query = 0; query < panel.count; ++query) {
    for (int64_t key = 0; key < count; ++key) {
      ahead.advance(kLanes<float> + panel.depth / 4);
      Floats sum{};
      for (int64_t i = 0; i < panel.depth; i += kLanes<float>)
        sum += load(keys[key] + i) * load(panel.lines[query] + i);
      tile[key * kQueries + query] = sum_of_lanes(sum);
    }
  }
}

void add_for_queries(const float* tile, int64_t keys, int64_t queries, const Lines& lines,
                     const Lines& sums, Prefetcher& ahead) {
  add_products(MatrixProduct{tile,
                             lines.data,
                             sums.data,
                             {queries, {1, step(sums.pitch)}},
                             {keys, {kQueries, step(lines.pitch)}},
                             sums.pitch / kLanes<float>,
                             false,
                             &ahead});
}

void add_for_keys(const float* tile, int64_t keys, int64_t queries, const Lines& lines,
                  const Lines& sums, Prefetcher& ahead) {
  add_products(MatrixProduct{tile,
                             lines.data,
                             sums.data,
                             {keys, {kQueries, step(sums.pitch)}},
                             {queries, {1, step(lines.pitch)}},
                             sums.pitch / kLanes<float>,
                             false,
                             &ahead});
}

void prefetch(Prefetcher& ahead, const Attention& plan, const Typed& array, const Strided& like,
              const Tokens& tokens, int64_t width) {
  if (tokens.count() > 0) ahead.add(array, extent_of(plan, like, tokens, width));
}

float Magnitudes::operator()(int64_t head, Of of, float* buffer) const {
  std::atomic<float>& known = known_[head * kCount + of].value;
  if (const float found = known.load(std::memory_order_relaxed); found >= 0) return found;

  const Strided* const layouts[] = {&plan_.q, &plan_.k, &plan_.v, &plan_.out};
  const Typed& array = of == kCotangent ? cotangent_ : *layouts[of];
  const bool is_shared = of == kK || of == kV;
  const int64_t tokens = is_shared ? plan_.keys : plan_.queries,
                width = of == kQ || of == kK ? plan_.depth : plan_.value_depth;
  Words largest{};  // As integers, magnitudes are in order, with NaNs above infinity.
  for (int64_t sharer = 0; sharer < (is_shared ? 1 : plan_.sharers); ++sharer) {
    for (int64_t begin = 0; begin < tokens; begin += kQueries) {
      const Tokens some{head * plan_.sharers + sharer, begin, std::min(begin + kQueries, tokens)};
      const Lines lines = read_lines(array, extent_of(plan_, *layouts[of], some, width), buffer);
      for (int64_t row = 0; row < some.count(); ++row) {
        for_vectors(0, width, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
          const Words bits = as<Words>(get(lines[row] + i, lanes)) & 0x7fffffff;
          largest = bits > largest ? bits : largest;
        });
      }
    }
  }
  const float found = greatest_lane(lesser(as<Floats>(largest), splat(kInfinity)));
  known.store(found, std::memory_order_relaxed);
  return found;
}

Scores::Share Scores::share_of(const Strided& mask, const Tokens& queries,
                               const Tokens& keys) const {
  const Extent at = extent_of(plan_, mask, queries, mask.last ? keys.count() : 1);
  const auto* first = static_cast<const uint8_t*>(mask.data) + at.offset + keys.begin * mask.last;
  // All are alike if the first line equals itself moved by one, and every other line equals it.
  if (std::memcmp(first, first + 1, at.width - 1)) return Share::kSome;
  for (int64_t row = 1; row < at.rows && at.pitch; ++row) {
    if (std::memcmp(first, first + row * at.pitch, at.width)) return Share::kSome;
  }
  return *first ? Share::kAll : Share::kNone;
}

Lines Scores::lines_of(const Strided& array, const Tokens& queries, const Tokens& keys) const {
  Extent at = extent_of(plan_, array, queries, array.last ? keys.count() : 1);
  at.offset += keys.begin * array.last;
  if (!at.pitch) at.rows = 1;
  const Lines lines{buffer, at.pitch ? kKeys : 0};
  widen(array, at, lines);
  for (int64_t row = 0; row < at.rows && !array.last; ++row) {
    const Floats own = splat(*lines[row]);
    for (int64_t key = 0; key < keys.count(); key += kLanes<float>) store(lines[row] + key, own);
  }
  return lines;
}

void Scores::load_tile(const Strided& array, const Tokens& queries, const Tokens& keys,
                       float* to) const {
  const Lines lines = lines_of(array, queries, keys);
  if (lines.pitch) return turn(lines, queries.count(), keys.count(), {to, kQueries});
  for_tile(keys.count(), queries.count(), [&](int64_t at, int64_t key, int64_t) JAXGRAD_INLINE {
    store(to + at, splat(lines.data[key]));
  });
}

Sight Scores::sight(const Tokens& queries, const Tokens& all) const {
  const Tokens keys = within_window(plan_, queries, all), none{all.index, all.begin, all.begin};
  if (keys.count() == 0) return {none};
  for (const Strided& mask : plan_.masks) {
    if (mask.present && share_of(mask, queries, keys) == Share::kNone) return {none};
  }
  if (!plan_.bias.present) return {keys};

  // The last query is the likeliest to see a key, and mostly settles it.
  Floats greatest = splat(-kInfinity);
  for (const Tokens& some : {Tokens{queries.index, queries.end - 1, queries.end}, queries}) {
    const Lines lines = lines_of(plan_.bias, some, keys);
    for (int64_t row = 0; row < (lines.pitch ? some.count() : 1); ++row) {
      for_vectors(0, keys.count(), [&](int64_t i, auto lanes) JAXGRAD_INLINE {
        const Floats bias = only(load(lines[row] + i), lanes, -kInfinity);
        greatest = greater(lesser(bias, splat(kInfinity)), greatest);
      });
    }
    if (greatest_lane(greatest) > kFaintBias) return {keys};
  }
  return {none, true, greatest_lane(greatest)};
}

float Scores::ceiling(const Sight& sight, const Magnitudes& magnitudes) const {
  if (!sight.is_faint) return plan_.fill;
  const int64_t head = sight.keys.index / plan_.sharers;
  const float product = magnitudes(head, Magnitudes::kQ, buffer) * std::abs(plan_.scale) *
                        magnitudes(head, Magnitudes::kK, buffer) * plan_.depth;
  const float bound = 2 * product;  // With room for its rounding.
  return bound < kInfinity ? std::max(sight.bias + bound, plan_.fill) : kInfinity;
}

void Scores::compute(const Factor& q, const Tokens& queries, const Lines& k, const Tokens& keys,
                     Prefetcher& ahead) {
  float *const scores = tile, *const seen = visible, *const other = kept;
  const auto for_each = [&](const auto& f)
                            JAXGRAD_INLINE { for_tile(keys.count(), queries.count(), f); };
  multiply_into_tile(q, k, keys.count(), scores, ahead);
  if (plan_.bias.present) {
    load_tile(plan_.bias, queries, keys, other);
    for_each([&](int64_t at, int64_t, int64_t)
                 JAXGRAD_INLINE { store(scores + at, load(scores + at) + load(other + at)); });
  }

  is_masked =
      keys.begin < queries.end - 1 - plan_.before || keys.end - 1 > queries.begin + plan_.after;
  if (is_masked) {
    const auto before = static_cast<int32_t>(plan_.before),
               after = static_cast<int32_t>(plan_.after);
    const int64_t lead = keys.begin - queries.begin;
    for_each([&](int64_t at, int64_t key, int64_t lane) JAXGRAD_INLINE {
      const auto distance = static_cast<int32_t>(lead + key - lane) - lane_numbers<float>();
      store(seen + at, distance < -before ? Floats{} : distance > after ? Floats{} : splat(1));
    });
  }
  for (const Strided& mask : plan_.masks) {
    if (!mask.present || share_of(mask, queries, keys) == Share::kAll) continue;
    load_tile(mask, queries, keys, is_masked ? other : seen);
    if (!std::exchange(is_masked, true)) continue;
    for_each([&](int64_t at, int64_t, int64_t)
                 JAXGRAD_INLINE { store(seen + at, load(seen + at) * load(other + at)); });
  }
  if (is_masked) {
    const Floats fill = splat(plan_.fill);
    for_each([&](int64_t at, int64_t, int64_t) JAXGRAD_INLINE {
      store(scores + at, load(seen + at) != 0 ? load(scores + at) : fill);
    });
  }
  is_dropped = plan_.keep.present && share_of(plan_.keep, queries, keys) != Share::kAll;
  if (is_dropped) load_tile(plan_.keep, queries, keys, kept);
}

bool Scores::keeps_any(const Tokens& query) const {
  return !plan_.keep.present ||
         share_of(plan_.keep, query, {query.index, 0, plan_.keys}) != Share::kNone;
}

bool outweigh(const float* maxima, const float* sums, int64_t count, float ceiling) {
  bool all = true;
  for (int64_t i = 0; i < count; ++i) all &= ceiling - maxima[i] < kLeastExponent && sums[i] > 0;
  return all;
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA::attention
