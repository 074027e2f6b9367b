// Attention with a running softmax (Milakov and Gimelshein, 2018; Dao et al., 2022). A task is a
// few panels of one head's queries, which take each tile of keys and values in turn.
#include <optional>

#include "xla_ffi/cpu/attention/scores.h"
#include "xla_ffi/cpu/runtime/kernels.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace attention {
namespace {

constexpr int64_t kMostPanels = 8;
constexpr int64_t kTasksPerThread = 4;  // So that threads finish together under a causal mask.

struct Task {
  int64_t head, first, count;  // Its panels.
};

struct Panel {
  Panel(Arena& arena, const Attention& plan)
      : q(arena, plan.depth),
        totals(arena.lines(kQueries, plan.value_depth)),
        maxima(arena.take(kQueries)),
        sums(arena.take(kQueries)) {}

  void restart() {
    std::fill_n(maxima, kQueries, -kInfinity);
    std::fill_n(sums, kQueries, 0.0f);
    std::memset(totals.data, 0, queries.count() * totals.pitch * sizeof(float));
    skipped.reset();
  }

  Tokens queries{};
  Factor q;
  Lines totals;
  float *maxima, *sums;
  std::optional<Sight> skipped;  // The highest of what it has left out.
};

class Worker {
 public:
  Worker(const AttentionPlan& plan, const Magnitudes& magnitudes, int64_t panels)
      : plan_(plan),
        magnitudes_(magnitudes),
        scores_(plan, arena_),
        k_(arena_.lines(kKeys, plan.depth)),
        v_(arena_.lines(kKeys, plan.value_depth)) {
    for (int64_t i = 0; i < panels; ++i) panels_[i].emplace(arena_, plan);
  }

  void run(const Task& task, const Task& next) {
    const auto [head, first, count] = task;
    Panel* open[kMostPanels];
    for (int64_t i = 0; i < count; ++i) {
      Panel& panel = *(open[i] = &*panels_[i]);
      panel.queries = panel_at(plan_, head, first + i);
      panel.q.load(plan_.q, extent_of(plan_, plan_.q, panel.queries, plan_.depth), plan_.scale);
    }
    look_ahead(task, next);
    attend(keys_of(task), open, count, true);
    int64_t again = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (!could_skip(head, *panels_[i])) open[again++] = &*panels_[i];
    }
    if (again) attend(all_keys(head), open, again, false);
    for (int64_t i = 0; i < count; ++i) finish(*panels_[i]);
  }

 private:
  // The whole tiles of keys that the window shows to any of a task's queries.
  Tokens keys_of(const Task& task) const {
    Tokens keys{task.head * plan_.sharers, plan_.keys, 0};
    for (int64_t i = 0; i < task.count; ++i) {
      const Tokens seen =
          within_window(plan_, panel_at(plan_, task.head, task.first + i), all_keys());
      keys.begin = std::min(keys.begin, seen.begin / kKeys * kKeys);
      keys.end = std::max(keys.end, seen.end);
    }
    return keys;
  }
  Tokens all_keys(int64_t head = 0) const { return {head * plan_.sharers, 0, plan_.keys}; }

  // Has the products fetch the task's later keys, its results, and what the next task begins with.
  void look_ahead(const Task& task, const Task& next) {
    int64_t scores = 0;
    for (int64_t i = 0; i < task.count; ++i) {
      const Tokens& queries = panels_[i]->queries;
      scores += queries.count() * within_window(plan_, queries, all_keys()).count();
    }
    ahead_.restart(scores * (k_.pitch + v_.pitch) / kLanes<float> * 3 / 4);
    const auto fetch_tile = [&](const Tokens& keys, int64_t at) {
      prefetch(ahead_, plan_, plan_.k, plan_.k, tile_at(keys, at), plan_.depth);
      prefetch(ahead_, plan_, plan_.v, plan_.v, tile_at(keys, at), plan_.value_depth);
    };
    const Tokens keys = keys_of(task), later = keys_of(next);
    for (int64_t at = keys.begin + kKeys; at < keys.end; at += kKeys) fetch_tile(keys, at);
    for (int64_t i = 0; i < task.count; ++i)
      prefetch(ahead_, plan_, plan_.out, plan_.out, panels_[i]->queries, plan_.value_depth);
    for (int64_t i = 0; i < next.count; ++i)
      prefetch(ahead_, plan_, plan_.q, plan_.q, panel_at(plan_, next.head, next.first + i),
               plan_.depth);
    fetch_tile(later, later.begin);
  }

  void attend(const Tokens& range, Panel** panels, int64_t count, bool skips) {
    for (int64_t i = 0; i < count; ++i) {
      panels[i]->restart();
      if (range.count() < plan_.keys) panels[i]->skipped = Sight{range};
    }
    for (int64_t at = range.begin; at < range.end; at += kKeys) {
      const Tokens keys = tile_at(range, at);
      bool is_loaded = false;
      for (int64_t i = 0; i < count; ++i) {
        Panel& panel = *panels[i];
        const Sight sight = skips ? scores_.sight(panel.queries, keys) : Sight{keys};
        const bool is_higher =
            !panel.skipped || (sight.is_faint && !(panel.skipped->bias > sight.bias));
        if (sight.keys.count() < keys.count() && is_higher) panel.skipped = sight;
        if (sight.keys.count() == 0) continue;
        if (!std::exchange(is_loaded, true)) load_keys(keys);
        add(panel, sight.keys, sight.keys.begin - at);
      }
    }
  }

