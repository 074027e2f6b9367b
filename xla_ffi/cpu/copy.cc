// Expand and reverse. Every step is one load, one shuffle and one store.
#include <cstdlib>

#include "xla_ffi/cpu/bypass.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/shuffle.h"
#include "xla_ffi/cpu/steps.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

constexpr int64_t kTinyBytes = 512;  // In a longer source, few loads are near an end.

// The bytes that stay in one piece.
int64_t item_bytes(const CopyPlan& plan) {
  return plan.walk.axes[0].stride[0] == 1 ? plan.walk.axes[0].size : 1;
}

// The distance to what will be read soon: a few turns of the innermost axis that goes a long way.
int64_t prefetch_distance(const Axes& axes, const Steps& steps) {
  constexpr int64_t kLongLineBytes = 8 * kPrefetchBytes;
  for (int i = steps.axis; i < axes.rank; ++i) {
    const int64_t stride = std::abs(axes.stride[i]);
    if (stride * axes.size[i] >= kLongLineBytes)
      return ceil_div(kPrefetchBytes, stride) * axes.stride[i];
  }
  return 0;
}

template <int Unit>
void copy(const CopyPlan& plan, const Threads& threads) {
  constexpr int kBytes = Shuffle<Unit>::kBytes;
  const Axes axes = axes_of(plan.walk, 0);
  const Steps steps(axes, kBytes);
  const int64_t width = steps.width(), least = steps.least_offset(axes);
  const Shuffle<Unit> arrange(Unit, [&](int lane) {
    return lane * Unit < width ? (steps.offset(axes, lane * Unit) - least) / Unit : kNoLane;
  });

  const int64_t line_bytes = steps.block * axes.size[steps.axis];
  const int64_t line_steps = ceil_div(line_bytes, width);
  const int64_t advance = steps.blocks * axes.stride[steps.axis];
  Odometer<1> lines;
  for (int i = steps.axis + 1; i < axes.rank; ++i) lines.add(axes.size[i], {axes.stride[i]});

  // Most loads from a tiny source would run over its ends, so it gets margins.
  const int64_t source_bytes = plan.walk.size_of(0);
  std::byte padded[kTinyBytes + 2 * kBytes] = {};
  const bool tiny = source_bytes <= kTinyBytes;
  if (tiny) std::memcpy(padded + kBytes, plan.source, source_bytes);
  lines.offset[0] = plan.origin + least + tiny * kBytes;

  const bool bypass =
      width == kBytes && bypasses(plan.result, plan.walk.size(), line_bytes, kBytes);
  const auto position = [&](int64_t step) {
    return plan.result + step / line_steps * line_bytes + step % line_steps * width;
  };
  const auto copy_steps = [&](int64_t begin, int64_t end) {
    // Locals, since a store of bytes could change anything else as far as the compiler knows.
    const RawSource<kBytes> source(tiny ? padded : plan.source,
                                   tiny ? sizeof(padded) : source_bytes);
    const Shuffle<Unit> shuffle = arrange;
    const int64_t to_step = width, from_step = advance, ahead = prefetch_distance(axes, steps);
    const std::byte* const data = plan.source;
    const auto step = [&](int64_t from) JAXGRAD_INLINE {
      prefetch_at(data, from + ahead);
      return shuffle(source.load(from));
    };
    const Stores store_whole{bypass};
    Odometer<1> line = lines;
    line.seek(begin / line_steps);
    std::byte* to = position(begin);
    const std::byte* const stop = position(end);

    // Whole lines that end a vector short of `stop` need no checks on their stores.
    for (int64_t skip = begin % line_steps; to < stop; skip = 0) {
      const int64_t bytes = std::min(line_bytes - skip * to_step, stop - to),
                    first = skip * from_step;
      const int64_t spare = stop - to - kBytes, count = bytes == line_bytes ? spare / bytes : 0;
      if (count > 0) {
        line.for_each(count, [&](const Offsets<1>& at) JAXGRAD_INLINE {
          int64_t from = at[0];
          std::byte* const line_end = to + bytes;
          for (; to < line_end; to += to_step, from += from_step) store_whole(to, step(from));
          to = line_end;
        });
        continue;
      }
      int64_t done = 0, from = line.offset[0] + first;
      for (const int64_t whole = std::min(bytes, spare + 1); done < whole;
           done += to_step, from += from_step)
        store_whole(to + done, step(from));
      for (; done < bytes; done += to_step, from += from_step)
        store_before(to + done, stop, step(from));
      to += bytes;
      line.next();
    }
  };
  parallel_for(threads, lines.count() * line_steps, source_bytes + plan.walk.size(), copy_steps);
}

}  // namespace

void run(const CopyPlan& plan, const Threads& threads) {
  // A long item is only ever copied, so it can take the widest vectors whatever its size.
  const int64_t item = item_bytes(plan);
  visit_unit(item > kVectorBytes ? 4 : item, [&](auto unit) { copy<unit>(plan, threads); });
}

const char* strategy(const CopyPlan& plan) {
  return item_bytes(plan) > kVectorBytes ? "copy rows" : "shuffle small items";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
