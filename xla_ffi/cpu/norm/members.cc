// Layer norm. A tile holds all that its statistics are taken over, so memory is read once.
#include "xla_ffi/cpu/norm/tiles.h"

namespace jaxgrad::cpu::JAXGRAD_ISA::norm {
namespace {

constexpr int64_t kTileSize = 2048;  // So that the tiles of x, dy and dx fit in L1 together.
// Across lines, a narrower tile would use little of each page that it touches.
constexpr int64_t kLeastColumns = 48, kMostTileSize = Normalization::kMostInLine;
// A part has its own sums for the weights, so it should be worth several times their traffic.
constexpr int64_t kPartBytes = 256 << 10, kLeastInPart = 32, kMostParts = 64;

// With `kLines`, each statistic is that of a line. Otherwise it is that of a column.
template <bool kLines>
class Schedule {
 public:
  Schedule(const Normalization& plan, int64_t traffic)
      : plan_(plan), length_(kLines ? plan.rows : plan.run) {
    const int64_t fits = kTileSize / padded(plan.members),
                  most = kMostTileSize / padded(plan.members);
    step = kLines ? std::min(std::max<int64_t>(fits / 4 * 4, 4), most)
                  : std::min(std::max(padded(fits), kLeastColumns), most / 16 * 16);
    const int64_t units = plan.sets.size() * plan.groups;
    const int64_t wanted = std::min(traffic / kPartBytes, kMostParts) / units;
    parts = std::max<int64_t>(std::min(wanted, length_ / kLeastInPart), 1);
    tasks = units * parts;
  }

  struct Task {
    int64_t set, group, part;
  };
  Task operator[](int64_t i) const {
    return {i / plan_.groups / parts, i % plan_.groups, i / plan_.groups % parts};
  }

  // Calls `f(extent, count, first, stride)`, where the last three locate the tile's statistics.
  template <typename F>
  void for_tiles(const Task& task, const F& f) const {
    const int64_t tiles = ceil_div(length_, step), groups = plan_.groups, members = plan_.members;
    for (int64_t t = tiles * task.part / parts; t < tiles * (task.part + 1) / parts; ++t) {
      const int64_t at = t * step, count = std::min(step, length_ - at);
      if constexpr (kLines) {
        const int64_t first = (task.set * length_ + at) * groups + task.group;
        f(Extent{first * members, count, members, groups * members}, count, first, groups);
      } else {
        const int64_t start = (task.set * groups + task.group) * length_;
        f(Extent{start * members + at, members, count, length_}, count, start + at, 1);
      }
    }
  }

  int64_t tile_size() const { return step * padded(plan_.members); }
  int64_t ahead(const Extent& tile) const { return kLines ? tile.rows * tile.pitch : step; }

  void set_weights(Coefficients& c, const Task& task) const {
    const int64_t first = weights_of(plan_, task.set) + task.group * plan_.members;
    c.scale = plan_.scale + first, c.bias = plan_.bias + first;
  }

  int64_t step, parts, tasks;

 private:
  const Normalization& plan_;
  int64_t length_;
};

template <bool kLines>
void run(const NormPlan& plan, const Threads& threads) {
  using Loop = Loops<kLines, !kLines>;
  const int64_t traffic = traffic_of(plan);
  const Schedule<kLines> schedule(plan, traffic);
  const bool bypass = bypasses(plan.y, size_of(plan), traffic);
  const double inverse = 1.0 / plan.members;
  parallel_for(threads, schedule.tasks, traffic, [&](int64_t begin, int64_t end) {
    Arena arena;
    const Tiles tiles(arena, schedule.tile_size());
    Coefficients c = Coefficients::in(arena, schedule.step);
    Sums sums(arena, schedule.step);
    const auto normalize = [&](const Extent& at, int64_t count, int64_t first, int64_t stride) {
      Tile tile = tiles.inputs(plan, at);
      tile.ahead = schedule.ahead(at), tile.bypass = bypass;
      float* const shifts = c.offset;
      std::fill_n(shifts, count, 0.0f);
      // A mean is mostly small beside the deviation, and then one pass is enough.
      for (bool is_first = true, is_accurate = false; !is_accurate; is_first = false) {
        sums.clear(count, !kLines);
        Loop::add_moments(tile, shifts, sums, 0);
        sums.settle();
        is_accurate = true;
        for (int64_t i = 0; i < count; ++i) {
          const Moments found(shifts[i], plan.centres ? sums.first[i] : 0, sums.second[i], inverse);
          const float mean = plan.mean[first + i * stride] = static_cast<float>(found.mean),
                      variance = plan.variance[first + i * stride] =
                          static_cast<float>(found.variance);
          c.set_statistics(i, mean, variance, plan.epsilon);
          // Only its own values may decide a line's rounding.
          if (is_first && !found.is_accurate) shifts[i] = found.as_shift(), is_accurate = false;
        }
      }
      tiles.add_result(tile, plan.residual, plan.y, at);
      Loop::normalize(tile, c);
      write_back(tile.result, plan.y, at);
    };
    for (int64_t i = begin; i < end; ++i) {
      schedule.set_weights(c, schedule[i]);
      schedule.for_tiles(schedule[i], normalize);
    }
  });
}

template <bool kLines>
void run(const NormGradPlan& plan, const Threads& threads) {
  using Loop = Loops<kLines, !kLines>;
  const int64_t traffic = traffic_of(plan), members = plan.members;
  const Schedule<kLines> schedule(plan, traffic);
  const bool bypass = bypasses(plan.dx, size_of(plan), traffic);
  const double inverse = 1.0 / members;
  const WeightGradients weights(plan, schedule.parts);
  parallel_for(threads, schedule.tasks, traffic, [&](int64_t begin, int64_t end) {
    Arena arena;
    const Tiles tiles(arena, schedule.tile_size());
    Coefficients c = Coefficients::in(arena, schedule.step);
    Sums sums(arena, schedule.step), of_weights(arena, members);
    const auto pull_back = [&](const Extent& at, int64_t count, int64_t first, int64_t stride) {
      Tile tile = tiles.inputs(plan, at);
      tile.ahead = schedule.ahead(at), tile.bypass = bypass;
      for (int64_t i = 0, s = first; i < count; ++i, s += stride)
        c.set_statistics(i, plan.mean[s], plan.variance[s], plan.epsilon);
      sums.clear(count, !kLines);
      Loop::add_gradients(tile, c, of_weights, sums, 0);
      sums.settle();
      for (int64_t i = 0; i < count; ++i)
        c.set_gradient(i, sums.first[i] * inverse, sums.second[i] * inverse, plan.centres);
      tiles.add_result(tile, plan.addend, plan.dx, at);
      Loop::gradient(tile, c);
      write_back(tile.result, plan.dx, at);
    };
    for (int64_t i = begin; i < end; ++i) {
      const auto task = schedule[i];
      schedule.set_weights(c, task);
      of_weights.clear(members, kLines);
      schedule.for_tiles(task, pull_back);
      of_weights.settle();
      const int64_t first = task.group * members;
      std::copy_n(of_weights.first, members, weights.of_bias(task.set, task.part) + first);
      std::copy_n(of_weights.second, members, weights.of_scale(task.set, task.part) + first);
    }
  });
  weights.write();
}

}  // namespace

void run_on_members(const NormPlan& plan, const Threads& threads) {
  plan.run == 1 ? run<true>(plan, threads) : run<false>(plan, threads);
}
void run_on_members(const NormGradPlan& plan, const Threads& threads) {
  plan.run == 1 ? run<true>(plan, threads) : run<false>(plan, threads);
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA::norm
