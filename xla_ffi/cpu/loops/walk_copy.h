// Fills a dense result from a source that follows its walk. Every step is one load, one
// rearrangement and one store, which covers the excess of the store before it.
#pragma once

#include <cstdlib>

#include "xla_ffi/cpu/loops/steps.h"
#include "xla_ffi/cpu/runtime/threads.h"
#include "xla_ffi/cpu/simd/shuffle.h"
#include "xla_ffi/cpu/simd/stores.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// The steps of a plan, in vectors of `bytes`.
struct CopySteps : Steps {
  CopySteps(const CopyPlan& plan, int bytes) : CopySteps(axes_of(plan.walk, 0), bytes) {}

  // Which of the items of `item_bytes` that a step loads goes to its `lane`.
  int64_t source_lane(int64_t lane, int64_t item_bytes) const {
    const int64_t byte = lane * item_bytes;
    return byte < width() ? (offset(axes, byte) - least) / item_bytes : kNoLane;
  }

  // How many bytes of the source a step needs.
  int64_t span() const {
    int64_t bytes = 1;
    for (int i = 0; i <= axis; ++i)
      bytes += ((i < axis ? axes.size[i] : blocks) - 1) * std::abs(axes.stride[i]);
    return bytes;
  }

  const Axes axes;
  const int64_t least;  // Where a step loads from, counted from the source of its first byte.

 private:
  CopySteps(const Axes& axes, int bytes)
      : Steps(axes, bytes), axes(axes), least(least_offset(axes)) {}
};

// `Arrange` takes the `Raw<kLoadBytes>` that a step loads to the vector that it stores, which is no
// shorter.
template <int kLoadBytes, typename Arrange>
class WalkCopy {
  using Stored = std::invoke_result_t<Arrange, Raw<kLoadBytes>>;
  static constexpr int kBytes = sizeof(Stored);
  // In a longer source, few loads are near an end.
  static constexpr int64_t kTinyBytes = 512;
  // Threads share out longer lines, and their stores are worth aligning.
  static constexpr int64_t kShortLineBytes = 1 << 10;
  static constexpr int64_t kUnroll = 4;

 public:
  WalkCopy(const CopyPlan& plan, const CopySteps& steps, Arrange arrange)
      : step_{arrange, plan.source, steps.width(), steps.blocks * steps.axes.stride[steps.axis],
              prefetch_distance(steps)},
        result_(plan.result),
        source_bytes_(plan.walk.size_of(0)),
        traffic_(source_bytes_ + plan.walk.size()),
        block_(steps.block),
        block_stride_(steps.axes.stride[steps.axis]),
        line_bytes_(steps.block * steps.axes.size[steps.axis]),
        line_steps_(ceil_div(line_bytes_, step_.width)) {
    for (int i = steps.axis + 1; i < steps.axes.rank; ++i)
      lines_.add(steps.axes.size[i], {steps.axes.stride[i]});
    lines_.offset[0] = plan.origin + steps.least;
    // Most loads from a tiny source would run over its ends, so it gets margins.
    if (source_bytes_ <= kTinyBytes) {
      std::memcpy(padded_ + kBytes, plan.source, source_bytes_);
      step_.source = padded_;
      source_bytes_ = sizeof(padded_);
      lines_.offset[0] += kBytes;
    }
    const bool past_caches = bypasses(plan.walk.size(), traffic_);
    bypass_ = past_caches && step_.width == kBytes && in_whole_stores(result_, line_bytes_, kBytes);
    stages_ = past_caches && !bypass_;
  }

  void run(const Threads& threads) const {
    if (line_bytes_ <= kShortLineBytes) {
      parallel_for(threads, lines_.count(), traffic_,
                   [&](int64_t begin, int64_t end) { copy_short_lines(begin, end); });
    } else {
      parallel_for(threads, lines_.count() * line_steps_, traffic_,
                   [&](int64_t begin, int64_t end) { copy_long_lines(begin, end); });
    }
  }

 private:
  // All that the inner loop needs. Loops copy it, since a store of bytes could change anything
  // else as far as the compiler knows.
  struct Step {
    Arrange arrange;
    const std::byte* source;
    int64_t width, advance, ahead;

