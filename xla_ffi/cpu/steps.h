// Cuts a walk into vectors.
//
// The innermost axes that fit in a vector together form a block. A step is as many blocks as fit,
// along the next axis, and a line is all the steps along that axis. Every step has the same shape,
// so one shuffle lines a follower's elements up with the dense array's, however small the axes are.
#pragma once

#include "xla_ffi/cpu/simd.h"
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

// Counts through nested loops, innermost first, and keeps an offset for each of N arrays.
template <int N>
class Odometer {
 public:
  int64_t offset[N] = {};

  void add(int64_t size, const int64_t (&strides)[N]) {
    if (size == 1) return;
    Wheel& wheel = wheels_[rank_++];
    wheel.size = wheel.left = size;
    std::copy_n(strides, N, wheel.stride);
    count_ *= size;
  }

  int64_t count() const { return count_; }

  // Moves on from the start.
  void seek(int64_t position) {
    for (int i = 0; position > 0; position /= wheels_[i++].size) {
      const int64_t turns = position % wheels_[i].size;
      wheels_[i].left -= turns;
      for (int k = 0; k < N; ++k) offset[k] += turns * wheels_[i].stride[k];
    }
  }

  // After the last position comes the first again.
  void next() {
    for (int i = 0; i < rank_; ++i) {
      Wheel& wheel = wheels_[i];
      if (--wheel.left > 0) [[likely]] {
        for (int k = 0; k < N; ++k) offset[k] += wheel.stride[k];
        return;
      }
      wheel.left = wheel.size;
      for (int k = 0; k < N; ++k) offset[k] -= (wheel.size - 1) * wheel.stride[k];
    }
  }

 private:
  struct Wheel {
    int64_t size, left, stride[N];
  };
  Wheel wheels_[kMaxAxes];
  int rank_ = 0;
  int64_t count_ = 1;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
