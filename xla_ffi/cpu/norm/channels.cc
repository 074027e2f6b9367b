// Batch norm and group norm. One pass takes two sums for each channel, and a second applies what
// follows from them. A unit is some whole groups of one set. Where there are many, one thread makes
// both passes over a unit while it is in the cache. Otherwise the rows are cut into parts.
#include <vector>

#include "xla_ffi/cpu/norm/tiles.h"

namespace jaxgrad::cpu::JAXGRAD_ISA::norm {
namespace {

constexpr int64_t kTileSize = 4096, kMostChannels = Normalization::kMostMembers;
constexpr int64_t kLeastStretch = 1024;  // Of elements that a unit reads in one piece.
constexpr int64_t kEnoughUnits = 8, kMostTasks = 32, kPartBytes = 256 << 10, kLeastRows = 64;

// With `kLines`, a line is one channel's run. Otherwise the channels are the columns.
template <bool kLines>
class Schedule {
 public:
  Schedule(const Normalization& plan, int64_t traffic) : plan_(plan), traffic_(traffic) {
    const int64_t most = std::min(kMostChannels / plan.members, plan.groups);
    groups_ = kLines ? std::min(ceil_div(kLeastStretch, plan.members * plan.run), most) : most;
    units_ = plan.sets.size() * ceil_div(plan.groups, groups_);
    const int64_t wanted = std::min(traffic / kPartBytes, kMostTasks) / units_;
    const int64_t possible = plan.rows * plan.run / kLeastRows;
    parts =
        units_ < kEnoughUnits ? std::clamp<int64_t>(std::min(wanted, possible), 1, plan.rows) : 1;
    channels = groups_ * plan.members;
  }

  struct Task {
    int64_t set, part;
    int64_t first, count;  // Its channels.
  };

  int64_t rows_before(int64_t part) const { return plan_.rows * part / parts; }
  // The elements that a channel has in a part.
  int64_t size_of(int64_t part) const {
    return (rows_before(part + 1) - rows_before(part)) * plan_.run;
  }
  int64_t tile_size() const { return 4 * kTileSize + kLanes<float> * padded(channels); }

  // Calls `f(extent, channel, ahead)` while it gives true, with the tile's first channel in the
  // task and the distance to the next tile.
  template <typename F>
  void for_tiles(const Task& task, const F& f) const {
    const int64_t run = plan_.run, pitch = plan_.groups * plan_.members * run;
    const int64_t start = task.set * plan_.rows * pitch + task.first * run;
    const int64_t step =
        std::max<int64_t>(kTileSize / padded(kLines ? run : task.count) / 4 * 4, 4);
    for (int64_t row = rows_before(task.part), end = rows_before(task.part + 1); row < end;) {
      const int64_t offset = start + row * pitch;
      if constexpr (!kLines) {
        if (!f(Extent{offset, std::min(step, end - row), task.count, pitch}, 0, step * pitch))
          return;
        row += step;
        continue;
      }
      for (int64_t c = 0; c < task.count; c += step) {
        for (int64_t at = 0; at < run; at += kTileSize) {
          const Extent tile{offset + c * run + at, std::min(step, task.count - c),
                            std::min(kTileSize, run - at), run};
          const int64_t next = plan_.rows > 1 ? pitch : tile.rows * run;
          if (!f(tile, c, run > kTileSize ? kPrefetchBytes / 4 : next)) return;
        }
      }
      ++row;
    }
  }

  // `Worker` gathers a part's sums, combines those of a unit, and applies them to a part.
  template <typename Worker, typename... Shared>
  void run(const Threads& threads, const Shared&... shared) const {
    const auto pass = [&](const auto& step) {
      parallel_for(threads, units_ * parts, traffic_, [&](int64_t begin, int64_t end) {
        Worker worker{*this, shared...};
        for (int64_t i = begin; i < end; ++i) step(worker, task(i));
      });
    };
    if (parts == 1) {
      return pass([](Worker& worker, const Task& task) {
        worker.gather(task), worker.combine(task), worker.apply(task);
      });
    }
    pass([](Worker& worker, const Task& task) { worker.gather(task); });
    Worker worker{*this, shared...};
    for (int64_t unit = 0; unit < units_; ++unit) worker.combine(task(unit * parts));
    pass([](Worker& worker, const Task& task) { worker.apply(task); });
  }

  int64_t parts, channels;

 private:
  Task task(int64_t i) const {
    const int64_t per_set = ceil_div(plan_.groups, groups_), unit = i / parts;
    const int64_t first = unit % per_set * channels;
    return {unit / per_set, i % parts, first,
            std::min(channels, plan_.groups * plan_.members - first)};
  }

