// Chooses the tiles of the separable pooling kernels. Nothing here runs on the device.
#include "cuda/pool/tiling.cuh"

#include <algorithm>
#include <array>
#include <numeric>

namespace jaxgrad::cuda {
namespace {

// Up to 3 x 3 rows, adding them all at once takes fewer instructions than a second pass.
constexpr int64_t kMaxTermsAtOnce = 9;
// Two sectors. Rows at least this long can be read with gaps between them.
constexpr int64_t kMinStridedRowBytes = 64;
// Tiles are not made smaller than this to fill the GPU: 16 elements a thread.
constexpr int64_t kMinTileElements = 16 * kThreads;
// What it costs to cut a contiguous run: a sector that is fetched twice, and DRAM locality.
constexpr double kCutBytes = 48;
// The cost of the planes that neighbouring tiles share, where a first pass sums them as it reads.
constexpr double kSharedPlaneCost = 0.125;
// A block marches on until it reads at most this many planes for each of its own.
constexpr double kPlaneOverlapGoal = 1.1;
// Tiles are made smaller to fill the GPU only while each halving adds less work than this.
constexpr double kCheapHalving = 1.1;

Extents sizes(const PoolTiling& t, int PoolAxis::* size) {
  Extents extents;
  for (int d = 0; d < kDims; ++d) extents[d] = t.axes[d].*size;
  return extents;
}

PoolAxis unpooled(int64_t size) {
  PoolAxis axis;
  axis.source_size = axis.result_size = axis.terms.limit = static_cast<int>(size);
  return axis;
}

Box box_of(const Extents& extents, const Extents& array) {
  Box box;
  int64_t stride = 1;
  for (int d = kDims - 1; d >= 0; stride *= array[d--]) {
    box.size[d] = static_cast<int>(extents[d]);
    box.stride[d] = static_cast<int>(stride);
  }
  box.channels = Divider(extents[kChannels]);
  return box;
}

Columns columns_of(int count) { return {Divider(count), std::max(kThreads / count, 1)}; }

// Sizes up tiles, given as their extents in the result.
class Tiler {
 public:
  Tiler(const PoolTiling& tiling, bool separate, int64_t largest_map, int element_bytes)
      : t_(tiling),
        separate_(separate),
        largest_map_(largest_map),
        element_bytes_(element_bytes),
        wide_bytes_(std::max<int>(element_bytes, sizeof(float))),
        whole_(sizes(tiling, &PoolAxis::result_size)) {}

  // Starts from the whole array and halves whichever dimension costs least, outermost first, until
  // the tile fits in shared memory and there are enough of them.
  std::optional<Extents> choose() const {
    Extents tile = whole_;
    double tile_cost = cost(tile);
    while (!fits(tile) || (count(tile) < kFullGrid && elements(tile) >= 2 * kMinTileElements)) {
      std::optional<Extents> best;
      double least = 0;
      for (int d = 0; d < kDims && !(best && least <= tile_cost); ++d) {
        Extents half = tile;
        half[d] = round_up(ceil_div(tile[d], 2), granule(d));
        if (half[d] >= tile[d]) continue;
        const double half_cost = cost(half);
        if (best && half_cost >= least) continue;
        best = half;
        least = half_cost;
      }
      if (fits(tile) && (!best || least > kCheapHalving * tile_cost)) break;
      if (!best) return {};
      tile = *best;
      tile_cost = least;
    }
    return tile;
  }

  // An upper bound on the box of the source that a tile needs.
  Extents source_of(const Extents& tile) const {
    Extents box;
    for (int d = 0; d < kDims; ++d) box[d] = reach(d, tile[d]);
    if (!t_.grows) {
      const int64_t skew = tile[kColumns] < whole_[kColumns] ? t_.granule - 1 : 0;
      box[kColumns] = std::min<int64_t>(round_up(box[kColumns] + skew, t_.granule),
                                        t_.axes[kColumns].source_size);
    }
    return box;
  }

