// Cuts a walk into vectors.
//
// The innermost axes that fit in a vector together form a block. A step is as many blocks as fit,
// along the next axis, and a line is all the steps along that axis. Every step has the same shape,
// so one shuffle lines a follower's elements up with the dense array's, however small the axes are.
#pragma once

#include <array>

#include "xla_ffi/cpu/simd/vector.h"
#include "xla_ffi/plan/walk.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

inline constexpr int kMaxAxes = kMaxRank + 2;

// One array's view of a walk's axes, innermost first.
struct Axes {
  int rank = 0;
  int64_t size[kMaxAxes], stride[kMaxAxes];

  void add(int64_t axis_size, int64_t axis_stride) {
    size[rank] = axis_size;
    stride[rank++] = axis_stride;
  }

  bool stands_anywhere() const { return std::find(stride, stride + rank, 0) != stride + rank; }

  int64_t elements() const {
    int64_t count = 1;
    for (int i = 0; i < rank; ++i) count *= stride[i] ? size[i] : 1;
    return count;
  }
};

// Stands for the dense array where a follower's number is expected.
inline constexpr int kDense = -1;

// Follower `k` of a walk whose elements have `parts` lanes each.
template <int N>
Axes axes_of(const Walk<N>& walk, int k, int parts = 1) {
  Axes axes;
  if (parts > 1) axes.add(parts, 1);
  for (int64_t i = 0, dense = 1; i < walk.rank; dense *= walk.axes[i++].size) {
    axes.add(walk.axes[i].size, parts * (k == kDense ? dense : walk.axes[i].stride[k]));
  }
  return axes;
}

struct Steps {
  int axis = 0;       // The line's.
  int64_t block = 1;  // Lanes.
  int64_t blocks;     // In a step.

  Steps(const Axes& axes, int lanes) {
    while (axis + 1 < axes.rank && block * axes.size[axis] <= lanes) block *= axes.size[axis++];
    blocks = std::min(lanes / block, axes.size[axis]);
  }

  int64_t width() const { return block * blocks; }

  // Where a follower keeps the element of one of a step's lanes, counted from that of lane 0.
  int64_t offset(const Axes& axes, int64_t lane) const {
    int64_t offset = 0;
    auto rest = static_cast<uint32_t>(lane);
    for (int i = 0; i < axis; ++i) {
      offset += rest % static_cast<uint32_t>(axes.size[i]) * axes.stride[i];
      rest /= static_cast<uint32_t>(axes.size[i]);
    }
    return offset + rest * axes.stride[axis];
  }

  // The least offset in a step, which is negative if an axis is reversed.
  int64_t least_offset(const Axes& axes) const {
    int64_t least = 0;
    for (int i = 0; i <= axis; ++i) {
      least += ((i < axis ? axes.size[i] : blocks) - 1) * std::min<int64_t>(axes.stride[i], 0);
    }
    return least;
  }
};

template <int N>
using Offsets = std::array<int64_t, N>;

// Counts through nested loops, innermost first, and keeps an offset for each of N arrays.
template <int N>
class Odometer {
 public:
  Offsets<N> offset{};

  Odometer() { wheels_[0] = wheels_[1] = {1, 1, {}}; }

  void add(int64_t size, const Offsets<N>& strides) {
    if (size == 1) return;
    wheels_[rank_++] = {size, size, strides};
    count_ *= size;
  }

  int64_t count() const { return count_; }

  // A copy of `offset`, made piece by piece: one wide load would wait for the narrow stores.
  JAXGRAD_INLINE Offsets<N> position() const {
    Offsets<N> copy{};
    move(copy, 1, offset);
    return copy;
  }

  Offsets<N> stride() const { return wheels_[0].stride; }

  int64_t inner_count() const { return wheels_[0].size; }

  // The same loops without the innermost, from the start.
  Odometer outer() const {
    Odometer rest;
    rest.offset = offset;
    for (int i = 1; i < rank_; ++i) rest.add(wheels_[i].size, wheels_[i].stride);
    return rest;
  }

  // Moves on from the start.
  void seek(int64_t position) {
    for (int i = 0; position > 0; position /= wheels_[i++].size) {
      const int64_t turns = position % wheels_[i].size;
      wheels_[i].left -= turns;
      move(offset, turns, wheels_[i].stride);
    }
  }

  // After the last position comes the first again.
  JAXGRAD_INLINE void next() { turn(0); }

  // Calls `f(offset)` for the next `count` positions. The two innermost loops stay out of memory,
  // since the first is often of two or three copies.
  template <typename F>
  JAXGRAD_INLINE void for_each(int64_t count, F f) {
    Wheel &inner = wheels_[0], &outer = wheels_[1];
    const Offsets<N> stride = inner.stride;
    const int64_t size = inner.size;
    Offsets<N> at = position(), jump = outer.stride;
    move(jump, -size, stride);
    int64_t left = inner.left;
    while (count > 0) {
      const int64_t run = std::min(count, left);
      for (int64_t i = run; i > 0; --i, move(at, 1, stride)) f(at);
      count -= run;
      if ((left -= run) > 0) break;
      left = size;
      if (outer.left > 1) [[likely]] {
        --outer.left;
        move(at, 1, jump);
      } else {
        offset = at;
        move(offset, -size, stride);
        turn(1);
        at = position();
      }
    }
    inner.left = left;
    offset = at;
  }
  template <typename F>
  JAXGRAD_INLINE void for_each(F f) {
    for_each(count_, f);
  }

 private:
  struct Wheel {
    int64_t size, left;
    Offsets<N> stride;
  };

  JAXGRAD_INLINE static void move(Offsets<N>& at, int64_t turns, const Offsets<N>& stride) {
#pragma GCC unroll 4
    for (int k = 0; k < N; ++k) at[k] += turns * stride[k];
  }

  JAXGRAD_INLINE void turn(int first_wheel) {
    for (int i = first_wheel; i < rank_; ++i) {
      Wheel& wheel = wheels_[i];
      if (--wheel.left > 0) [[likely]] {
        return move(offset, 1, wheel.stride);
      }
      wheel.left = wheel.size;
      move(offset, 1 - wheel.size, wheel.stride);
    }
  }

  Wheel wheels_[kMaxAxes];
  int rank_ = 0;
  int64_t count_ = 1;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
