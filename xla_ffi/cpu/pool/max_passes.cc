#include "xla_ffi/cpu/pool/max_passes.h"

#include <vector>

#include "xla_ffi/cpu/pool/max_scans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

using namespace maxima;

// Small maps share a stage of the first size. Tiles have the second, or more to outgrow their halo.
constexpr int64_t kFewVectors = (16 << 10) / kVectorBytes, kTileVectors = (64 << 10) / kVectorBytes,
                  kMostVectors = (256 << 10) / kVectorBytes;
constexpr double kSmallHalo = 1.3;
constexpr int kTogether = 4;   // Results that a pass makes at once.
constexpr int kStoreCost = 2;  // Of a result, in taps.

// A stage after some passes. Before the first, a vector's lanes share one index.
template <typename R>
struct Planes {
  Vector<R>*maxima, *chosen;
  Bits<R>* indices;
  const Bit<R>* numbers;
};

// Each result is the best of the vectors at some distances from its start. Both are listed, so that
// short rows cost no more than long ones.
struct Pass {
  struct Offset {  // A type of this build's own, for the reason in simd/vector.h.
    int32_t at;
  };
  std::vector<Offset> starts, taps;
};

// The offsets of `width` vectors at each position.
std::vector<Pass::Offset> listed(const Triple& extent, const Triple& pitches, int64_t width) {
  std::vector<Pass::Offset> offsets;
  offsets.reserve(extent.volume() * width + kTogether);
  for (int64_t d = 0; d < extent[0]; ++d) {
    for (int64_t h = 0; h < extent[1]; ++h) {
      for (int64_t w = 0; w < extent[2]; ++w) {
        const int64_t first = d * pitches[0] + h * pitches[1] + w * pitches[2];
        for (int64_t v = 0; v < width; ++v) offsets.push_back({static_cast<int32_t>(first + v)});
      }
    }
  }
  return offsets;
}

// Without NaNs the rules agree, and take a third of the instructions. A first pass that assumes so
// by `kOrdered` says whether it was right. Infinities of both signs count as a NaN too.
template <typename R, Rule kRule, bool kOrdered, bool kFirst>
[[gnu::noinline]] bool run_pass(const Pass& pass, const Planes<R> from, const Planes<R> to) {
  const std::span<const Pass::Offset> starts = pass.starts, later = std::span(pass.taps).subspan(1);
  Vector<R> sums[kTogether] = {};
  for (size_t i = 0; i < starts.size(); i += kTogether) {
    int64_t at[kTogether];
    const auto get = [&](auto j, int64_t tap) JAXGRAD_INLINE {
      const Vector<R> x = (from.maxima + tap)[at[j]];
      if (kOrdered && kFirst) sums[j] += x;
      Best<R> best{x, kRule == Rule::kXla && !kFirst ? (from.chosen + tap)[at[j]] : x, {}};
      best.index = kFirst ? (from.numbers + tap)[at[j]] + Bits<R>{} : (from.indices + tap)[at[j]];
      return best;
    };
    Best<R> best[kTogether];
    unrolled<kTogether>([&](auto j) JAXGRAD_INLINE {
      at[j] = starts[i + j].at;
      best[j] = get(j, 0);
    });
    for (const auto [tap] : later) {
      unrolled<kTogether>([&, tap = tap](auto j) JAXGRAD_INLINE {
        const Best<R> next = get(j, tap);
        if constexpr (kOrdered) {
          best[j].index = next.maximum > best[j].maximum ? next.index : best[j].index;
          best[j].maximum = greater<R>(next.maximum, best[j].maximum);
        } else {
          best[j] = then<kRule>(best[j], next);
        }
      });
    }
    unrolled<kTogether>([&](auto j) JAXGRAD_INLINE {
      to.maxima[i + j] = best[j].maximum;
      to.indices[i + j] = best[j].index;
      if (kRule == Rule::kXla) to.chosen[i + j] = best[j].chosen;
    });
  }
  Vector<R> sum{};
  unrolled<kTogether>([&](auto j) JAXGRAD_INLINE { sum += sums[j]; });
  bool ordered = kOrdered;
  for (int lane = 0; lane < kLanes<R>; ++lane) ordered &= sum[lane] == sum[lane];
  return ordered;
}

