// Chooses the tiles of the sliding kernels. Nothing here runs on the device.
#include <algorithm>
#include <array>
#include <utility>

#include "cuda/pool/slide.cuh"

namespace jaxgrad::cuda {
namespace {

constexpr int kSectorBytes = 32;
// What it costs to cut a contiguous run: sectors that are fetched twice, and DRAM locality.
constexpr double kCutBytes = 32;
// Finding a tile takes as long as so many elements do in a pass.
constexpr double kTileCost = 2000;
// Tiles become too few to fill the GPU only for this much less work.
constexpr double kClearGain = 1.15;
// Past this much work for each element of the arrays, tiles are mostly halo.
constexpr double kMaxCost = 24;

using Order = std::array<int, kDims>;  // Of the dimensions, innermost first.

int64_t volume(const Extents& box) { return box[0] * box[1] * box[2] * box[3] * box[4]; }

Extents padded(Extents box) {
  if (box[kChannels] % kWarp) box[kColumns] |= 1;
  return box;
}

// `strides(d)` gives those of the arrays. Lanes take the other axes in `order`.
template <int N, typename Strides>
Strips<N> strips_of(const Extents& box, const Order& order, int dim, int64_t length,
                    Strides strides) {
  Axes<N> lines;
  Strips<N> strips{dim, static_cast<int>(box[dim]), static_cast<int>(length), 0, {}, {}, {}};
  for (const int d : order) {
    typename Axes<N>::Axis axis{box[d], {}};
    std::ranges::copy(strides(d), axis.stride);
    if (d == dim) {
      std::ranges::copy(axis.stride, strips.step);
    } else {
      lines.add(axis);
    }
  }
  strips.items = static_cast<int>(lines.size() * ceil_div(box[dim], length));
  strips.lines = Divider(lines.size());
  strips.starts = Indexer<uint32_t, N>(lines);
  return strips;
}

// For a copy to or from global memory, whose lanes must follow that.
template <typename Strides>
Strips<3> strips_to_copy(const Extents& box, bool along_planes, Strides strides) {
  int dim = along_planes ? kPlanes : kBatch;
  for (int d = kRows; d >= kBatch && !along_planes; --d) dim = box[d] >= 4 ? d : dim;
  return strips_of<3>(box, {kChannels, kColumns, kRows, kPlanes, kBatch}, dim,
                      ceil_div(box[dim], ceil_div(box[dim], kStripLength)), strides);
}

class SlideTiler {
 public:
  SlideTiler(const SlideTiling& t, Sliding kind, int element_bytes)
      : t_(t), kind_(kind), element_bytes_(element_bytes) {
    for (int d = 0; d < kDims; ++d) whole_[d] = t.axes[d].results;
  }

  // Grows whichever dimension gains most for its room, while the tile fits and there are enough.
  std::optional<Extents> choose() const {
    Extents tile = seed();
    if (!fits(tile)) return {};
    for (;;) {
      std::optional<Extents> best;
      const double now = work(tile);
      double most = 0;
      for (int d = 0; d < kDims; ++d) {
        if (tile[d] == whole_[d] || (d == kPlanes && t_.sums_planes)) continue;
        Extents grown = tile;
        grown[d] = next_extent(d, tile[d]);
        const double then = work(grown), gain = (now / then - 1) / (1.0 * grown[d] / tile[d] - 1);
        const bool starves = count(grown) < kThinGrid && now < kClearGain * then;
        if (gain > most && !starves && fits(grown)) best = grown, most = gain;
      }
      if (!best) break;
      tile = *best;
    }
    double elements = 1;
    for (const SlidingAxis& axis : t_.axes) elements *= std::max(axis.sources, axis.results);
    if (work(tile) > kMaxCost * elements + kTileCost * kThinGrid) return {};
    return tile;
  }

