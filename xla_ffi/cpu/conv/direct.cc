// A convolution and its filter's gradient: each stages two of the three arrays, piece by piece, and
// adds up their products into the third.
#include "xla_ffi/cpu/conv/direct.h"

#include <numeric>

#include "xla_ffi/cpu/conv/schedule.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// The gradient's sums move from float to double after about so many terms.
constexpr int64_t kTermsInFloat = 2048;

template <typename R>
struct Stages {
  alignas(64) R x[kXBytes / sizeof(R)], y[kYBytes / sizeof(R)], filter[kFilterBytes / sizeof(R)];
  Link tables[(kYBytes + kFilterBytes) / kVectorBytes + 1];
  Total<R> totals[kFilterBytes / kVectorBytes];
};
static_assert(sizeof(Stages<float>) <= kWorkspaceCapacity);

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

// Along one axis, some outputs, some taps and the elements of x between them. Where x is spaced
// out, outputs fall into phases, each of which meets x through its own taps.
class Phases {
 public:
  struct Part {
    int64_t first, count, step, x_step;
  };
  struct Phase {
    Part outputs, taps;
    int64_t x_first;
  };

  Phases(const Taps& axis, int64_t first_output, int64_t outputs, int64_t first_tap, int64_t taps)
      : axis_(axis),
        outputs_(outputs),
        taps_(taps),
        output_step_(axis.spacing / std::gcd(axis.spacing, axis.stride)),
        tap_step_(axis.spacing / std::gcd(axis.spacing, axis.dilation)) {
    const int64_t start = first_output * axis.stride + first_tap * axis.dilation - axis.pad_low;
    x_begin = -floor_div(-start, axis.spacing);
    lead_ = start - x_begin * axis.spacing;
    x_extent =
        floor_div(lead_ + (outputs - 1) * axis.stride + (taps - 1) * axis.dilation, axis.spacing) +
        1;
  }

  int64_t x_begin, x_extent;
  int64_t count() const { return std::min(output_step_, outputs_); }

  Phase operator[](int64_t output) const {
    const auto part = [&](int64_t first, int64_t all, int64_t step, int64_t distance) {
      const int64_t count = ceil_div(all - first, step);
      return count > 1 ? Part{first, count, step, step * distance / axis_.spacing}
                       : Part{first, 1, 0, 0};
    };
    const Part outputs = part(output, outputs_, output_step_, axis_.stride);
    for (int64_t tap = 0; tap < std::min(tap_step_, taps_); ++tap) {
      const int64_t at = lead_ + output * axis_.stride + tap * axis_.dilation;
      if (at % axis_.spacing == 0)
        return {outputs, part(tap, taps_, tap_step_, axis_.dilation), at / axis_.spacing};
    }
    return {outputs, {}, 0};
  }

 private:
  Taps axis_;
  int64_t outputs_, taps_, output_step_, tap_step_, lead_;
};

// One thread's stages, for a slice and a region of the filter.
template <typename R>
class Piece {
 public:
  Piece(const Schedule& schedule, const Slice& slice, const Region& taps)
      : stages(*reinterpret_cast<Stages<R>*>(workspace())),
        conv_(schedule.conv),
        lanes_(schedule.lanes),
        slice_(slice),
        taps_(taps) {}

  Stages<R>& stages;
  int64_t filter_vectors() const { return taps_.extent.volume() * slice_.depth * slice_.width; }

  void load_y(const Bundle& bundle) const { move_y<true>(conv_.y, bundle, stages.y); }