template <typename R, bool kFirst>
auto loop_for(Rule rule, bool ordered) {
  return ordered              ? run_pass<R, Rule::kPyTorch, true, kFirst>
         : rule == Rule::kXla ? run_pass<R, Rule::kXla, false, kFirst>
                              : run_pass<R, Rule::kPyTorch, false, kFirst>;
}

template <typename R>
class MaxPasses {
 public:
  MaxPasses(const MaxPoolPlan& plan, const MaxTiles& tiles)
      : plan_(plan),
        tiles_(tiles),
        rule_(rule_of(plan)),
        size_(for_axes([&](int a) { return plan.axes[a].size; })),
        count_(for_axes([&](int a) { return plan.axes[a].count; })),
        cover_(count_, tiles.results),
        vectors_(tiles.staged.volume() * tiles.width) {
    // From the innermost axis out, so that ties go to the first element. An axis joins the pass
    // before it if that takes less than to store what lies between them.
    Triple extent = tiles.staged;
    for (int inner = 2, outer; inner >= 0; inner = outer) {
      const Triple pitches = pitches_of(extent, tiles.width);
      Triple taps{1, 1, 1}, steps{1, 1, 1};
      for (outer = inner; outer >= 0; --outer) {
        const DilatedWindows& axis = plan.axes[outer];
        const int64_t apart =
            (taps.volume() + kStoreCost) * extent[outer] + axis.window * tiles.results[outer];
        if (outer < inner && taps.volume() * axis.window * tiles.results[outer] > apart) break;
        taps[outer] = axis.window, steps[outer] = axis.stride, extent[outer] = tiles.results[outer];
      }
      Pass& pass = passes_[pass_count_++];
      pass.taps = listed(taps, pitches, 1);
      pass.starts =
          listed(extent, for_axes([&](int a) { return steps[a] * pitches[a]; }), tiles.width);
      pass.starts.resize(ceil_div(pass.starts.size(), kTogether) * kTogether);
    }
  }

  void run(const Threads& threads) const {
    const int64_t tasks = (tiles_.lanes_of_maps ? 1 : plan_.batch) * tiles_.blocks * cover_.count();
    parallel_for(threads, tasks, tasks * vectors_ * kVectorBytes, [&](int64_t begin, int64_t end) {
      for (int64_t numbered = -1; begin < end; ++begin) {
        const Task task = task_at(begin);
        if (std::exchange(numbered, task.tile) != task.tile) number(task.tile);
        run_task(task);
      }
    });
  }

 private:
  struct Part {
    Maps maps;
    Channels channels;
    Region region;
  };
  struct Task {
    int64_t tile;
    Part source, maxima, indices;
  };

  // The workspace holds two sets of planes, which the passes fill in turn, and the numbers.
  Vector<R>* plane(int number) const {
    return reinterpret_cast<Vector<R>*>(workspace()) + number * (vectors_ + kTogether);
  }
  static constexpr int kNumbers = 6;
  static_assert((kNumbers + 1) * (kMostVectors + kTogether) * kVectorBytes <= kWorkspaceCapacity);

  Triple corner_of(const Region& tile) const {
    return for_axes([&](int a) { return plan_.axes[a].span(tile.begin[a]).begin; });
  }