  void lay_out(const Extents& tile, SlideTiling& t) const {
    const Extents reach = source_of(tile);
    const Extents box = first_of(tile);
    t.first = held(box), t.last = held(tile);
    t.last_planes = Divider(t.last.stride[kPlanes]), t.last_rows = Divider(t.last.stride[kRows]);
    t.all_tiles = static_cast<int>(count(tile));
    for (int d = 0; d < kDims; ++d) {
      t.reach[d] = static_cast<int>(reach[d]);
      t.tiles[d] = Divider(ceil_div(whole_[d], tile[d]));
      const bool overlaps = whole_[d] % tile[d] != 0;
      t.field_begin[d + 1] =
          t.field_begin[d] + (overlaps ? std::bit_width<uint64_t>(tile[d] - 1) + 1 : 0);
    }
    t.loads = strips_to_copy(box, t.sums_planes, [&](int d) {
      const int position = kind_ == Sliding::kArgMaxima ? t.position_stride[d] : 0;
      return std::array{t.source_stride[d], t.first.stride[d], position};
    });
    t.stores = strips_to_copy(tile, false, [&](int d) {
      const int field = t.field_begin[d + 1] > t.field_begin[d];
      return std::array{t.result_stride[d], t.last.stride[d], field << t.field_begin[d]};
    });

    for_each_pass(tile, [&](int dim, const Extents& from, const Extents& to) {
      // With the column that pads a row, a pass across rows has no gaps between its lanes.
      const Extents lines = dim == kColumns ? to : padded(to);
      int64_t length = longest_strip(dim);
      if (kind_ == Sliding::kPlacing) {
        // This scans a window's width more than its strip, which is otherwise as short as can be.
        const int64_t strips =
            std::min(kThreads * to[dim] / volume(to), to[dim] / t.axes[dim].window);
        length = ceil_div(to[dim], std::max<int64_t>(strips, 1));
      }
      t.passes[t.pass_count++] = strips_of<2>(
          lines, shared_order(), dim, length,
          [a = held(from), b = held(to)](int d) { return std::array{a.stride[d], b.stride[d]}; });
    });
    SharedLayout shared;
    for (int i : {0, 1}) t.rooms[i] = shared.reserve(footprint(tile)[i]);
    // Tiles that share planes go to one block, so that those come from its L1.
    const int64_t most = t.sums_planes ? t.tiles[kPlanes].divisor() : 1;
    const int64_t wanted = std::clamp<int64_t>(t.all_tiles / (kThinGrid / 2), 1, most);
    t.tiles_per_block = static_cast<int>(ceil_div(most, ceil_div(most, wanted)));
    t.grid = {ceil_div(t.all_tiles, t.tiles_per_block), kThreads, shared.bytes()};
  }

 private:
  // The outermost axis that a pass runs along lies outermost.
  Held held(const Extents& box) const {
    Held held;
    int64_t stride = 1;
    for (const int d : shared_order()) {
      held.size[d] = static_cast<int>(box[d]);
      held.stride[d] = static_cast<int>(stride);
      stride *= padded(box)[d];
    }
    return held;
  }
  Order shared_order() const {
    return t_.sums_planes ? Order{kChannels, kColumns, kBatch, kPlanes, kRows}
                          : Order{kChannels, kColumns, kBatch, kRows, kPlanes};
  }

  int longest_strip(int d) const {
    const int most = std::min(t_.axes[d].window, t_.axes[d].results);
    return most >= kStripLength ? kStripLength : most >= 4 ? 4 : 1;
  }

  // Whole maps, which have no halo, if they fit with a few channels. Otherwise one position, with
  // as much of a sector of channels as leaves it room to outgrow its halo.
  Extents seed() const {
    Extents tile = whole_;
    tile[kBatch] = 1, tile[kChannels] = std::min<int64_t>(whole_[kChannels], 4);
    if (t_.sums_planes) tile[kPlanes] = longest_strip(kPlanes);
    if (fits(tile)) return tile;
    for (int d = kPlanes; d <= kColumns; ++d)
      tile[d] = std::min<int64_t>(tile[d], t_.axes[d].window);
    tile[kChannels] = std::min<int64_t>(whole_[kChannels], kSectorBytes / element_bytes_);
    while (tile[kChannels] > 1 && !fits(tile)) tile[kChannels] /= 2;
    return {1, t_.sums_planes ? tile[kPlanes] : 1, 1, 1, tile[kChannels]};
  }

  // The extent for a third fewer tiles, in whole strips, or for channels in whole sectors.
  int64_t next_extent(int d, int64_t extent) const {
    const int64_t strip = kind_ == Sliding::kPlacing ? 1 : longest_strip(d);
    const int64_t unit =
        d == kChannels ? std::min<int64_t>(2 * extent, kSectorBytes / element_bytes_) : strip;
    const int64_t wanted = std::min(extent * 3 / 2 + 1, whole_[d]);
    const int64_t even = ceil_div(whole_[d], std::max<int64_t>(whole_[d] / wanted, 1));
    return std::min(round_up(even < 2 * extent ? even : wanted, unit), whole_[d]);
  }

  Extents source_of(Extents box) const {
    for (int d = 0; d < kDims; ++d)
      box[d] = std::min<int64_t>(box[d] + t_.axes[d].window - 1, t_.axes[d].sources);
    return box;
  }