  // x's stage is free by then, and takes the residual.
  void store_y(const ConvPlan& plan, int64_t set, const Bundle& bundle) const {
    const auto vectors = [](R* stage) { return reinterpret_cast<Vector<R>*>(stage); };
    alignas(64) R bias[kMaxWidth * kLanes<R>];
    if (plan.bias) move_bias<true>(plan, Weights::of(plan), set, outputs(), bias);
    if (plan.bias && lanes_ == Lanes::kTiles) spread_over_lanes(bias, slice_.width);
    if (plan.residual) move_y<true>(plan.residual, bundle, stages.x);
    finish<R>(vectors(stages.y), positions(bundle), slice_.width,
              plan.bias ? vectors(bias) : nullptr, plan.residual ? vectors(stages.x) : nullptr,
              plan.rectifies);
    move_y<false>(plan.y, bundle, stages.y);
  }

  void load_filter(int64_t set) const {
    move_filter<true>(conv_, Weights::of(conv_), filter_piece(set), stages.filter);
    if (lanes_ == Lanes::kTiles) for_each_tap(spread_over_lanes);
  }

  void store_filter(const Weights& weights, int64_t set) const {
    if (lanes_ == Lanes::kTiles) for_each_tap(sum_lanes);
    move_filter<false>(conv_, weights, filter_piece(set), stages.filter);
  }

  // Adds up the positions in y's stage.
  void add_y(const Bundle& bundle, Total<R>* totals) const {
    auto* y = reinterpret_cast<Vector<R>*>(stages.y);
    for (int64_t v = 0; lanes_ == Lanes::kTiles && v < positions(bundle) * slice_.width; ++v)
      y[v] = first_lanes<R>(y[v], bundle.count);
    add_positions<R>(y, positions(bundle), slice_.width, totals);
  }

  void store_bias(const Weights& weights, int64_t set, const Total<R>* totals) const {
    for (int v = 0; v < slice_.width; ++v) store(stages.y + v * kLanes<R>, totals[v].rounded());
    if (lanes_ == Lanes::kTiles) sum_lanes(stages.y, slice_.width);
    move_bias<false>(conv_, weights, set, outputs(), stages.y);
  }

  // In y's stage.
  int64_t positions(const Bundle& bundle) const { return stacked(bundle) * bundle.extent.volume(); }

  // Only with kOutputs are there enough products to hide the wait behind.
  void prefetch_x(const Bundle& bundle, Prefetcher& ahead) const {
    if (lanes_ == Lanes::kOutputs) prefetch(Batch::of_x(conv_), inputs(), read_by(bundle), ahead);
  }
  void prefetch_y(const Bundle& bundle, Prefetcher& ahead) const {
    if (lanes_ == Lanes::kOutputs)
      prefetch(Batch::like_y(conv_, conv_.y), outputs(), bundle, ahead);
  }
  void prefetch_filter(const Weights& weights, int64_t set, Prefetcher& ahead) const {
    if (lanes_ == Lanes::kOutputs)
      JAXGRAD_ISA::prefetch_filter(conv_, weights, filter_piece(set), ahead);
  }

  // The multiply-adds of vectors that `multiply` does.
  int64_t work(const Bundle& bundle) const {
    int64_t work = positions(bundle) * filter_vectors();
    for (const Taps& axis : conv_.axes) work = ceil_div(work, axis.spacing);
    return work;
  }

