// A thread brings pieces of two arrays to the points, multiplies them as matrices at each point,
// and brings the sums back into the third. Nothing that is transformed leaves its workspace.
#include "xla_ffi/cpu/conv/winograd.h"

#include <atomic>

#include "xla_ffi/cpu/conv/arrays.h"
#include "xla_ffi/cpu/loops/products.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

constexpr int64_t kFloats = kLanes<float>;
// The gradient's sums move from float to double after so many blocks.
constexpr int64_t kBlocksInFloat = 32;
// A part of it has so many at least, which outweigh bringing its sums back from the points.
constexpr int64_t kLeastBlocks = 2;
constexpr int64_t kMostVectors = Tiling::kMostChannels / kFloats;

// The outputs that the product loop holds in its registers. `first` counts the band's vectors.
struct Panel {
  int64_t first, width;
  Channels outputs;
};

class Worker {
 public:
  Worker(const Convolution& conv, const Tiling& tiling)
      : conv_(conv),
        tiling_(tiling),
        sizes_(tiling.footprint),
        strips_(tiling.tiles, tiling.strip),
        taps_(for_axes([&](int a) { return conv.axes[a].taps; })),
        of_x_(tiling.axes, Role::kX),
        of_y_(tiling.axes, Role::kY),
        of_filter_(tiling.axes, Role::kFilter, conv.flipped),
        stage_(reinterpret_cast<Floats*>(workspace())),
        room_(stage_ + sizes_.stage),
        x_(room_ + sizes_.stage),
        y_(x_ + tiling.points * sizes_.x),
        filter_(y_ + tiling.points * sizes_.y) {}

  bool is_finite() const {
    for (int i = 0; i < kFloats; ++i) {
      if (probe_[i] != 0) return false;
    }
    return true;
  }

  // `band` counts those of all sets and groups.
  void convolve(const ConvPlan& plan, int64_t band, int64_t block) {
    const bool is_kept = band == band_ && tiling_.kept_slices == tiling_.slices;
    take(band);
    for (int64_t slice = 0; slice < tiling_.slices; ++slice) {
      Floats* filter = filter_ + slice % tiling_.kept_slices * tiling_.points * sizes_.filter;
      if (!is_kept) load_filter(slice, filter);
      const int64_t tiles = load_x(slice, block), depth = depth_of(slice);
      expect(tiles, slice);
      if (slice + 1 < tiling_.slices) {
        if (!is_kept)
          prefetch_filter(conv_, Weights::of(conv_), filter_piece(slice + 1, {0, 0, outputs_}),
                          ahead_);
        prefetch_x(slice + 1, block);
      } else {
        prefetch_y(block);
        if (block + 1 < tiling_.blocks) prefetch_x(0, block + 1);
      }
      for_each_panel([&](const Panel& panel) {
        multiply({tiles, tiling_.depth}, {depth, 1}, filter + panel.first * depth, sizes_.filter,
                 y_ + panel.first * tiling_.most_tiles, sizes_.y, panel.width, slice == 0);
      });
    }
    store_y(plan, block);
  }

  void sum_blocks(const Weights& weights, int64_t band, int64_t slice, int64_t begin, int64_t end) {
    take(band);
    const int64_t depth = depth_of(slice);
    const bool sums_y = conv_.bias && slice == 0, is_long = end - begin > kBlocksInFloat;
    Total<float> bias[kMostVectors] = {};
    if (is_long) std::fill_n(totals(), sizes_.totals / 2, Total<float>{});
    for (int64_t block = begin; block < end; ++block) {
      const int64_t tiles = load_x(slice, block), place = (block - begin) % kBlocksInFloat;
      load_y(block, sums_y ? bias : nullptr);
      expect(tiles, slice);
      if (block + 1 < end) {
        prefetch_x(slice, block + 1), prefetch_y(block + 1);
      } else {
        prefetch_filter(conv_, weights, filter_piece(slice, {0, 0, outputs_}), ahead_);
      }
      for_each_panel([&](const Panel& panel) {
        multiply({depth, 1}, {tiles, tiling_.depth}, y_ + panel.first * tiling_.most_tiles,
                 sizes_.y, filter_ + panel.first * depth, sizes_.filter, panel.width, place == 0);
      });
      const bool is_last = block + 1 == end;
      if (is_last || place + 1 == kBlocksInFloat)
        store_filter(is_last ? &weights : nullptr, slice, is_long);
    }
    if (!sums_y) return;
    for (int64_t v = 0; v < kMostVectors; ++v) stage_[v] = bias[v].rounded();
    move_bias<false>(conv_, weights, set_, outputs_, stage_);
  }

 private:
  void take(int64_t band) {
    band_ = band;
    set_ = band / tiling_.bands / conv_.groups, group_ = band / tiling_.bands % conv_.groups;
    const int64_t first = band % tiling_.bands * tiling_.channels;
    outputs_ = {group_ * conv_.outputs + first, 1,
                std::min(tiling_.channels, conv_.outputs - first)};
  }