  Extents first_of(const Extents& tile) const {
    Extents box = source_of(tile);
    if (t_.sums_planes) box[kPlanes] = tile[kPlanes];
    return box;
  }

  // Calls `f(dim, from, to)`. Inner axes go first, so that ties go to the first element.
  template <typename F>
  void for_each_pass(const Extents& tile, F f) const {
    Extents box = first_of(tile);
    if (kind_ == Sliding::kPlacing) return f(kColumns, box, tile);
    for (int d = kColumns; d >= (t_.sums_planes ? kRows : kPlanes); --d) {
      const SlidingAxis& axis = t_.axes[d];
      if (axis.window == 1 && axis.pad == 0 && axis.sources == axis.results) continue;
      const Extents from = box;
      box[d] = tile[d];
      f(d, from, box);
    }
  }

  // The bytes of the two buffers, which the passes fill in turn.
  std::array<int64_t, 2> footprint(const Extents& tile) const {
    const bool in_pairs = kind_ == Sliding::kArgMaxima || kind_ == Sliding::kPlacing;
    std::array<int64_t, 2> bytes{volume(padded(first_of(tile))) * (in_pairs ? 8 : 4), 0};
    int turn = 0;
    for_each_pass(tile, [&](int, const Extents&, const Extents& to) {
      turn ^= 1;
      bytes[turn] =
          std::max(bytes[turn], volume(padded(to)) * (kind_ == Sliding::kArgMaxima ? 8 : 4));
    });
    return bytes;
  }

  bool fits(const Extents& tile) const {
    const auto [first, second] = footprint(tile);
    return first + second <= kSharedBudget;
  }

  int64_t count(const Extents& tile) const {
    int64_t count = 1;
    for (int d = 0; d < kDims; ++d) count *= ceil_div(whole_[d], tile[d]);
    return count;
  }

  // The elements that all tiles read and pass on.
  double work(const Extents& tile) const {
    const Extents reach = source_of(tile);
    int d = kChannels;
    double run = static_cast<double>(reach[d]) * element_bytes_;
    while (d > 0 && reach[d] == t_.axes[d].sources) run *= reach[--d];
    double work = kTileCost + volume(reach) * (d > 0 ? 1 + kCutBytes / run : 1);
    for_each_pass(tile, [&](int, const Extents& from, const Extents&) { work += volume(from); });
    return work * count(tile);
  }

  const SlideTiling& t_;
  Sliding kind_;
  int element_bytes_;
  Extents whole_;
};

}  // namespace

std::optional<SlideTiling> tile_sliding(const Gather& gather, Sliding kind) {
  double elements = static_cast<double>(gather.batch) * gather.channels;
  for (const Windows& axis : gather.axes) {
    if (axis.adaptive() || (axis.stride > 1 && axis.count > 1) || !fits_32_bits(axis)) return {};
    // A thread goes through its window's padding too.
    if (axis.window > (kind == Sliding::kSums ? kMaxTerms : kMaxIndex) ||
        axis.window > 2 * axis.size + kStripLength)
      return {};
    elements *= std::max(axis.size, axis.count);
  }
  if (elements > kMaxIndex / 2 || gather.dtype == DType::kF64) return {};

  SlideTiling t{};
  t.axes[kBatch].sources = t.axes[kBatch].results = static_cast<int>(gather.batch);
  t.axes[kChannels].sources = t.axes[kChannels].results = static_cast<int>(gather.channels);
  for (int a = 0; a < 3; ++a) {
    const int window = gather.axes[a].window, pad = gather.axes[a].pad_low;
    t.axes[kPlanes + a] = {static_cast<int>(gather.source_size(a)),
                           static_cast<int>(gather.result_size(a)), window,
                           gather.forward ? pad : window - 1 - pad};
  }
  for (int d = kDims - 1, sources = 1, results = 1, positions = 1; d >= 0; --d) {
    const SlidingAxis& axis = t.axes[d];
    t.source_stride[d] = std::exchange(sources, sources * axis.sources);
    t.result_stride[d] = std::exchange(results, results * axis.results);
    if (d == kBatch || d == kChannels) continue;
    t.position_stride[d] =
        std::exchange(positions, positions * (gather.forward ? axis.sources : axis.results));
  }
  t.sums_planes = kind == Sliding::kSums && t.axes[kPlanes].window > 1;

  const SlideTiler tiler(t, kind, gather.dtype == DType::kF32 ? 4 : 2);
  const std::optional<Extents> tile = tiler.choose();
  if (!tile) return {};
  tiler.lay_out(*tile, t);
  return t;
}

}  // namespace jaxgrad::cuda
