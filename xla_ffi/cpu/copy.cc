// Expand and reverse. Every step is one load, one shuffle and one store.
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/shuffle.h"
#include "xla_ffi/cpu/steps.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// The bytes that stay in one piece.
int64_t item_bytes(const CopyPlan& plan) {
  return plan.walk.axes[0].stride[0] == 1 ? plan.walk.axes[0].size : 1;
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

  const int64_t source_bytes = plan.walk.size_of(0);
  const auto position = [&](int64_t step) {
    return plan.result + step / line_steps * line_bytes + step % line_steps * width;
  };
  parallel_for(threads, lines.count() * line_steps, source_bytes + plan.walk.size(),
               [&](int64_t begin, int64_t end) {
                 // Locals, since a store of bytes could change anything else as far as the compiler
                 // knows.
                 const RawSource<kBytes> source(plan.source, source_bytes);
                 const Shuffle<Unit> shuffle = arrange;
                 const int64_t origin = plan.origin + least, to_step = width, from_step = advance,
                               bytes = line_bytes;
                 const std::byte* const stop = position(end);
                 Odometer<1> line = lines;
                 line.seek(begin / line_steps);
                 std::byte* to = position(begin);
                 int64_t from = begin % line_steps * from_step,
                         left = bytes - begin % line_steps * to_step;
                 for (; to < stop; line.next(), from = 0, left = bytes) {
                   from += origin + line.offset[0];
                   left = std::min(left, stop - to);
                   for (int64_t done = 0; done < left; done += to_step, from += from_step) {
                     store_before(to + done, stop, shuffle(source.load(from)));
                   }
                   to += left;
                 }
               });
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