  // Fills in everything that follows from the tile, but for the grid's size.
  void lay_out(const Extents& tile, PoolTiling& t) const {
    using enum RowPass::Stage;
    const Extents box = source_of(tile);
    t.source = box_of(box, sizes(t, &PoolAxis::source_size));
    t.result = box_of(tile, whole_);
    const int row = (t.grows ? t.result : t.source).row();
    t.source_elements = columns_of(t.source.row());
    t.result_elements = columns_of(t.result.row());
    t.vectors = columns_of(row / t.width);

    SharedLayout shared;
    // A pass reads shared memory, of which `after` is the pass that wrote it, or else the source.
    const auto pass = [&](RowPass::Stage planes, RowPass::Stage rows, const RowPass* after) {
      RowPass pass{{planes, rows},
                   0,
                   Divider((planes == kBefore ? box : tile)[kPlanes]),
                   Divider((rows == kBefore ? box : tile)[kRows]),
                   {},
                   0};
      pass.count = t.result.size[kBatch] * pass.planes.divisor() * pass.rows.divisor();
      pass.table_room = shared.reserve(pass.count * row_entry_bytes());
      std::copy_n(t.source.stride, 3, pass.from_stride);
      if (after) {
        pass.from_stride[kRows] = row;
        pass.from_stride[kPlanes] = row * after->rows.divisor();
        pass.from_stride[kBatch] = pass.from_stride[kPlanes] * after->planes.divisor();
      }
      return pass;
    };
    if (t.grows) t.staging = pass(kBefore, kBefore, nullptr);
    if (!separate_) {
      t.last = pass(kSums, kSums, t.grows ? &t.staging : nullptr);
    } else if (t.grows) {
      t.first = pass(kBefore, kSums, &t.staging);
      t.last = pass(kSums, kAfter, &t.first);
    } else {
      t.first = pass(kSums, kBefore, nullptr);
      t.last = pass(kAfter, kSums, &t.first);
    }
    const Footprint needs = footprint(tile);
    t.inner_room = shared.reserve(needs.inner);
    t.outer_room = shared.reserve(needs.outer);
    t.grid.shared_bytes = shared.bytes();
  }

  int64_t march(const Extents& tile) const {
    const int64_t steps = ceil_div(whole_[kPlanes], tile[kPlanes]), others = count(tile) / steps;
    int64_t march = 1;
    while (march < steps && overlap(kPlanes, march * tile[kPlanes]) > kPlaneOverlapGoal &&
           others * ceil_div(steps, march + 1) >= kThinGrid) {
      ++march;
    }
    return ceil_div(steps, ceil_div(steps, march));
  }

 private:
  int64_t granule(int d) const {
    if (d == kChannels) return t_.granule == 1 ? t_.width : whole_[d];
    return d == kColumns && t_.grows ? t_.granule : 1;
  }

  int64_t reach(int d, int64_t extent) const {
    const Ranges& r = t_.axes[d].terms;
    if (extent >= whole_[d]) {
      const Bounds<int> all = r(Bounds<int>{0, static_cast<int>(whole_[d])});
      return std::max(all.end, 1);
    }
    const int64_t most = ceil_div((extent - 1) * r.scale + r.high - r.low, r.by.divisor());
    return std::min<int64_t>(most, r.limit);
  }

  // How many times over the tiles together read the source along a dimension.
  double overlap(int d, int64_t extent) const {
    const double read = static_cast<double>(reach(d, extent)) * ceil_div(whole_[d], extent);
    return std::max(read / reach(d, whole_[d]), 1.0);
  }

  double cost(const Extents& tile) const {
    const Extents box = source_of(tile);
    const Extents &narrow = t_.grows ? box : tile, &wide = t_.grows ? tile : box;
    const double planes = overlap(kPlanes, tile[kPlanes]);
    double cost = separate_ && !t_.grows ? 1 + kSharedPlaneCost * (planes - 1) : planes;
    cost *= overlap(kRows, tile[kRows]) * overlap(kColumns, tile[kColumns]);
    if (tile[kChannels] < whole_[kChannels]) {
      cost *= 1 + kCutBytes / (tile[kChannels] * element_bytes_);
    } else if (tile[kColumns] < whole_[kColumns]) {
      cost *= 1 + kCutBytes / (wide[kColumns] * wide[kChannels] * element_bytes_);
    }
    const int64_t rows = narrow[kBatch] * narrow[kPlanes] * narrow[kRows];
    // A thread takes several rows at once, whether there are that many or not.
    return rows < kRowsAtOnce ? cost * kRowsAtOnce / rows : cost;
  }

  int64_t row_entry_bytes() const {
    return wide_bytes_ == sizeof(float) ? sizeof(Row<float>) : sizeof(Row<double>);
  }

  // Bytes of shared memory.
  struct Footprint {
    int64_t inner, outer, tables;
  };
  Footprint footprint(const Extents& tile) const {
    const Extents box = source_of(tile);
    const Extents &narrow = t_.grows ? box : tile, &wide = t_.grows ? tile : box;
    const auto rows = [&](const Extents& planes, const Extents& rows) {
      return tile[kBatch] * planes[kPlanes] * rows[kRows];
    };
    const auto row_bytes = [&](const Extents& of) {
      return of[kColumns] * tile[kChannels] * wide_bytes_;
    };
    const int64_t staged = t_.grows ? rows(box, box) : 0,
                  between = separate_ ? rows(narrow, wide) : 0;
    return {rows(narrow, narrow) * row_bytes(wide),
            std::max(staged * row_bytes(box), between * row_bytes(wide)),
            (staged + between + rows(tile, tile)) * row_entry_bytes()};
  }

