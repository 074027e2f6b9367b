#include "xla_ffi/cpu/conv/tiling.h"

#include "xla_ffi/cpu/loops/products.h"
#include "xla_ffi/cpu/runtime/threads.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

constexpr int64_t kFloats = kLanes<float>;
// What it costs to bring one vector to a point or from it, in multiply-adds of vectors.
constexpr double kMapCost = 9, kFilterCost = 6;
// What a direct product costs where the processor multiplies bfloat16 in pairs.
constexpr double kPairCost = 0.6;
// With more, the error would come near the 3e-6 that the manual promises.
constexpr int64_t kMostPoints = 4 * 6 * 6;

// A strip stays in the L2 cache, and a row of it in the L1.
constexpr int64_t kStripTiles = 18;

// The most tiles of a block, inputs of a slice and outputs of a band. Each array is transformed
// again for every piece of the side that it lacks, so the first that fits the workspace is taken.
struct Cut {
  int64_t tiles, depth, channels;
  bool keeps_filter;
};
constexpr Cut kForResults[] = {{36, 64, Tiling::kMostChannels, true},
                               {36, 64, 64, true},
                               {64, 32, Tiling::kMostChannels, false},
                               {36, 32, 64, false},
                               {24, 32, 32, false},
                               {12, 16, 16, false}};
constexpr Cut kForFilter[] = {{48, 64, Tiling::kMostChannels, false},
                              {48, 64, 64, false},
                              {24, 32, 64, false},
                              {24, 32, 32, false},
                              {12, 16, 16, false}};
// With no more tiles than this, a transformed filter would hardly be used again.
constexpr int64_t kFewTiles = 128;

// Whether so many equal tasks leave over a fifth of the threads' time idle.
bool is_uneven(int64_t tasks, int64_t threads) {
  return 5 * tasks < 4 * ceil_div(tasks, threads) * threads;
}

// The size of each of the fewest equal pieces of at most `most`.
int64_t even_piece(int64_t all, int64_t most) {
  return ceil_div(all, ceil_div(all, std::max<int64_t>(most, 1)));
}

int64_t even_channels(int64_t all, int64_t most) {
  return even_piece(ceil_div(all, kFloats), most / kFloats) * kFloats;
}

// Takes the filterings that need the least work, and gives that, or none if direct sums do.
std::optional<double> choose_axes(const Convolution& conv, Tiling& tiling) {
  const double in = ceil_div(conv.inputs, kFloats), out = ceil_div(conv.outputs, kFloats);
  const double pairs = conv.inputs * out, examples = conv.sharers.size();
  double direct = examples;
  for (const Taps& axis : conv.axes) {
    if (axis.stride > 1 || axis.spacing > 1 || axis.dilation > 1) return {};
    direct *= static_cast<double>(axis.count) * axis.taps;
  }
  double least = direct * pairs * (multiplies_pairs(conv.dtype) ? kPairCost : 1);
  bool found = false;
  constexpr int64_t kKinds = std::size(kFilterings);
  const Cover choices({kKinds, kKinds, kKinds}, {1, 1, 1});
  for (int64_t i = 0; i < choices.count(); ++i) {
    std::array<Filtering, 3> axes;
    double tiles = examples;
    int64_t points = 1;
    for (int a = 0; a < 3; ++a) {
      axes[a] = kFilterings[choices[i].begin[a]];
      tiles *= ceil_div(conv.axes[a].count, axes[a].results);
      points *= axes[a].taps == conv.axes[a].taps ? axes[a].points() : 0;
    }
    if (points <= 1 || points > kMostPoints) continue;
    const double work = points * (tiles * (pairs + kMapCost * (in + out)) + kFilterCost * pairs);
    if (work < least) least = work, found = true, tiling.axes = axes, tiling.points = points;
  }
  if (!found) return {};
  return least;
}