  int64_t depth_of(int64_t slice) const {
    return std::min(tiling_.depth, conv_.inputs - slice * tiling_.depth);
  }

  Total<float>* totals() const {
    return reinterpret_cast<Total<float>*>(filter_ + tiling_.points * sizes_.filter);
  }

  template <typename F>
  void for_each_panel(const F& f) const {
    const int64_t vectors = ceil_div(outputs_.count, kFloats),
                  count = ceil_div(vectors, kPanelWidth);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = i * vectors / count, width = (i + 1) * vectors / count - first;
      const int64_t channels = std::min(width * kFloats, outputs_.count - first * kFloats);
      f(Panel{first, width, {outputs_.offset + first * kFloats, 1, channels}});
    }
  }

  // Calls `f` with each strip's example, its results, its tiles and the block's tiles before those.
  // Gives the number of all.
  template <typename F>
  int64_t for_each_strip(int64_t block, const F& f) const {
    int64_t before = 0;
    for (int64_t i = tiling_.first_strip(block); i < tiling_.first_strip(block + 1); ++i) {
      const Region tiles = strips_[i % strips_.count()];
      const Region results{
          for_axes([&](int a) { return tiles.begin[a] * tiling_.axes[a].results; }),
          for_axes([&](int a) { return tiles.extent[a] * tiling_.axes[a].results; })};
      f(example_of(conv_, set_, i / strips_.count()), results, tiles.extent, before);
      before += tiles.extent.volume();
    }
    return before;
  }

  Strip staged(const Region& region, const Triple& tiles, int64_t width) const {
    return {stage_, region.extent, width, tiles[1], tiles[2], width};
  }

  Points y_points(const Panel& panel, int64_t tile) const {
    return {y_ + panel.first * tiling_.most_tiles + tile * panel.width, sizes_.y, panel.width};
  }

  Channels inputs(int64_t slice) const {
    return {group_ * conv_.inputs + slice * tiling_.depth, 1, depth_of(slice)};
  }

  // What some results read of x.
  Region read_by(Region region) const {
    for (int a = 0; a < 3; ++a)
      region.begin[a] -= conv_.axes[a].pad_low, region.extent[a] += taps_[a] - 1;
    return region;
  }

  void expect(int64_t tiles, int64_t slice) {
    ahead_.restart(tiling_.points * tiles * depth_of(slice) * ceil_div(outputs_.count, kFloats));
  }

  void prefetch_x(int64_t slice, int64_t block) {
    const Batch x = Batch::of_x(conv_);
    for_each_strip(block, [&](int64_t example, const Region& region, const Triple&, int64_t) {
      x.prefetch(example, inputs(slice), read_by(region), ahead_);
    });
  }

  void prefetch_y(int64_t block) {
    const Batch y = Batch::like_y(conv_, conv_.y);
    for_each_strip(block, [&](int64_t example, const Region& region, const Triple&, int64_t) {
      y.prefetch(example, outputs_, region, ahead_);
    });
  }

  int64_t load_x(int64_t slice, int64_t block) {
    const Batch x = Batch::of_x(conv_);
    const int64_t width = ceil_div(depth_of(slice), kFloats), pitch = tiling_.depth / kFloats;
    return for_each_strip(
        block, [&](int64_t example, const Region& region, const Triple& tiles, int64_t at) {
          const Region read = read_by(region);
          x.load(example, inputs(slice), read, stage_, width);
          of_x_.to_points(staged(read, tiles, width), {x_ + at * pitch, sizes_.x, pitch}, room_);
        });
  }

  void load_y(int64_t block, Total<float>* sums) {
    const Batch y = Batch::like_y(conv_, conv_.y);
    for_each_strip(
        block, [&](int64_t example, const Region& region, const Triple& tiles, int64_t at) {
          for_each_panel([&](const Panel& panel) {
            y.load(example, panel.outputs, region, stage_, panel.width);
            if (sums)
              add_positions<float>(stage_, region.extent.volume(), panel.width, sums + panel.first);
            of_y_.to_points(staged(region, tiles, panel.width), y_points(panel, at), room_);
          });
        });
  }

  void store_y(const ConvPlan& plan, int64_t block) {
    const Batch y = Batch::like_y(plan, plan.y), residual = Batch::like_y(plan, plan.residual);
    Floats bias[kMostVectors];
    if (plan.bias) move_bias<true>(plan, Weights::of(plan), set_, outputs_, bias);
    for_each_strip(
        block, [&](int64_t example, const Region& region, const Triple& tiles, int64_t at) {
          for_each_panel([&](const Panel& panel) {
            of_y_.from_points(staged(region, tiles, panel.width), y_points(panel, at), room_);
            examine(region.extent.volume() * panel.width);
            if (plan.residual) residual.load(example, panel.outputs, region, room_, panel.width);
            finish<float>(stage_, region.extent.volume(), panel.width,
                          plan.bias ? bias + panel.first : nullptr, plan.residual ? room_ : nullptr,
                          plan.rectifies);
            y.store(example, panel.outputs, region, stage_, panel.width);
          });
        });
  }

  FilterPiece filter_piece(int64_t slice, const Panel& panel) const {
    return {set_, {{}, taps_}, slice * tiling_.depth, depth_of(slice), panel.outputs, panel.width};
  }

  // Between the stage of a piece and the points.
  void transform_filter(decltype(&Transform::to_points) way, const FilterPiece& piece, Floats* at) {
    const int64_t vectors = piece.depth * piece.width;
    for (int64_t v = 0; v < vectors; v += kFilterRun) {
      const Strip strip{stage_ + v, taps_, vectors, 1, 1, std::min(kFilterRun, vectors - v)};
      (of_filter_.*way)(strip, {at + v, sizes_.filter, 0}, room_);
    }
  }

  void load_filter(int64_t slice, Floats* filter) {
    for_each_panel([&](const Panel& panel) {
      const FilterPiece piece = filter_piece(slice, panel);
      move_filter<true>(conv_, Weights::of(conv_), piece, stage_);
      transform_filter(&Transform::to_points, piece, filter + panel.first * piece.depth);
    });
  }

  // Brings the sums back from the points. They may go into the totals, and on to some `weights`.
  void store_filter(const Weights* weights, int64_t slice, bool has_totals) {
    for_each_panel([&](const Panel& panel) {
      const FilterPiece piece = filter_piece(slice, panel);
      transform_filter(&Transform::from_points, piece, filter_ + panel.first * piece.depth);
      const int64_t rows = taps_.volume() * piece.depth, vectors = rows * panel.width;
      Total<float>* total = totals() + rows * panel.first;
      for (int64_t v = 0; has_totals && v < vectors; ++v)
        total[v].add(stage_[v]), stage_[v] = total[v].rounded();
      examine(vectors);
      if (weights) move_filter<false>(conv_, *weights, piece, stage_);
    });
  }

  // Notes whether the stage's first vectors are finite.
  void examine(int64_t vectors) {
    Bits<float> found = as<Bits<float>>(probe_);
    for (int64_t v = 0; v < vectors; ++v) found |= as<Bits<float>>(stage_[v] - stage_[v]);
    probe_ = as<Floats>(found);
  }

  void multiply(Matrices::Side rows, Matrices::Side terms, const Floats* factors,
                int64_t factor_pitch, Floats* sums, int64_t sum_pitch, int64_t width, bool starts) {
    add_products(Matrices{tiling_.points, x_, factors, sums, sizes_.x, factor_pitch, sum_pitch,
                          rows, terms, static_cast<int>(width), starts, &ahead_});
  }

  const Convolution& conv_;
  const Tiling& tiling_;
  const Footprint sizes_;
  const Cover strips_;
  const Triple taps_;
  const Transform of_x_, of_y_, of_filter_;
  Floats *const stage_, *const room_, *const x_, *const y_, *const filter_;
  int64_t band_ = -1, set_ = 0, group_ = 0;
  Channels outputs_{};
  Prefetcher ahead_;
  Floats probe_{};  // Zero, until a result is not finite.
};