  bool fits(const Extents& tile) const {
    const auto [inner, outer, tables] = footprint(tile);
    // Offsets within a tile are 32 bits wide.
    const bool addressable = tile[kBatch] == 1 || tile[kBatch] * largest_map_ <= kMaxIndex / 2;
    return addressable && inner + outer + tables <= kSharedBudget;
  }

  int64_t count(const Extents& tile) const {
    int64_t count = 1;
    for (int d = 0; d < kDims; ++d) count *= ceil_div(whole_[d], tile[d]);
    return count;
  }

  // A tile's part of the larger array.
  int64_t elements(const Extents& tile) const {
    const Extents wide = t_.grows ? tile : source_of(tile);
    return std::accumulate(wide.begin(), wide.end(), int64_t{1}, std::multiplies());
  }

  const PoolTiling& t_;
  bool separate_;
  int64_t largest_map_;
  int element_bytes_, wide_bytes_;
  Extents whole_;
};

// Whether to sum across planes and across rows in two passes, rather than over both at once.
bool worth_two_passes(const Gather& gather, const PoolTiling& t, int64_t row_bytes) {
  if (t.axes[kRows].identity) return false;
  // Reading every other short row would waste most of each sector.
  if (!t.grows && row_bytes < kMinStridedRowBytes) return true;
  if (t.axes[kPlanes].identity) return false;
  const int64_t planes = gather.max_terms(0), rows = gather.max_terms(1);
  return planes * rows > kMaxTermsAtOnce;
}

}  // namespace

std::optional<PoolTiling> tile_pooling(const Gather& gather) {
  int64_t source_map = gather.channels, result_map = gather.channels;
  for (int a = 0; a < 3; ++a) {
    source_map *= gather.source_size(a);
    result_map *= gather.result_size(a);
    if (std::max(source_map, result_map) > kMaxIndex) return {};
    if (!fits_32_bits(gather.axes[a]) || gather.max_terms(a) > kMaxTerms) return {};
  }
  if (std::max(gather.batch, gather.channels) > kMaxIndex / 2) return {};

  PoolTiling t{};
  t.scale = gather.divisor ? 1 / gather.divisor : 1;
  t.axes[kBatch] = unpooled(gather.batch);
  t.axes[kChannels] = unpooled(gather.channels);
  for (int a = 0; a < 3; ++a) {
    const Windows& windows = gather.axes[a];
    const int64_t common = gather.divisor ? 1 : windows.common_divisor();
    t.axes[kPlanes + a] = pooled(windows, gather.forward, common == 0);
    if (common) t.scale /= common;
  }

  // Only the kernel that grows can weigh its terms.
  t.grows = 2 * result_map > 3 * source_map || (!gather.forward && !gather.divisor);

  const int element_bytes = visit_real(gather.dtype, [](auto element) { return sizeof(element); });
  const PoolAxis& columns = t.axes[kColumns];
  const int64_t row_bytes =
      (t.grows ? columns.result_size : columns.source_size) * gather.channels * element_bytes;
  const bool separate = worth_two_passes(gather, t, row_bytes);

  // The half types also come in fours, for rows such as 28. Vectors can tie channels together, so
  // a window that fits no tile with them may fit one without.
  const int word_bytes = widest_word(row_bytes, t.grows ? gather.result : gather.source);
  const int vector = word_bytes / element_bytes;
  for (int width : {word_bytes == kVectorBytes || vector == 4 ? vector : 1, 1}) {
    t.width = width;
    t.granule = width / std::gcd<int64_t>(width, gather.channels);
    const Tiler tiler(t, separate, std::max(source_map, result_map), element_bytes);
    const std::optional<Extents> tile = tiler.choose();
    if (!tile) continue;

    tiler.lay_out(*tile, t);
    t.march = static_cast<int>(tiler.march(*tile));
    t.grid.blocks = 1;
    for (int d = 0; d < kDims; ++d) {
      t.tiles[d] =
          Divider(ceil_div(t.axes[d].result_size, (*tile)[d] * (d == kPlanes ? t.march : 1)));
      t.grid.blocks *= t.tiles[d].divisor();
    }
    return t;
  }
  return {};
}

}  // namespace jaxgrad::cuda
