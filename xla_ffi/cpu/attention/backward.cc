// The gradient of attention, which computes each tile of weights again from the statistics.
//
// A thread keeps a chunk of keys with their gradients in its workspace, and takes the panels of
// queries past it. With few heads, each head's chunks and panels are dealt into as many hands as
// there are rounds. In each round a hand of chunks meets another hand of panels, so no two threads
// add to the same gradient, and the order of every sum depends on the shape alone.
#include "xla_ffi/cpu/attention/scores.h"
#include "xla_ffi/cpu/runtime/kernels.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace attention {
namespace {

constexpr int64_t kEnoughTasks = 8;
// A hand has at least this many panels, to pay for loading a chunk.
constexpr int64_t kLeastPanels = 4;
constexpr int64_t kChunkBytes = 384 << 10;

struct Schedule {
  explicit Schedule(const Attention& plan) : panels(plan.sharers * panels_of(plan)) {
    const int64_t tiles = ceil_div(plan.keys, kKeys),
                  tile_bytes = 8 * kKeys * (padded(plan.depth) + padded(plan.value_depth));
    rounds = std::clamp<int64_t>(std::min(panels / kLeastPanels, tiles), 1,
                                 ceil_div(kEnoughTasks, plan.heads));
    chunk = kKeys * std::clamp<int64_t>(kChunkBytes / tile_bytes, 1, tiles / rounds);
  }
  int64_t panels, rounds, chunk;
};

class Worker {
 public:
  Worker(const AttentionGradPlan& plan, const Schedule& schedule, const Magnitudes& magnitudes)
      : plan_(plan),
        schedule_(schedule),
        magnitudes_(magnitudes),
        scores_(plan, arena_),
        dscores_(arena_.take(kKeys * kQueries)),
        maxima_(arena_.take(kQueries)),
        sums_(arena_.take(kQueries)),
        deltas_(arena_.take(kQueries)),
        q_(arena_, plan.depth),
        dout_(arena_, plan.value_depth),
        dq_(arena_.lines(kQueries, plan.depth)),
        k_(arena_.lines(schedule.chunk, plan.depth)),
        v_(arena_.lines(schedule.chunk, plan.value_depth)),
        dk_(arena_.lines(schedule.chunk, plan.depth)),
        dv_(arena_.lines(schedule.chunk, plan.value_depth)) {}

  void run(int64_t head, int64_t hand, int64_t round) {
    const int64_t rounds = schedule_.rounds, start = hand * schedule_.chunk;
    for (int64_t at = start; at < plan_.keys; at += rounds * schedule_.chunk) {
      const Tokens chunk{head * plan_.sharers, at, std::min(at + schedule_.chunk, plan_.keys)};
      const Extent of_k = extent_of(plan_, plan_.k, chunk, plan_.depth),
                   of_v = extent_of(plan_, plan_.v, chunk, plan_.value_depth);
      widen(plan_.k, of_k, k_);
      widen(plan_.v, of_v, v_);
      clear(dk_, chunk.count());
      clear(dv_, chunk.count());
      for (int64_t i = (hand + round) % rounds; i < schedule_.panels; i += rounds) {
        look_ahead(head, i, chunk);
        pull_back(panel_at(plan_, head, i), chunk, round == 0 && at == start);
      }
      write(dk_, 1, plan_.dk, of_k, round == 0);
      write(dv_, 1, plan_.dv, of_v, round == 0);
    }
  }