  // Tasks are in the order of memory.
  Task task_at(int64_t number) const {
    const bool of_maps = tiles_.lanes_of_maps;
    const int64_t tiles = cover_.count(), lanes = tiles_.groups * kLanes<R>;
    const int64_t first = (of_maps ? number / tiles : number % tiles_.blocks) * lanes,
                  rest = of_maps ? number % tiles : number / tiles_.blocks;
    const auto part = [&](DType dtype, const void* data, Triple size, Region region) {
      const int64_t channels = plan_.channels, example = size.volume() * channels;
      if (!of_maps) {
        return Part{{dtype, const_cast<void*>(data), size, channels},
                    {rest / tiles * example + first, 1, std::min(lanes, channels - first)},
                    region};
      }
      // Channels count as positions.
      size[2] *= channels, region.begin[2] *= channels, region.extent[2] *= channels;
      return Part{{dtype, const_cast<void*>(data), size, 1},
                  {first * example, example, std::min(lanes, plan_.batch - first)},
                  region};
    };
    constexpr DType kSameBits = sizeof(R) == 8 ? DType::kF64 : DType::kF32;
    const Region tile = cover_[rest % tiles];
    return {rest % tiles, part(plan_.dtype, plan_.source, size_, {corner_of(tile), tiles_.staged}),
            part(plan_.dtype, plan_.result, count_, tile),
            part(kSameBits, plan_.indices, count_, tile)};
  }

  // Lists the index of each staged vector. Under XLA's rule padding has -1. Otherwise it has that
  // of the nearest element, which then stands even if its whole window is -infinity.
  void number(int64_t tile) const {
    const Triple corner = corner_of(cover_[tile]), &extent = tiles_.staged;
    const auto coordinate = [&](int a, int64_t i) {
      const int64_t nearest = std::clamp<int64_t>(corner[a] + i, 0, size_[a] - 1);
      return rule_ == Rule::kXla && nearest != corner[a] + i ? -1 : nearest;
    };
    Bit<R>* const columns = reinterpret_cast<Bit<R>*>(plane(0));
    const int64_t length = extent[2] * tiles_.width;
    for (int64_t w = 0; w < extent[2]; ++w)
      std::fill_n(columns + w * tiles_.width, tiles_.width, coordinate(2, w));
    std::fill_n(columns + length, kLanes<R>, 0);
    Bit<R>* row = reinterpret_cast<Bit<R>*>(plane(kNumbers));
    for (int64_t z = 0; z < extent[0]; ++z) {
      for (int64_t y = 0; y < extent[1]; ++y, row += length) {
        const int64_t d = coordinate(0, z), h = coordinate(1, y);
        const Bit<R> start = d < 0 || h < 0 ? -1 : (d * size_[1] + h) * size_[2];
        for (int64_t i = 0; i < length; i += kLanes<R>) {
          const auto own = as<Bits<R>>(load_raw<kVectorBytes>(columns + i));
          store_raw(row + i, (own + start) | ((own | start) < 0));
        }
      }
    }
  }

  void run_task(const Task& task) const {
    const auto planes = [&](int set) {
      return Planes<R>{plane(set), plane(4 + set), reinterpret_cast<Bits<R>*>(plane(2 + set)),
                       reinterpret_cast<Bit<R>*>(plane(kNumbers))};
    };
    Planes<R> from = planes(0), to = planes(1);
    const auto& [maps, channels, region] = task.source;
    if (channels.count <= (tiles_.groups - 1) * kLanes<R>)
      std::memset(from.maxima, 0, vectors_ * kVectorBytes);
    load_stage(maps, channels, region, from.maxima, tiles_.groups, Max::kIdentity);
    const bool ordered = loop_for<R, true>(rule_, true)(passes_[0], from, to);
    if (!ordered) loop_for<R, true>(rule_, false)(passes_[0], from, to);
    for (int p = 1; std::swap(from, to), p < pass_count_; ++p)
      loop_for<R, false>(rule_, ordered)(passes_[p], from, to);
    Triple extent = tiles_.results;
    extent[2] *= tiles_.width / tiles_.groups;
    const auto unstage = [&](const Part& part, void* stage) {
      store_stage(part.maps, part.channels, part.region, stage, pitches_of(extent, tiles_.groups));
    };
    unstage(task.maxima, from.maxima);
    unstage(task.indices, from.indices);
  }

