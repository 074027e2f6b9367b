// Resize: a pass along each axis of a tile, of which each result is a weighted sum of rows.
#include <optional>

#include "xla_ffi/cpu/resize/picks.h"
#include "xla_ffi/cpu/resize/rows.h"
#include "xla_ffi/cpu/runtime/kernels.h"
#include "xla_ffi/plan/resize_tiles.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

using Sizes = ResizeTiles::Sizes;
constexpr int kRank = ResizePlan::kRank, kLast = ResizePlan::kLast;

// The workspace holds a tile twice.
constexpr int64_t kHeldBytes = kWorkspaceBytes / 2;
// Tiles of this size are many enough for the threads, and long enough for the prefetchers.
constexpr int64_t kMovedBytes = 512 << 10;
// Lines go together until their rows have this many elements, to repay reading a result's run.
constexpr int64_t kTogetherLanes = 256;
// So many repay loading the terms of a vector, and stay in the L1 cache from one to the next.
constexpr int64_t kPickedLines = 32;
// Starting a run of memory costs about as much as moving this much more of it.
constexpr int64_t kRunBytes = 2 << 10;

template <typename T>
ResizeTiles tiles_of(const ResizePlan& plan) {
  constexpr int64_t kBytes = sizeof(Real<T>);
  return {plan, {kHeldBytes / kBytes, kMovedBytes / kBytes, kLanes<T>, kRunBytes / kBytes}};
}

template <typename T>
bool takes_picks(const ResizePlan& plan, const ResizeTiles& tiles) {
  const int64_t channels = plan.axes[ResizePlan::kChannels].size;
  const int64_t lines = plan.axes[0].size * plan.axes[1].size * plan.axes[2].size;
  return tiles.tile[ResizePlan::kChannels] == channels &&
         (tiles.pieces[kLast] == 1 || tiles.tile[kLast] % kLanes<T> == 0) &&
         Picks<Real<T>>::suits(plan.axes[kLast], channels, lines);
}

// The axes of a tile other than a pass's own, innermost first, merged where both arrays allow.
struct Lines {
  int64_t width = 1;  // Of the rows that the innermost make.
  Strided axes[kRank - 1];
  int rank = 0;

  Lines(int own, const Sizes& extents, const Sizes& from, const Sizes& to) {
    for (int a = kRank - 1; a >= 0; --a) {
      if (a == own || extents[a] == 1) continue;
      const auto continues = [&](const Strided& inner) {
        return from[a] == inner.size * inner.from && to[a] == inner.size * inner.to;
      };
      if (rank == 0 && a > own && continues({width, 1, 1})) {
        width *= extents[a];
      } else if (rank > 0 && continues(axes[rank - 1])) {
        axes[rank - 1].size *= extents[a];
      } else {
        axes[rank++] = {extents[a], from[a], to[a]};
      }
    }
  }

  // Calls `f(from, to, count)` with the offsets of each few lines along the first axis.
  template <typename F>
  void for_each(int64_t together, const F& f) const {
    const auto& [a, b, c, d] = axes;
    for (int64_t l = 0; l < d.size; ++l) {
      for (int64_t k = 0; k < c.size; ++k) {
        for (int64_t j = 0; j < b.size; ++j) {
          for (int64_t i = 0; i < a.size; i += together) {
            f(i * a.from + j * b.from + k * c.from + l * d.from,
              i * a.to + j * b.to + k * c.to + l * d.to, std::min(together, a.size - i));
          }
        }
      }
    }
  }
};

template <typename T>
class Resize {
  using R = Real<T>;

 public:
  explicit Resize(const ResizePlan& plan)
      : plan_(plan),
        tiles_(tiles_of<T>(plan)),
        source_strides_(ResizeTiles::strides(ResizeTiles::along(plan, &Band::size))),
        result_strides_(ResizeTiles::strides(ResizeTiles::along(plan, &Band::count))) {
    if (takes_picks<T>(plan, tiles_))
      picks_.emplace(plan.axes[kLast], plan.axes[ResizePlan::kChannels].size);
  }