  const Normalization& plan_;
  int64_t traffic_, groups_, units_;
};

// What both directions keep in a thread's workspace.
template <bool kLines, typename P>
struct Worker {
  using Loop = Loops<kLines, kLines>;
  using Task = typename Schedule<kLines>::Task;

  Worker(const Schedule<kLines>& schedule, const P& plan, const Typed& result)
      : schedule(schedule),
        plan(plan),
        tiles(arena, schedule.tile_size()),
        c(Coefficients::in(arena, schedule.channels)),
        sums(arena, schedule.channels),
        bypass(bypasses(result, size_of(plan), traffic_of(plan))) {}

  // Calls `f` with each group's first channel in the task, and its place among the statistics.
  template <typename F>
  void for_groups(const Task& task, const F& f) const {
    int64_t s = task.set * plan.groups + task.first / plan.members;
    for (int64_t channel = 0; channel < task.count; channel += plan.members) f(channel, s++);
  }
  // Takes up the task's weights and statistics.
  void recall(const Task& task) {
    const int64_t first = weights_of(plan, task.set) + task.first;
    c.scale = plan.scale + first, c.bias = plan.bias + first;
    for_groups(task, [&](int64_t channel, int64_t s) {
      c.set_statistics(channel, plan.mean[s], plan.variance[s], plan.epsilon);
      spread(c.mean, channel), spread(c.rstd, channel);
    });
  }
  void spread(float* values, int64_t channel) const {
    std::fill_n(values + channel, plan.members, values[channel]);
  }
  template <typename F>
  void write(const Task& task, const Typed& other, const Typed& result, const F& loop) {
    schedule.for_tiles(task, [&](const Extent& at, int64_t channel, int64_t ahead) {
      Tile tile = tiles.inputs(plan, at);
      tile.ahead = ahead, tile.bypass = bypass;
      tiles.add_result(tile, other, result, at);
      loop(tile, c.from(channel));
      write_back(tile.result, result, at);
      return true;
    });
  }

  const Schedule<kLines>& schedule;
  const P& plan;
  Arena arena;
  const Tiles tiles;
  Coefficients c;
  Sums sums;
  const bool bypass;
};

// Of one group in one part.
struct Partial {
  double mean, variance;
};

template <bool kLines>
struct Forward : Worker<kLines, NormPlan> {
  using Base = Worker<kLines, NormPlan>;
  using Base::c, Base::plan, Base::schedule, Base::sums, Base::tiles;
  using typename Base::Loop, typename Base::Task;

  Forward(const Schedule<kLines>& schedule, const NormPlan& plan, Partial* partials)
      : Base(schedule, plan, plan.y), partials(partials) {}

  void gather(const Task& task) {
    std::fill_n(c.mean, task.count, 0.0f);
    // A first look at a few elements gives a shift that is nearly always close enough.
    if (plan.centres) measure(task, true);
    if (!measure(task, false)) measure(task, false);
  }

  void combine(const Task& task) {
    double shares[kMostTasks];
    for (int64_t part = 0; part < schedule.parts; ++part)
      shares[part] = schedule.size_of(part) / static_cast<double>(plan.rows * plan.run);
    Base::for_groups(task, [&](int64_t, int64_t s) {
      const Partial* own = partials + s * schedule.parts;
      double mean = 0, variance = 0;
      for (int64_t part = 0; part < schedule.parts; ++part) mean += own[part].mean * shares[part];
      for (int64_t part = 0; part < schedule.parts; ++part) {
        const double d = plan.centres ? own[part].mean - mean : 0;
        variance += (own[part].variance + d * d) * shares[part];
      }
      plan.mean[s] = static_cast<float>(mean), plan.variance[s] = static_cast<float>(variance);
    });
  }

  void apply(const Task& task) {
    Base::recall(task);
    Base::write(task, plan.residual, plan.y, Loop::normalize);
  }