  const MaxPoolPlan& plan_;
  const MaxTiles& tiles_;
  const Rule rule_;
  const Triple size_, count_;
  const Cover cover_;
  const int64_t vectors_;  // In a stage.
  Pass passes_[3];
  int pass_count_ = 0;
};

}  // namespace

std::optional<MaxTiles> MaxTiles::of(const MaxPoolPlan& plan, int64_t threads) {
  if (!plan.indices) return {};
  TileLimits limits{{}, {}, {}, {1, 1, 1}, 0, INT64_MAX, 0, 0};
  bool overlaps = false;
  for (int a = 0; a < 3; ++a) {
    const DilatedWindows& axis = plan.axes[a];
    const bool holds_elements =
        axis.pad_low < axis.window && axis.span(axis.count - 1).begin < axis.size;
    if (!holds_elements || axis.dilation > 1 || std::max(axis.window, axis.stride) > kMostTaps)
      return {};
    limits.count[a] = axis.count;
    limits.step[a] = axis.stride;
    // A stage keeps the last columns that no window holds, so that its rows join.
    const int64_t unheld = a == 2 ? axis.size - axis.span(axis.count - 1).end : 0;
    limits.halo[a] = axis.window - axis.stride + std::max<int64_t>(unheld, 0);
    overlaps |= axis.window > axis.stride;
  }

  MaxTiles tiles;
  const int64_t lanes = plan.dtype == DType::kF64 ? kLanes<double> : kLanes<float>;
  const auto filled = [&](int64_t n) { return static_cast<double>(n) / ceil_div(n, lanes); };
  // Transposing costs about as much as leaving a third of the lanes idle.
  tiles.lanes_of_maps =
      plan.channels == 1 ||
      (plan.channels < lanes ? 1 : 0.67) * filled(plan.batch) > filled(plan.channels);
  const int64_t vectors = ceil_div(tiles.lanes_of_maps ? plan.batch : plan.channels, lanes),
                each = tiles.lanes_of_maps ? plan.channels : 1;
  const auto staged = [&](const Triple& results) {
    return for_axes(
        [&](int a) { return static_cast<int64_t>(results[a] * limits.step[a] + limits.halo[a]); });
  };
  const Triple whole = staged(limits.count);
  const double map = static_cast<double>(whole[0]) * whole[1] * whole[2];
  const auto most_groups = tiles.lanes_of_maps ? static_cast<int64_t>(kFewVectors / each / map)
                                               : (overlaps ? 128 : 512) / kVectorBytes;
  tiles.groups = ceil_div(vectors, ceil_div(vectors, std::max<int64_t>(most_groups, 1)));
  tiles.blocks = ceil_div(vectors, tiles.groups);
  tiles.width = tiles.groups * each;

  limits.position_bytes = 4 * (tiles.lanes_of_maps ? each : tiles.width * lanes);
  limits.wanted_tiles = ceil_div(threads, (tiles.lanes_of_maps ? 1 : plan.batch) * tiles.blocks);
  for (int64_t room = kTileVectors; room <= kMostVectors; room *= 2) {
    limits.most_read = room / tiles.width;
    tiles.results = choose_tile(limits);
    tiles.staged = staged(tiles.results);
    const double read =
        static_cast<double>(Cover(limits.count, tiles.results).count()) * tiles.staged.volume();
    const bool fits = tiles.staged.volume() <= limits.most_read;
    if (fits && read <= (room < kMostVectors ? kSmallHalo : 4) * map) return tiles;
  }
  return {};
}

void run(const MaxPoolPlan& plan, const MaxTiles& tiles, const Threads& threads) {
  plan.dtype == DType::kF64 ? MaxPasses<double>(plan, tiles).run(threads)
                            : MaxPasses<float>(plan, tiles).run(threads);
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