  void run(const Threads& threads) const {
    const int64_t elements = (source_strides_[0] + result_strides_[0]) * plan_.axes[0].size;
    parallel_for(threads, ResizeTiles::volume(tiles_.pieces), elements * sizeof(R),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i) run_tile(i);
                 });
  }

 private:
  void run_tile(int64_t number) const {
    const T* source = static_cast<const T*>(plan_.source);
    const T* const end = source + source_strides_[0] * plan_.axes[0].size;
    T* result = static_cast<T*>(plan_.result);
    Bounds<int64_t> read[kRank], written[kRank];
    Sizes extents, sizes;
    for (int a = kRank - 1; a >= 0; number /= tiles_.pieces[a--]) {
      const int64_t begin = number % tiles_.pieces[a] * tiles_.tile[a];
      written[a] = {begin, std::min(begin + tiles_.tile[a], plan_.axes[a].count)};
      read[a] = plan_.axes[a].sources(written[a], a == kLast ? tiles_.unit : 1);
      extents[a] = read[a].size();
      sizes[a] = written[a].size();
      source += read[a].begin * source_strides_[a];
      result += begin * result_strides_[a];
    }

    const T* const next_source = source + ResizeTiles::run(plan_, extents, &Band::size);
    const auto held = [](int p) { return reinterpret_cast<R*>(workspace() + p % 2 * kHeldBytes); };
    Sizes from = source_strides_;
    for (int p = 0; p < tiles_.passes; ++p) {
      const int axis = tiles_.order[p];
      const bool is_last = p + 1 == tiles_.passes;
      extents[axis] = written[axis].size();
      const Sizes to = is_last ? result_strides_ : ResizeTiles::strides(extents);
      const BandPart part{plan_.axes[axis], read[axis], written[axis]};
      const Lines lines(axis, extents, from, to);
      const auto pass = [&](const auto* in, int64_t readable, auto* out) {
        const bool picks = axis == kLast && picks_;
        const int64_t together = picks ? kPickedLines : ceil_div(kTogetherLanes, lines.width);
        // Lines that go together are not in the order of memory, so each prefetches for the next.
        const auto distance = [&](int64_t stride) {
          const int64_t span = lines.axes[0].size > 1 && together > 1 ? together * stride : 0;
          return std::max<int64_t>(span, kPrefetchBytes / sizeof(T));
        };
        // Shuffles leave the memory idle, so they ask for what the next pass will need of it.
        const auto towards = [&](const T* wanted, const auto* own) -> int64_t {
          const auto bytes = reinterpret_cast<intptr_t>(wanted) - reinterpret_cast<intptr_t>(own);
          return picks ? bytes / int64_t{sizeof(*own)} : 0;
        };
        const Offsets<2> ahead{p == 0 ? distance(lines.axes[0].from) : towards(next_source, in),
                               is_last ? distance(lines.axes[0].to) : towards(result, out)};
        // Shuffles load past a line, which the last of an array must not.
        const int64_t last_start = readable - part.sources.size() * lines.width - kLanes<R>;
        lines.for_each(together, [&](int64_t from_at, int64_t to_at, int64_t count) {
          Strided group{count, lines.axes[0].from, lines.axes[0].to};
          if (picks) {
            while (group.size > 0 && from_at + (group.size - 1) * group.from > last_start)
              --group.size;
            if (group.size > 0) {
              picks_->run(in + from_at, part.sources.begin * lines.width, out + to_at,
                          {part.results.begin * lines.width, part.results.end * lines.width}, group,
                          ahead);
            }
            if (group.size == count) return;
            from_at += group.size * group.from, to_at += group.size * group.to;
            group.size = count - group.size;
          }
          weigh_rows(part, in + from_at, out + to_at, {1, from[axis], to[axis]}, lines.width, group,
                     ahead);
        });
      };
      const auto pass_from = [&](const auto* in, int64_t readable) {
        is_last ? pass(in, readable, result) : pass(in, readable, held(p));
      };
      p == 0 ? pass_from(source, end - source) : pass_from(held(p - 1), kHeldBytes / sizeof(R));
      from = to;
    }
  }

  const ResizePlan& plan_;
  const ResizeTiles tiles_;
  const Sizes source_strides_, result_strides_;
  std::optional<Picks<R>> picks_;
};

}  // namespace

void run(const ResizePlan& plan, const Threads& threads) {
  visit_real(plan.dtype, [&]<typename T>(T) { Resize<T>(plan).run(threads); });
}

const char* strategy(const ResizePlan& plan) {
  return visit_real(plan.dtype, [&]<typename T>(T) {
    return takes_picks<T>(plan, tiles_of<T>(plan)) ? "shuffles and weighted rows" : "weighted rows";
  });
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
