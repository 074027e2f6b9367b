// Routes max pooling, and takes windows of any size or kind through stages. Lanes hold channels, or
// whole maps where each has one channel.
#include "xla_ffi/cpu/pool/max_passes.h"
#include "xla_ffi/cpu/pool/max_scans.h"
#include "xla_ffi/cpu/pool/passes.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

using namespace maxima;

// Whether windows overlap enough to pay for a pass along each axis.
bool slides(const MaxPoolPlan& plan) {
  double elements = 1, fresh = 1;
  for (const DilatedWindows& axis : plan.axes) {
    if (axis.dilation > 1) return false;
    const int64_t width = axis.max_elements();
    elements *= width;
    fresh *= axis.adaptive() || axis.count == 1 ? width : std::min(axis.stride, width);
  }
  return elements > 4 * fresh + 12;
}

// Maxima alone take the passes of average pooling, which need no stage and no transposition.
bool pools_in_place(const MaxPoolPlan& plan) {
  const bool overlaps_much = slides(plan);
  const auto suits = [&](const DilatedWindows& axis) {
    return axis.dilation == 1 && (axis.max_elements() <= MaxTiles::kMostTaps || !overlaps_much);
  };
  // Each dtype adds seconds to the build.
  return !plan.indices && (plan.dtype == DType::kF32 || plan.dtype == DType::kBF16) &&
         std::ranges::all_of(plan.axes, suits);
}