 private:
  // Has a panel's products fetch its gradient, and a later panel. The last few also share out the
  // chunk's gradients and the next chunk.
  void look_ahead(int64_t head, int64_t i, const Tokens& chunk) {
    constexpr int64_t kLead = 2, kLast = 4;
    const int64_t rounds = schedule_.rounds, panels = schedule_.panels;
    const Tokens queries = panel_at(plan_, head, i);
    const int64_t scores = queries.count() * within_window(plan_, queries, chunk).count();
    if (scores == 0) return;
    ahead_.restart(2 * scores * (k_.pitch + v_.pitch) / kLanes<float>);
    const auto fetch = [&](const Typed& array, const Strided& like, const Tokens& tokens) {
      const bool has_depth = &like == &plan_.q || &like == &plan_.k;
      if (tokens.index < plan_.heads * plan_.sharers)
        prefetch(ahead_, plan_, array, like, tokens, has_depth ? plan_.depth : plan_.value_depth);
    };
    const bool is_last = chunk.end == plan_.keys && rounds == 1;
    const int64_t later = i + kLead * rounds;
    const Tokens next = panel_at(plan_, head + is_last * (later / panels), later % panels);
    fetch(as_typed(plan_.dq), plan_.q, queries);
    fetch(plan_.q, plan_.q, next), fetch(plan_.dout, plan_.out, next),
        fetch(plan_.out, plan_.out, next);

    const int64_t left = (panels - 1 - i) / rounds, shares = std::min(kLast, panels / rounds);
    if (left >= shares) return;
    const auto share = [&](int64_t index, int64_t begin) {
      const int64_t count = std::clamp<int64_t>(plan_.keys - begin, 0, schedule_.chunk);
      return Tokens{index, begin + count * left / shares, begin + count * (left + 1) / shares};
    };
    const Tokens own = share(chunk.index, chunk.begin),
                 keys = is_last ? share(chunk.index + plan_.sharers, 0)
                                : share(chunk.index, chunk.begin + rounds * schedule_.chunk);
    fetch(as_typed(plan_.dk), plan_.k, own), fetch(as_typed(plan_.dv), plan_.v, own);
    fetch(plan_.k, plan_.k, keys), fetch(plan_.v, plan_.v, keys);
  }

  void pull_back(const Tokens& queries, const Tokens& chunk, bool starts) {
    const Lines statistics =
        lines_for(plan_.statistics, extent_of(plan_, plan_.statistics, queries, 2), nullptr);
    for (int64_t i = 0; i < padded(queries.count()); ++i) {
      const float* own = statistics[std::min(i, queries.count() - 1)];
      maxima_[i] = own[0], sums_[i] = own[1];
    }
    bool is_loaded = false;
    for (int64_t at = chunk.begin; at < chunk.end; at += kKeys) {
      const Tokens all = tile_at(chunk, at);
      const Sight sight = scores_.sight(queries, all);
      const bool skips = sight.keys.count() < all.count() && can_skip(queries, sight);
      const Tokens keys = skips ? sight.keys : all;
      if (skips && plan_.dscores.present) {
        const Lines lines = lines_for(plan_.dscores, scores_at(queries, all), nullptr);
        for (int64_t i = 0; i < queries.count(); ++i) std::fill_n(lines[i], all.count(), 0.0f);
      }
      if (keys.count() == 0) continue;
      if (!std::exchange(is_loaded, true)) load_panel(queries);
      add(queries, keys, keys.begin - chunk.begin);
    }
    if (!is_loaded && !starts) return;
    if (!is_loaded) clear(dq_, queries.count());
    write(dq_, plan_.scale, plan_.dq, extent_of(plan_, plan_.q, queries, plan_.depth), starts);
  }

  bool can_skip(const Tokens& queries, const Sight& sight) const {
    if (!outweigh(maxima_, sums_, queries.count(), scores_.ceiling(sight, magnitudes_)))
      return false;
    for (const auto of : {Magnitudes::kQ, Magnitudes::kK, Magnitudes::kV, Magnitudes::kCotangent}) {
      if (magnitudes_(queries.index / plan_.sharers, of, scores_.buffer) == kInfinity) return false;
    }
    return true;
  }

  void load_panel(const Tokens& queries) {
    const Extent of_out = extent_of(plan_, plan_.out, queries, plan_.value_depth);
    q_.load(plan_.q, extent_of(plan_, plan_.q, queries, plan_.depth), plan_.scale);
    dout_.load(plan_.dout, of_out, plan_.boost);
    clear(dq_, queries.count());
    // The weighted mean of the weights' cotangents is the product of the result with its own.
    const Lines out = read_lines(plan_.out, of_out, scores_.buffer);
    std::fill_n(deltas_, kQueries, 0.0f);
    for (int64_t row = 0; row < queries.count(); ++row) {
      Floats sum{};
      for_vectors(0, plan_.value_depth, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
        sum += get(out[row] + i, lanes) * load(dout_.lines[row] + i);
      });
      deltas_[row] = sum_of_lanes(sum) / plan_.boost;
    }
  }