  // Stages what the bundle reads of x, and adds its products to y's stage or to the filter's.
  void multiply(const Bundle& bundle, bool into_y, bool starts, Prefetcher& ahead) const {
    const Phases phases[] = {along(0, bundle), along(1, bundle), along(2, bundle)};
    const Bundle read = read_by(bundle);
    Operand operand = lanes_ == Lanes::kOutputs ? Operand::kNumber : Operand::kVectors;
    const int x_width = slice_.x_width;
    move<true>(Batch::of_x(conv_), inputs(), read, stages.x, x_width);

    const auto link = [](int64_t x, int64_t other) {
      return Link{static_cast<int32_t>(x), static_cast<int32_t>(other)};
    };
    const int64_t sum = slice_.width * kLanes<R>;
    const Cover all(for_axes([&](int a) { return phases[a].count(); }), {1, 1, 1});
    for (int64_t i = 0; i < all.count(); ++i) {
      Lattice outputs{}, taps{};
      outputs.along[0] = {stacked(bundle), link(read.extent.volume() * x_width * kLanes<R>,
                                                bundle.extent.volume() * sum)};
      taps.along[3] = {slice_.depth, link(1, sum)};
      int64_t x_pitch = x_width * kLanes<R>, y_pitch = sum, tap_pitch = slice_.depth * sum;
      for (int a = 2; a >= 0; --a) {
        const auto [o, t, x_first] = phases[a][all[i].begin[a]];
        const int64_t first_tap = conv_.flipped ? taps_.extent[a] - 1 - t.first : t.first;
        outputs.first.other += o.first * y_pitch;
        outputs.along[a + 1] = {o.count, link(o.x_step * x_pitch, o.step * y_pitch)};
        taps.first =
            link(taps.first.x + x_first * x_pitch, taps.first.other + first_tap * tap_pitch);
        taps.along[a] = {t.count,
                         link(t.x_step * x_pitch, (conv_.flipped ? -t.step : t.step) * tap_pitch)};
        x_pitch *= read.extent[a], y_pitch *= bundle.extent[a], tap_pitch *= taps_.extent[a];
      }
      R* factors = into_y ? stages.filter : stages.y;
      Lattice& terms = into_y ? taps : outputs;
      // Stages are paired once, and of all the terms only the inputs are alike in every phase.
      Progression* paired = in_pairs(terms, into_y ? 1 : all.count() == 1 ? 4 : 0);
      if (paired && i == 0) {
        const int64_t x_vectors = stacked(bundle) * read.extent.volume() * x_width,
                      vectors = into_y ? filter_vectors() : positions(bundle) * slice_.width;
        pair_up(reinterpret_cast<float*>(stages.x), x_vectors * kLanes<R>, paired->step.x);
        pair_up(reinterpret_cast<float*>(factors), vectors * kLanes<R>, paired->step.other);
        operand = Operand::kPair;
      }
      if (paired) *paired = {paired->count / 2, link(2 * paired->step.x, 2 * paired->step.other)};
      add_products<R>({stages.x, factors, into_y ? stages.y : stages.filter,
                       into_y ? outputs : taps, terms, slice_.width, operand, starts, stages.tables,
                       &ahead});
    }
  }

 private:
  // Of the last few progressions, the outermost whose terms can be taken in pairs, if that gains.
  Progression* in_pairs(Lattice& terms, int among) const {
    if (lanes_ != Lanes::kOutputs || !multiplies_pairs(conv_.dtype)) return nullptr;
    for (Progression& progression : std::span(terms.along).last(among)) {
      if (progression.count % 2 == 0) return &progression;
    }
    return nullptr;
  }

  Phases along(int a, const Bundle& bundle) const {
    return {conv_.axes[a], bundle.tiles[0].begin[a], bundle.extent[a], taps_.begin[a],
            taps_.extent[a]};
  }

  // The tiles of x that a bundle reads.
  Bundle read_by(const Bundle& bundle) const {
    Bundle read;
    read.count = bundle.count;
    for (int a = 0; a < 3; ++a) {
      const Taps& axis = conv_.axes[a];
      const Phases phases = along(a, bundle);
      read.extent[a] = phases.x_extent;
      for (int k = 0; k < bundle.count; ++k) {
        const int64_t ahead = bundle.tiles[k].begin[a] - bundle.tiles[0].begin[a];
        read.tiles[k].example = bundle.tiles[k].example;
        read.tiles[k].begin[a] = phases.x_begin + ahead * axis.stride / axis.spacing;
      }
    }
    return read;
  }

  static void prefetch(const Batch& batch, const Channels& channels, const Bundle& bundle,
                       Prefetcher& ahead) {
    for (int k = 0; k < bundle.count; ++k)
      batch.prefetch(bundle.tiles[k].example, channels, {bundle.tiles[k].begin, bundle.extent},
                     ahead);
  }