    // Takes `count` steps with no checks. If the source `kStands`, they all store one vector.
    template <bool kBypass, bool kStands>
    JAXGRAD_INLINE void take(int64_t at, std::byte* to, int64_t count) const {
      const std::byte* from = source + at;
      const auto fixed = kStands ? arrange(load_raw<kLoadBytes>(from)) : Stored{};
      const auto some = [&](int steps) JAXGRAD_INLINE {
#pragma GCC unroll 4
        for (int i = 0; i < steps; ++i, to += width, from += kStands ? 0 : advance) {
          if (i * kBytes % kCacheLineBytes == 0) {
            if (!kStands && steps > 2) prefetch_at(from, ahead);
            if (!kBypass) prefetch_result(to);
          }
          store_whole<kBypass>(to, kStands ? fixed : arrange(load_raw<kLoadBytes>(from)));
        }
      };
      for (int64_t left = count; left >= kUnroll; left -= kUnroll) some(kUnroll);
      prefetch_at(from, ahead);
      if (count & 2) some(2);
      if (count & 1) some(1);
    }
  };

  // The distance to what is read soon: a few turns of the innermost axis that goes a long way.
  static int64_t prefetch_distance(const CopySteps& steps) {
    constexpr int64_t kLongLineBytes = 8 * kPrefetchBytes;
    for (int i = steps.axis; i < steps.axes.rank; ++i) {
      const int64_t stride = std::abs(steps.axes.stride[i]);
      if (stride * steps.axes.size[i] >= kLongLineBytes)
        return ceil_div(kPrefetchBytes, stride) * steps.axes.stride[i];
    }
    return 0;
  }

  template <typename F>
  JAXGRAD_INLINE void visit_stands(F f) const {
    if (kTuned && step_.advance == 0) return f(std::bool_constant<kTuned>{});
    f(std::false_type{});
  }

  // Calls `f` with `kBypass` and `kStands` for `Step::take`.
  template <typename F>
  JAXGRAD_INLINE void visit(F f) const {
    visit_bypass(bypass_, [&](auto bypass) JAXGRAD_INLINE {
      visit_stands([&](auto stands) JAXGRAD_INLINE { f(bypass, stands); });
    });
  }

  void copy_short_lines(int64_t begin, int64_t end) const {
    Odometer<1> lines = lines_;
    lines.seek(begin);
    if (kCanBypass && stages_) {
      Staging::Buffer buffer;
      Staging staging(buffer, true);
      const int64_t together = ceil_div(Staging::kPieceBytes, line_bytes_);
      visit_stands([&](auto stands) {
        for (int64_t count; begin < end; begin += count) {
          count = std::min(together, end - begin);
          copy_lines<false, stands>(lines, staging.open(result_ + begin * line_bytes_), count);
          staging.close(count * line_bytes_);
        }
      });
      return staging.finish();
    }
    // The last lines have no room after them for the excess of a store.
    const int64_t excess = (line_steps_ - 1) * step_.width + kBytes - line_bytes_;
    const int64_t roomy = std::max(end - ceil_div(excess, line_bytes_), begin);
    visit([&](auto bypass, auto stands) {
      copy_lines<bypass, stands>(lines, result_ + begin * line_bytes_, roomy - begin);
    });
    for (int64_t i = roomy; i < end; ++i, lines.next())
      copy_part(lines.offset[0], result_ + i * line_bytes_, line_steps_, line_bytes_);
  }

  template <bool kBypass, bool kStands>
  [[gnu::noinline]] void copy_lines(Odometer<1>& lines, std::byte* to, int64_t count) const {
    const Step step = step_;
    const int64_t bytes = line_bytes_, steps = line_steps_, reach = (steps - 1) * step.advance;
    // A line whose lowest load is at `at + lowest`, below `safe`, stays within the source.
    const int64_t lowest = std::min<int64_t>(reach, 0);
    const uint64_t safe = std::max<int64_t>(source_bytes_ - kLoadBytes - std::abs(reach) + 1, 0);
    const auto copy = [&](int64_t known_steps) JAXGRAD_INLINE {
      lines.for_each(count, [&](const Offsets<1>& at) JAXGRAD_INLINE {
        if (static_cast<uint64_t>(at[0] + lowest) < safe) [[likely]] {
          step.template take<kBypass, kStands>(at[0], to, known_steps);
        } else {
          copy_part(at[0], to, steps, bytes);
        }
        to += bytes;
      });
    };
    // In the shortest lines, counting the steps would take as long as taking them.
    if (kTuned && steps == 2) return copy(2);
    if (kTuned && steps == 3) return copy(3);
    copy(steps);
  }

