// Takes the raw sums of steps, and in batches adds their lanes, divides, converts and stores them.
// That keeps the loops that add small, and lets the sums of short rows share that work.
#pragma once

#include "xla_ffi/cpu/loops/sums.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

template <typename R>
struct SumBatch {
  // A multiple of the lanes, and few enough for loads and stores to overlap.
  static constexpr int kCapacity = 16;
  Vector<R> sums[kCapacity];
  int64_t offsets[kCapacity];  // Rising.
  int64_t rooms[kCapacity];    // How many elements may be stored from each offset on.
};

template <typename T>
class SumWriter {
  using R = Real<T>;
  using V = Vector<R>;

 public:
  // Sums go to `partials` as they are, or if that is null to `result`, divided.
  SumWriter(const Steps& steps, const Axes& axes, void* result, R* partials, double divisor)
      : lane_sums_(steps, axes),
        result_(static_cast<T*>(result)),
        partials_(partials),
        divide_(divisor),
        whole_vectors_(steps.width() == kLanes<T> && steps.offset(axes, kLanes<T> - 1) == 0) {}

  JAXGRAD_INLINE void push(SumBatch<R>& batch, int& count, V sums, int64_t offset,
                           int64_t room) const {
    batch.sums[count] = sums;
    batch.offsets[count] = offset;
    batch.rooms[count] = room;
    if (++count == SumBatch<R>::kCapacity) [[unlikely]] {
      write(batch, std::exchange(count, 0));
    }
  }

  [[gnu::noinline]] void write(SumBatch<R>& batch, int count) const {
    partials_ ? write(batch, count, partials_, Divisor<R>())
              : write(batch, count, result_, divide_);
  }

  // Writes the sums of `count` steps along a line, which are `advance` apart and end at `end`.
  [[gnu::noinline]] void write_steps(V* sums, int64_t count, int64_t offset, int64_t advance,
                                     int64_t end) const {
    lane_sums_.in_place(sums, count);
    const auto write = [&](auto* to, const Divisor<R> divide) JAXGRAD_INLINE {
      for (int64_t i = 0; i < count; ++i, offset += advance)
        store(to + offset, divide(sums[i]), end - offset);
    };
    partials_ ? write(partials_, Divisor<R>()) : write(result_, divide_);
  }

  // Adds up the `count` partial sums, `size` apart, of the result's elements [begin, end).
  [[gnu::noinline]] void finish(int64_t count, int64_t size, int64_t begin, int64_t end) const {
    sum_rows<R>(
        count, end - begin, [&](int64_t row) { return partials_ + row * size + begin; },
        [&](int64_t i, V sum) { store(result_ + begin + i, divide_(sum), end - begin - i); });
  }

 private:
  template <typename To>
  void write(SumBatch<R>& batch, int count, To* to, const Divisor<R> divide) const {
    constexpr int kStep = kLanes<T>;
    int i = 0;
    while (whole_vectors_ && i + kStep <= count &&
           batch.offsets[i + kStep - 1] - batch.offsets[i] == kStep - 1) {
      store(to + batch.offsets[i], divide(sums_of_lanes<R>(batch.sums + i)));
      i += kStep;
    }
    lane_sums_.in_place(batch.sums + i, count - i);
    for (; i < count; ++i) store(to + batch.offsets[i], divide(batch.sums[i]), batch.rooms[i]);
  }

  const LaneSums<R> lane_sums_;
  T* const result_;
  R* const partials_;
  const Divisor<R> divide_;
  const bool whole_vectors_;  // Whether all the lanes of a step belong to one sum.
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