  void add(const Tokens& queries, const Tokens& keys, int64_t line) {
    const int64_t count = keys.count(), width = queries.count();
    const auto from = [&](const Lines& lines) { return Lines{lines[line], lines.pitch}; };
    scores_.compute(q_, queries, from(k_), keys, ahead_);
    multiply_into_tile(dout_, from(v_), count, dscores_, ahead_);

    float *const weights = scores_.tile, *const dscores = dscores_;
    const float *visible = scores_.is_masked ? scores_.visible : nullptr,
                *kept = scores_.is_dropped ? scores_.kept : nullptr;
    for (int64_t lane = 0; lane < width; lane += kLanes<float>) {
      const Floats shift = shift_for(load(maxima_ + lane)), inverse = 1 / load(sums_ + lane),
                   delta = load(deltas_ + lane);
      for (int64_t at = lane; at < count * kQueries; at += kQueries) {
        const Floats weight = exp(load(weights + at) - shift) * inverse;
        Floats used = weight, dweight = load(dscores + at);
        if (kept) {
          const auto is_kept = load(kept + at) != 0;
          used = is_kept ? used : Floats{}, dweight = is_kept ? dweight : Floats{};
        }
        const Floats dscore = weight * (dweight - delta);
        store(weights + at, used);
        store(dscores + at, !visible ? dscore : load(visible + at) != 0 ? dscore : Floats{});
      }
    }

    add_for_keys(weights, count, width, dout_.lines, from(dv_), ahead_);
    add_for_keys(dscores, count, width, q_.lines, from(dk_), ahead_);
    add_for_queries(dscores, count, width, from(k_), dq_, ahead_);
    if (!plan_.dscores.present) return;
    const Lines turned{scores_.buffer, kKeys};
    turn({dscores, kQueries}, count, width, turned);
    narrow(turned, plan_.dscores, scores_at(queries, keys));
  }

  Extent scores_at(const Tokens& queries, const Tokens& keys) const {
    Extent at = extent_of(plan_, plan_.dscores, queries, keys.count());
    at.offset += keys.begin;
    return at;
  }

  static void clear(const Lines& lines, int64_t rows) {
    std::memset(lines.data, 0, rows * lines.pitch * sizeof(float));
  }

  static void write(const Lines from, float factor, float* to, const Extent at, bool starts) {
    for (int64_t row = 0; row < at.rows; ++row) {
      float* line = to + at.offset + row * at.pitch;
      for_vectors(0, at.width, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
        const Floats own = load(from[row] + i) * factor;
        put(line + i, starts ? own : get(line + i, lanes) + own, lanes);
      });
    }
  }

  const AttentionGradPlan& plan_;
  const Schedule& schedule_;
  const Magnitudes& magnitudes_;
  Arena arena_;
  Scores scores_;
  float *const dscores_, *const maxima_, *const sums_, *const deltas_;
  Factor q_, dout_;
  const Lines dq_, k_, v_, dk_, dv_;
  Prefetcher ahead_;
};

}  // namespace
}  // namespace attention

void run(const AttentionGradPlan& plan, const Threads& threads) {
  using namespace attention;
  const Schedule schedule(plan);
  const Magnitudes magnitudes(plan, plan.dout);
  const int64_t rounds = schedule.rounds;
  const int64_t work = 2 * plan.heads * plan.keys * (plan.depth + plan.value_depth) *
                       (plan.sharers * plan.queries / kProductsPerByte + sizeof(float));
  for (int64_t round = 0; round < rounds; ++round) {
    parallel_for(threads, plan.heads * rounds, work / rounds, [&](int64_t begin, int64_t end) {
      Worker worker(plan, schedule, magnitudes);
      for (int64_t i = begin; i < end; ++i) worker.run(i / rounds, i % rounds, round);
    });
  }
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