 private:
  // Takes each group's moments about its shift. Moves those shifts that were too far off to the
  // mean, and gives whether none was.
  bool measure(const Task& task, bool is_glance) {
    constexpr int64_t kGlance = 64;
    int64_t seen = is_glance ? 0 : schedule.size_of(task.part);
    sums.clear(task.count, !kLines);
    schedule.for_tiles(task, [&](Extent at, int64_t channel, int64_t ahead) {
      if (is_glance && kLines) {
        if (at.offset % plan.run != 0) return true;
        seen = at.width = std::min(at.width, kGlance);
      } else if (is_glance) {
        seen += at.rows = std::min(at.rows, kGlance);
      }
      Tile tile = tiles.inputs(plan, at);
      tile.ahead = ahead;
      Loop::add_moments(tile, c.mean + channel, sums, channel);
      return !is_glance || (kLines ? channel + at.rows < task.count : seen < kGlance / 2);
    });
    sums.settle();

    bool is_accurate = true;
    const double inverse = 1.0 / (seen * plan.members);
    Base::for_groups(task, [&](int64_t channel, int64_t s) {
      double first = 0, second = 0;
      for (int64_t i = channel; i < channel + plan.members; ++i)
        first += sums.first[i], second += sums.second[i];
      const Moments found(c.mean[channel], plan.centres ? first : 0, second, inverse);
      partials[s * schedule.parts + task.part] = {found.mean, found.variance};
      if (found.is_accurate && !is_glance) return;
      std::fill_n(c.mean + channel, plan.members, found.as_shift());
      is_accurate = false;
    });
    return is_accurate;
  }

  Partial* const partials;
};

// Of one group, as `Coefficients::set_gradient` takes them.
struct GradientMeans {
  double plain, with_d;
};

template <bool kLines>
struct Backward : Worker<kLines, NormGradPlan> {
  using Base = Worker<kLines, NormGradPlan>;
  using Base::c, Base::plan, Base::schedule, Base::sums, Base::tiles;
  using typename Base::Loop, typename Base::Task;

  Backward(const Schedule<kLines>& schedule, const NormGradPlan& plan,
           const WeightGradients& weights, GradientMeans* means)
      : Base(schedule, plan, plan.dx), weights(weights), means(means) {}

  void gather(const Task& task) {
    Base::recall(task);
    sums.clear(task.count, !kLines);
    schedule.for_tiles(task, [&](const Extent& at, int64_t channel, int64_t ahead) {
      Tile tile = tiles.inputs(plan, at);
      tile.ahead = ahead;
      Loop::add_gradients(tile, c.from(channel), sums, sums, channel);
      return true;
    });
    sums.settle();
    double *dbias = weights.of_bias(task.set, task.part) + task.first,
           *dscale = weights.of_scale(task.set, task.part) + task.first;
    for (int64_t i = 0; i < task.count; ++i)
      dbias[i] = sums.first[i], dscale[i] = sums.second[i] * c.rstd[i];
  }

  void combine(const Task& task) {
    if (schedule.parts > 1) Base::recall(task);
    const double inverse = 1.0 / (plan.rows * plan.members * plan.run);
    Base::for_groups(task, [&](int64_t channel, int64_t s) {
      double plain = 0, with_d = 0;
      for (int64_t part = 0; part < schedule.parts; ++part) {
        for (int64_t i = channel; i < channel + plan.members; ++i) {
          plain += weights.of_bias(task.set, part)[task.first + i] * c.scale[i];
          with_d += weights.of_scale(task.set, part)[task.first + i] * c.scale[i];
        }
      }
      // The scale's gradient has the factor rstd, which is zero for an infinite variance.
      if (c.rstd[channel] != 0) with_d /= c.rstd[channel];
      means[s] = {plain * inverse, with_d * inverse};
    });
  }

  void apply(const Task& task) {
    if (schedule.parts > 1) Base::recall(task);
    Base::for_groups(task, [&](int64_t channel, int64_t s) {
      c.set_gradient(channel, means[s].plain, means[s].with_d, plan.centres);
      Base::spread(c.slope, channel), Base::spread(c.offset, channel);
    });
    Base::write(task, plan.addend, plan.dx, Loop::gradient);
  }

 private:
  const WeightGradients& weights;
  GradientMeans* const means;
};

template <bool kLines>
void run(const NormPlan& plan, const Threads& threads) {
  const Schedule<kLines> schedule(plan, traffic_of(plan));
  std::vector<Partial> partials(plan.sets.size() * plan.groups * schedule.parts);
  schedule.template run<Forward<kLines>>(threads, plan, partials.data());
}

template <bool kLines>
void run(const NormGradPlan& plan, const Threads& threads) {
  const Schedule<kLines> schedule(plan, traffic_of(plan));
  const WeightGradients weights(plan, schedule.parts);
  std::vector<GradientMeans> means(plan.sets.size() * plan.groups);
  schedule.template run<Backward<kLines>>(threads, plan, weights, means.data());
  weights.write();
}

}  // namespace

void run_on_channels(const NormPlan& plan, const Threads& threads) {
  plan.run > 1 ? run<true>(plan, threads) : run<false>(plan, threads);
}
void run_on_channels(const NormGradPlan& plan, const Threads& threads) {
  plan.run > 1 ? run<true>(plan, threads) : run<false>(plan, threads);
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA::norm