// Each thread has one worker for all its tasks, so that it keeps the filter that it transformed.
template <typename F>
bool run_tasks(const Convolution& conv, const Tiling& tiling, const Threads& threads, int64_t count,
               const F& run) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> is_finite = true;
  parallel_for(threads, std::min(count, threads.count()), tiling.cost, [&](int64_t, int64_t) {
    Worker worker(conv, tiling);
    for (int64_t task; is_finite && (task = next++) < count;) {
      run(worker, task);
      if (!worker.is_finite()) is_finite = false;
    }
  });
  return is_finite;
}

}  // namespace

bool run_by_points(const ConvPlan& plan, Tiling tiling, const Threads& threads) {
  tiling.share_results(plan, threads.worth(tiling.cost));
  const int64_t bands = plan.sets.size() * plan.groups * tiling.bands;
  return run_tasks(plan, tiling, threads, bands * tiling.blocks, [&](Worker& worker, int64_t task) {
    worker.convolve(plan, task / tiling.blocks, task % tiling.blocks);
  });
}

bool run_by_points(const ConvFilterGradPlan& plan, Tiling tiling, const Threads& threads) {
  const int64_t filters = plan.sets.size() * plan.groups;
  const int64_t wanted = ceil_div(kGradientTasks, filters * tiling.bands * tiling.slices);
  const Parts parts(plan, std::min(wanted, tiling.blocks / kLeastBlocks));
  tiling.share_filter(plan, filters * parts.count(), threads.worth(tiling.cost));
  const int64_t pieces = filters * tiling.bands * tiling.slices;
  const bool is_finite =
      run_tasks(plan, tiling, threads, parts.count() * pieces, [&](Worker& worker, int64_t task) {
        const int64_t part = task / pieces, piece = task % pieces;
        worker.sum_blocks(parts[part], piece / tiling.slices, piece % tiling.slices,
                          part * tiling.blocks / parts.count(),
                          (part + 1) * tiling.blocks / parts.count());
      });
  if (is_finite) parts.add_up(threads);
  return is_finite;
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