  Channels inputs() const { return {slice_.first_x, slice_.x_stride, slice_.x_count}; }
  Channels outputs() const { return {slice_.first_y, slice_.y_stride, slice_.count}; }

  // The tiles that follow each other in a stage, and do not share its vectors.
  int stacked(const Bundle& bundle) const { return lanes_ == Lanes::kTiles ? 1 : bundle.count; }

  FilterPiece filter_piece(int64_t set) const {
    Region stored = taps_;
    for (int a = 0; a < 3 && conv_.flipped; ++a)
      stored.begin[a] = conv_.axes[a].taps - taps_.begin[a] - taps_.extent[a];
    return {set, stored, slice_.input, slice_.depth, outputs(), slice_.width};
  }

  template <bool kLoads>
  void move_y(void* data, const Bundle& bundle, R* stage) const {
    move<kLoads>(Batch::like_y(conv_, data), outputs(), bundle, stage, slice_.width);
  }

  template <bool kLoads>
  void move(const Batch& batch, const Channels& channels, const Bundle& bundle, R* stage,
            int width) const {
    if (lanes_ == Lanes::kTiles) {
      LaneTile tiles[kLanes<R>];
      for (int k = 0; k < bundle.count; ++k)
        tiles[k] = {batch.placed(bundle.tiles[k].example, channels).offset, bundle.tiles[k].begin};
      const std::span<const LaneTile> used(tiles, bundle.count);
      return kLoads ? load_stage(batch.maps, used, bundle.extent, stage)
                    : store_stage(batch.maps, used, bundle.extent, stage);
    }
    for (int k = 0; k < bundle.count; ++k, stage += bundle.extent.volume() * width * kLanes<R>) {
      const auto& [example, begin] = bundle.tiles[k];
      kLoads ? batch.load(example, channels, {begin, bundle.extent}, stage, width)
             : batch.store(example, channels, {begin, bundle.extent}, stage, width);
    }
  }

  // With kTiles, a weight has a whole vector in the stage.
  void for_each_tap(void f(R* tap, int width)) const {
    for (int64_t v = 0; v < filter_vectors(); v += slice_.width)
      f(stages.filter + v * kLanes<R>, slice_.width);
  }
  static void spread_over_lanes(R* tap, int width) {
    R weights[kMaxWidth];
    std::copy_n(tap, width, weights);
    for (int v = 0; v < width; ++v) store(tap + v * kLanes<R>, weights[v] - Vector<R>{});
  }
  static void sum_lanes(R* tap, int width) {
    for (int v = 0; v < width; ++v)
      tap[v] = std::accumulate(tap + v * kLanes<R>, tap + (v + 1) * kLanes<R>, 0.0);
  }

  const Convolution& conv_;
  const Lanes lanes_;
  const Slice slice_;
  const Region taps_;
};

template <typename R>
void convolve(const ConvPlan& plan, const Threads& threads) {
  const Schedule schedule(plan, 2 * threads.count());
  const Cover regions = schedule.filter_regions();
  const int64_t blocks = schedule.blocks(), bundles = schedule.bundles();
  const int64_t pieces = schedule.slices() * regions.count();
  parallel_for(threads, plan.sets.size() * bundles * blocks, schedule.cost(),
               [&](int64_t begin, int64_t end) {
                 Prefetcher ahead;
                 for (int64_t task = begin; task < end; ++task) {
                   const int64_t set = task / blocks / bundles;
                   const Bundle bundle = schedule.bundle(set, task / blocks % bundles);
                   const auto piece_at = [&](int64_t i) {
                     return Piece<R>(schedule, schedule.slice(task % blocks, i / regions.count()),
                                     regions[i % regions.count()]);
                   };
                   for (int64_t i = 0; i < pieces; ++i) {
                     const Piece<R> piece = piece_at(i);
                     const bool is_last = i == pieces - 1;
                     ahead.restart(piece.work(bundle));
                     if (is_last) {
                       piece.prefetch_y(bundle, ahead);
                     } else {
                       const Piece<R> next = piece_at(i + 1);
                       next.prefetch_filter(Weights::of(plan), set, ahead),
                           next.prefetch_x(bundle, ahead);
                     }
                     piece.load_filter(set);
                     piece.multiply(bundle, true, i == 0, ahead);
                     if (is_last) piece.store_y(plan, set, bundle);
                   }
                 }
               });
}