template <typename R>
void pool(const MaxPoolPlan& plan, const Threads& threads) {
  const Rule rule = rule_of(plan);
  const Triple size = for_axes([&](int a) { return plan.axes[a].size; });
  const Triple count = for_axes([&](int a) { return plan.axes[a].count; });
  const bool planar = plan.channels == 1, by_axes = slides(plan);
  const int64_t examples = planar ? 1 : plan.batch, lanes = planar ? plan.batch : plan.channels;
  const int64_t vectors = ceil_div(lanes, kLanes<R>),
                blocks = by_axes ? vectors : ceil_div(vectors, planar ? 2 : kMaxWidth);
  const int64_t most_width = ceil_div(vectors, blocks), block_lanes = most_width * kLanes<R>;

  const int64_t most_staged = kSourceBytes / kVectorBytes / most_width;
  TileLimits limits{count,
                    {},
                    {},
                    {1, 1, 1},
                    by_axes ? INT64_MAX : most_staged,
                    kMostResults / most_width,
                    planar ? 4 : 4 * block_lanes,
                    ceil_div(2 * threads.count(), examples * blocks)};
  double terms = count.volume();
  for (int a = 0; a < 3; ++a) {
    const DilatedWindows& axis = plan.axes[a];
    limits.step[a] = axis.adaptive() ? static_cast<double>(axis.size) / axis.count : axis.stride;
    limits.halo[a] = axis.max_elements() - limits.step[a];
    terms *= ceil_div(axis.max_elements(), axis.dilation);
  }
  const Cover tiles(count, choose_tile(limits));

  const auto pool_tile = [&](int64_t example, int64_t first_lane, const Region& tile) {
    auto& stages = *reinterpret_cast<Stages<R>*>(workspace());
    const int64_t used = std::min(block_lanes, lanes - first_lane),
                  width = ceil_div(used, kLanes<R>);
    const auto channels = [&](const Triple& map) {
      const int64_t stride = planar ? map.volume() : 1;
      return Channels{example * map.volume() * plan.channels + first_lane * stride, stride, used};
    };
    // What the tile reads is staged at once, or else in slabs that keep the order of its rows.
    Region read;
    Triple slab;
    for (int64_t a = 2, room = most_staged, inner = 1; a >= 0; inner *= tile.extent[a--]) {
      int64_t begin = plan.axes[a].span(tile.begin[a]).begin;
      int64_t end = plan.axes[a].span(tile.begin[a] + tile.extent[a] - 1).end;
      if (rule != Rule::kXla) begin = std::max<int64_t>(begin, 0), end = std::min(end, size[a]);
      read.begin[a] = begin, read.extent[a] = std::max<int64_t>(end - begin, 1);
      const int64_t most = by_axes ? std::min({room, kLongestLine, kMostResults / inner}) : room;
      slab[a] = std::clamp<int64_t>(most, 1, read.extent[a]);
      room = slab[a] < read.extent[a] ? 0 : room / read.extent[a];
    }
    const Cover slabs(read.extent, slab);
    for (int64_t i = 0; i < slabs.count(); ++i) {
      Region staged = slabs[i];
      for (int a = 0; a < 3; ++a) {
        const int64_t begin = staged.begin[a] += read.begin[a], end = begin + staged.extent[a];
        for (int64_t o = 0; o < tile.extent[a]; ++o) {
          const auto span = plan.axes[a].span_within(
              tile.begin[a] + o, begin, rule == Rule::kXla ? end : std::min(end, size[a]));
          stages.spans[a][o] = {static_cast<int32_t>(span.begin), static_cast<int32_t>(span.end)};
        }
      }
      load_stage({plan.dtype, const_cast<void*>(plan.source), size, plan.channels}, channels(size),
                 staged, stages.source, width, Max::kIdentity);
      visit_width(width, [&](auto w) {
        constexpr std::array kScans = {scan<R, w, Rule::kNone>, scan<R, w, Rule::kPyTorch>,
                                       scan<R, w, Rule::kXla>};
        constexpr std::array kByAxes = {scan_by_axes<R, Rule::kNone>,
                                        scan_by_axes<R, Rule::kPyTorch>,
                                        scan_by_axes<R, Rule::kXla>};
        (by_axes ? kByAxes : kScans)[static_cast<int>(rule)](plan, stages, tile.extent, staged,
                                                             i == 0);
      });
    }
    store_stage({plan.dtype, plan.result, count, plan.channels}, channels(count), tile,
                stages.maxima, width);
    if (!plan.indices) return;
    constexpr DType kSameBits = sizeof(R) == 8 ? DType::kF64 : DType::kF32;
    store_stage({kSameBits, plan.indices, count, plan.channels}, channels(count), tile,
                stages.indices, width);
  };

  const double cost = plan.batch * plan.channels * (4.0 * size.volume() + terms);
  parallel_for(threads, examples * tiles.count() * blocks, std::min(cost, 0x1p62),
               [&](int64_t begin, int64_t end) {
                 for (int64_t task = begin; task < end; ++task) {
                   // In the order of memory.
                   const int64_t block = planar ? task / tiles.count() : task % blocks,
                                 i = planar ? task : task / blocks;
                   if (block * block_lanes < lanes)
                     pool_tile(planar ? 0 : i / tiles.count(), block * block_lanes,
                               tiles[i % tiles.count()]);
                 }
               });
}

}  // namespace

void run(const MaxPoolPlan& plan, const Threads& threads) {
  if (pools_in_place(plan)) {
    const auto& [slices, rows, columns] = plan.axes;
    const Pooling pooling{plan.dtype, plan.batch,  plan.channels, {slices, rows, columns},
                          1,          plan.source, plan.result};
    return plan.dtype == DType::kF32 ? PoolPasses<float, Max>(pooling, false).run(threads)
                                     : PoolPasses<BFloat16, Max>(pooling, false).run(threads);
  }
  if (const auto tiles = MaxTiles::of(plan, threads.count())) return run(plan, *tiles, threads);
  plan.dtype == DType::kF64 ? pool<double>(plan, threads) : pool<float>(plan, threads);
}

const char* strategy(const MaxPoolPlan& plan) {
  if (pools_in_place(plan)) return "separable";
  if (const auto tiles = MaxTiles::of(plan, 1))
    return tiles->lanes_of_maps ? "passes over maps" : "passes over channels";
  if (slides(plan)) return plan.channels == 1 ? "sliding maps" : "sliding channels";
  return plan.channels == 1 ? "lanes of maps" : "lanes of channels";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