  void copy_long_lines(int64_t begin, int64_t end) const {
    const int64_t width = step_.width, advance = step_.advance;
    Odometer<1> lines = lines_;
    lines.seek(begin / line_steps_);
    std::byte* line = result_ + begin / line_steps_ * line_bytes_;
    Staging::Buffer buffer;
    Staging staging(buffer, stages_);
    const int64_t most = staging.used() ? Staging::kPieceBytes * 3 / 2 / width : line_steps_;
    for (int64_t first = begin % line_steps_, left = end - begin; left > 0;) {
      const int64_t steps = std::min({left, most, line_steps_ - first}),
                    at = lines.offset[0] + first * advance,
                    bytes = std::min(steps * width, line_bytes_ - first * width);
      std::byte* const to = staging.open(line + first * width);
      staging.used() ? copy_part(at, to, steps, bytes + kBytes)
                     : copy_aligned(at, to, steps, bytes);
      staging.close(bytes);
      left -= steps;
      if ((first += steps) < line_steps_) continue;
      first = 0;
      line += line_bytes_;
      lines.next();
    }
    staging.finish();
  }

  // A store that straddles two cache lines costs as much as two, so full steps start where they
  // are aligned, after a short one.
  void copy_aligned(int64_t at, std::byte* to, int64_t steps, int64_t bytes) const {
    const int64_t head = bytes_to_align(to, kBytes);
    // Blocks that fill a vector are a power of two long.
    if (step_.width != kBytes || head == 0 || head >= bytes || head & (block_ - 1))
      return copy_part(at, to, steps, bytes);
    copy_checked(at, to, 0, 1, bytes);
    const int64_t blocks = head >> std::countr_zero(static_cast<uint64_t>(block_));
    copy_part(at + blocks * block_stride_, to + head, ceil_div(bytes - head, kBytes), bytes - head);
  }

  // Takes `steps` from within a line, and writes at most `bytes`. Only those at the ends need
  // checks.
  [[gnu::noinline]] void copy_part(int64_t at, std::byte* to, int64_t steps, int64_t bytes) const {
    const Step step = step_;
    const auto is_safe = [&](int64_t i) JAXGRAD_INLINE {
      const int64_t from = at + i * step.advance;
      return from >= 0 && from + kLoadBytes <= source_bytes_ && i * step.width + kBytes <= bytes;
    };
    int64_t begin = 0, end = steps;
    while (begin < end && !is_safe(begin)) ++begin;
    while (begin < end && !is_safe(end - 1)) --end;
    if (begin > 0) copy_checked(at, to, 0, begin, bytes);
    if (begin < end) {
      visit([&](auto bypass, auto stands) JAXGRAD_INLINE {
        step.template take<bypass, stands>(at + begin * step.advance, to + begin * step.width,
                                           end - begin);
      });
    }
    if (end < steps) copy_checked(at, to, end, steps, bytes);
  }

  [[gnu::noinline]] void copy_checked(int64_t at, std::byte* to, int64_t begin, int64_t end,
                                      int64_t bytes) const {
    const RawSource<kLoadBytes> source(step_.source, source_bytes_);
    // A source that stands needs only one of the slow loads.
    auto v = step_.arrange(source.load(at + begin * step_.advance));
    for (int64_t i = begin;;) {
      store_before(to + i * step_.width, to + bytes, v);
      if (++i == end) return;
      if (step_.advance) v = step_.arrange(source.load(at + i * step_.advance));
    }
  }

  Step step_;
  std::byte* const result_;
  int64_t source_bytes_;
  const int64_t traffic_, block_, block_stride_, line_bytes_, line_steps_;
  Odometer<1> lines_;
  bool bypass_, stages_;
  std::byte padded_[kTinyBytes + 2 * kBytes] = {};
};

template <int kLoadBytes, typename Arrange>
void copy_walk(const CopyPlan& plan, const CopySteps& steps, Arrange arrange,
               const Threads& threads) {
  WalkCopy<kLoadBytes, Arrange>(plan, steps, arrange).run(threads);
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