// Leaves the sums over some bundles in the filter's stage, and adds those of y to any `bias`.
template <typename R>
void sum_bundles(const Schedule& schedule, const Piece<R>& piece, int64_t set, int64_t begin,
                 int64_t end, const Weights& weights, Total<R>* bias) {
  Prefetcher ahead;
  const int64_t vectors = piece.filter_vectors();
  auto* sums = reinterpret_cast<Vector<R>*>(piece.stages.filter);
  Total<R>* totals = piece.stages.totals;
  for (int64_t v = 0; v < vectors; ++v) sums[v] = Vector<R>{}, totals[v] = {};
  for (int64_t i = begin, terms = 0; i < end;) {
    const Bundle bundle = schedule.bundle(set, i);
    // Lanes that have no tile repeat the last one, and must not count.
    const int used = schedule.lanes == Lanes::kTiles ? bundle.count : kLanes<R>;
    piece.load_y(bundle);
    if (bias) piece.add_y(bundle, bias);
    ahead.restart(piece.work(bundle));
    if (i + 1 == end) {
      piece.prefetch_filter(weights, set, ahead);
    } else if (schedule.lanes == Lanes::kOutputs) {
      const Bundle next = schedule.bundle(set, i + 1);
      piece.prefetch_y(next, ahead), piece.prefetch_x(next, ahead);
    }
    piece.multiply(bundle, false, false, ahead);
    terms += piece.positions(bundle);
    if (++i < end && terms < kTermsInFloat && schedule.lanes != Lanes::kTiles) continue;
    for (int64_t v = 0; v < vectors; ++v)
      totals[v].add(first_lanes<R>(std::exchange(sums[v], Vector<R>{}), used));
    terms = 0;
  }
  for (int64_t v = 0; v < vectors; ++v) sums[v] = totals[v].rounded();
}

template <typename R>
void find_filter_gradient(const ConvFilterGradPlan& plan, const Threads& threads) {
  const Schedule schedule(plan, kGradientTasks / 4);
  const Cover regions = schedule.filter_regions();
  const int64_t sets = plan.sets.size(), bundles = schedule.bundles();
  const int64_t per_block = schedule.slices() * regions.count(),
                per_set = schedule.blocks() * per_block;
  const Parts parts(plan, std::min(ceil_div(kGradientTasks, sets * per_set), bundles));
  const int64_t count = parts.count();

  parallel_for(threads, count * sets * per_set, schedule.cost(), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task / per_set / sets, set = task / per_set % sets, i = task % per_set;
      const Slice slice = schedule.slice(i / per_block, i % per_block / regions.count());
      const Piece<R> piece(schedule, slice, regions[i % regions.count()]);
      const bool sums_y = plan.bias && i % per_block == 0;
      Total<R> bias[kMaxWidth] = {};
      sum_bundles(schedule, piece, set, part * bundles / count, (part + 1) * bundles / count,
                  parts[part], sums_y ? bias : nullptr);
      piece.store_filter(parts[part], set);
      if (sums_y) piece.store_bias(parts[part], set, bias);
    }
  });
  parts.add_up(threads);
}

}  // namespace

void run_directly(const ConvPlan& plan, const Threads& threads) {
  plan.dtype == DType::kF64 ? convolve<double>(plan, threads) : convolve<float>(plan, threads);
}

void run_directly(const ConvFilterGradPlan& plan, const Threads& threads) {
  (plan.dtype == DType::kF64 ? find_filter_gradient<double> : find_filter_gradient<float>)(plan,
                                                                                           threads);
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