void cut_tiles(const Convolution& conv, int64_t per_block, Tiling& t) {
  const int64_t per_strip = std::min<int64_t>(per_block, kStripTiles);
  t.tiles = for_axes([&](int a) { return ceil_div(conv.axes[a].count, t.axes[a].results); });
  t.strip[0] = 1;
  t.strip[2] = even_piece(t.tiles[2], per_strip);
  t.strip[1] = even_piece(t.tiles[1], per_strip / t.strip[2]);
  t.strips = conv.sharers.size() * Cover(t.tiles, t.strip).count();
  t.blocks = ceil_div(t.strips, per_block / t.strip.volume());
  t.most_tiles = ceil_div(t.strips, t.blocks) * t.strip.volume();
}

void cut_channels(const Convolution& conv, int64_t depth, int64_t channels, Tiling& t) {
  t.depth = even_channels(conv.inputs, depth), t.channels = even_channels(conv.outputs, channels);
  t.slices = ceil_div(conv.inputs, t.depth), t.bands = ceil_div(conv.outputs, t.channels);
}

Footprint footprint_of(const Convolution& conv, const Tiling& t, bool for_filter) {
  const int64_t in = t.depth / kFloats, out = t.channels / kFloats;
  const int64_t inputs = std::min(t.depth, conv.inputs);
  Footprint f{t.most_tiles * in | 1, t.most_tiles * out | 1, inputs * out | 1, 0, 0, 0};
  int64_t positions = 1, taps = 1;
  for (int a = 0; a < 3; ++a) {
    positions *= (t.strip[a] - 1) * t.axes[a].results + t.axes[a].points();
    taps *= t.axes[a].taps;
  }
  const int64_t staged_taps = taps / t.axes[0].taps * t.axes[0].points();
  const int64_t filter_row = t.axes[1].points() * t.axes[2].taps * kFilterRun;
  f.stage = std::max({positions * std::max<int64_t>(in, kPanelWidth),
                      staged_taps * inputs * kPanelWidth, filter_row});
  f.totals = for_filter ? 2 * taps * inputs * out : 0;
  f.all = t.points * (f.x + f.y + f.filter * t.kept_slices) + 2 * f.stage + f.totals;
  return f;
}

}  // namespace

std::optional<Tiling> Tiling::of(const Convolution& conv, bool for_filter) {
  Tiling t;
  const std::optional<double> work = choose_axes(conv, t);
  if (!work) return {};
  t.cost = std::min(*work * conv.sets.size() * conv.groups * 4, 0x1p62);

  for (const Cut& cut : for_filter ? std::span<const Cut>(kForFilter) : kForResults) {
    cut_tiles(conv, cut.tiles, t);
    if (cut.keeps_filter && t.blocks * t.most_tiles <= kFewTiles) continue;
    cut_channels(conv, cut.depth, cut.channels, t);
    t.kept_slices = cut.keeps_filter ? t.slices : 1;
    t.footprint = footprint_of(conv, t, for_filter);
    if (t.footprint.all * kVectorBytes <= kWorkspaceCapacity) return t;
  }
  return {};
}

void Tiling::share_results(const Convolution& conv, int64_t threads) {
  while (is_uneven(conv.sets.size() * conv.groups * bands * blocks, threads)) {
    // Narrower bands transform x again, and smaller blocks the filter.
    const bool has_blocks = blocks < strips && strips * strip.volume() > blocks * kFloats;
    if (channels > kFloats && (!has_blocks || channels > 4 * strips * strip.volume() / blocks)) {
      cut_channels(conv, depth, channels - kFloats, *this);
    } else if (has_blocks) {
      ++blocks;
    } else {
      return;
    }
  }
}

void Tiling::share_filter(const Convolution& conv, int64_t copies, int64_t threads) {
  while (is_uneven(copies * bands * slices, threads) && std::max(depth, channels) > kFloats) {
    const bool narrows = channels > depth;
    cut_channels(conv, depth - kFloats * !narrows, channels - kFloats * narrows, *this);
  }
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