  void load_keys(const Tokens& keys) {
    widen(plan_.k, extent_of(plan_, plan_.k, keys, plan_.depth), k_);
    widen(plan_.v, extent_of(plan_, plan_.v, keys, plan_.value_depth), v_);
  }

  void add(Panel& panel, const Tokens& keys, int64_t line) {
    const int64_t count = keys.count(), queries = panel.queries.count();
    scores_.compute(panel.q, panel.queries, {k_[line], k_.pitch}, keys, ahead_);
    for (int64_t lane = 0; lane < queries; lane += kLanes<float>) {
      float* const column = scores_.tile + lane;
      const Floats before = load(panel.maxima + lane);
      Floats even = before, odd = before, sum{};
      for (int64_t key = 0; key < count; ++key)
        odd = std::exchange(even, greater(load(column + key * kQueries), odd));
      const Floats maxima = greater(even, odd), shift = shift_for(maxima);
      for (int64_t key = 0; key < count; ++key) {
        const Floats weight = exp(load(column + key * kQueries) - shift);
        store(column + key * kQueries, weight);
        sum += weight;
      }
      const Floats decay = exp(before - shift);
      store(panel.maxima + lane, maxima);
      store(panel.sums + lane, load(panel.sums + lane) * decay + sum);
      for (int64_t i = 0; i < std::min<int64_t>(kLanes<float>, queries - lane); ++i) {
        if (decay[i] != 1) scale_line(panel.totals[lane + i], decay[i]);
      }
    }
    if (float* const tile = scores_.tile; scores_.is_dropped) {
      for_tile(count, queries, [&, kept = scores_.kept](int64_t at, int64_t, int64_t) {
        store(tile + at, load(tile + at) * load(kept + at));
      });
    }
    add_for_queries(scores_.tile, count, queries, {v_[line], v_.pitch}, panel.totals, ahead_);
  }

  void scale_line(float* line, float factor) const {
    for (int64_t i = 0, end = v_.pitch; i < end; i += kLanes<float>)
      store(line + i, load(line + i) * factor);
  }

  bool could_skip(int64_t head, const Panel& panel) const {
    if (!panel.skipped) return true;
    const float ceiling = scores_.ceiling(*panel.skipped, magnitudes_);
    return outweigh(panel.maxima, panel.sums, panel.queries.count(), ceiling) &&
           magnitudes_(head, Magnitudes::kV, scores_.buffer) < kInfinity;
  }

  void finish(const Panel& panel) const {
    const auto [index, begin, end] = panel.queries;
    const Lines statistics =
        lines_for(plan_.statistics, extent_of(plan_, plan_.statistics, panel.queries, 2), nullptr);
    for (int64_t i = 0; i < end - begin; ++i) {
      statistics[i][0] = panel.maxima[i], statistics[i][1] = panel.sums[i];
      // Weights that are NaN leave no trace if all of them are dropped.
      if (panel.sums[i] > 0 || scores_.keeps_any({index, begin + i, begin + i + 1})) {
        scale_line(panel.totals[i], plan_.boost / panel.sums[i]);
      } else {
        std::fill_n(panel.totals[i], v_.pitch, 0.0f);
      }
    }
    narrow(panel.totals, plan_.out, extent_of(plan_, plan_.out, panel.queries, plan_.value_depth));
  }

  const AttentionPlan& plan_;
  const Magnitudes& magnitudes_;
  Arena arena_;
  Scores scores_;
  const Lines k_, v_;
  std::optional<Panel> panels_[kMostPanels];
  Prefetcher ahead_;
};

}  // namespace
}  // namespace attention

void run(const AttentionPlan& plan, const Threads& threads) {
  using namespace attention;
  const int64_t panels = plan.sharers * panels_of(plan), depths = plan.depth + plan.value_depth;
  const int64_t fit = kWorkspaceBytes / (kQueries * (depths + plan.depth) * sizeof(float));
  const int64_t shared = plan.heads * panels / (kTasksPerThread * threads.count());
  const int64_t per_head =
      ceil_div(panels, std::clamp<int64_t>(std::min(fit, shared), 1, kMostPanels));
  const int64_t together = ceil_div(panels, per_head), tasks = ceil_div(panels, together);
  const int64_t work = plan.heads * plan.keys * depths *
                       (plan.sharers * plan.queries / kProductsPerByte + sizeof(float));
  const Magnitudes magnitudes(plan, {});
  const auto task = [&](int64_t i) {
    // Later queries see more keys under a causal mask, so they go first.
    const int64_t first = (tasks - 1 - i % tasks) * together;
    return Task{i / tasks, first, i / tasks < plan.heads ? std::min(together, panels - first) : 0};
  };
  parallel_for(threads, plan.heads * tasks, work, [&](int64_t begin, int64_t end) {
    Worker worker(plan, magnitudes, together);
    for (int64_t i = begin; i < end; ++i) worker.run(task(i), task(i + 1));
  });
}

const char* strategy(const Attention&) { return "tiles with a running softmax"; }

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
