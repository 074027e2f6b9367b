// Puts a walk into canonical form as its axes are added.
#pragma once

#include <array>
#include <cstdint>

#include "xla_ffi/plan/check.h"
#include "xla_ffi/plan/walk.h"

namespace jaxgrad {

// How a follower moves along an axis.
enum Direction { kBackward = -1, kStill = 0, kForward = 1 };

constexpr Direction forward_if(bool moves) { return moves ? kForward : kStill; }

template <int N>
class WalkBuilder {
 public:
  WalkBuilder() { extent_.fill(1); }

  // Adds an axis outside those added so far. Followers are dense along the axes where they move.
  void add(int64_t size, const std::array<Direction, N>& directions) {
    if (size == 1) return;
    if (walk_.rank > 0 && directions == last_) {
      walk_.axes[walk_.rank - 1].size *= size;
    } else {
      require(walk_.rank <= kMaxRank, "more than ", kMaxRank, " axes remain after merging");
      auto& axis = walk_.axes[walk_.rank++];
      axis.size = size;
      for (int k = 0; k < N; ++k) axis.stride[k] = directions[k] * extent_[k];
    }
    for (int k = 0; k < N; ++k) extent_[k] *= directions[k] == kStill ? 1 : size;
    last_ = directions;
  }

  // A single element becomes one unit axis along which the first `followers` move.
  Walk<N> finish(int followers = N) {
    if (walk_.rank == 0) {
      walk_.axes[walk_.rank++].size = 1;
      for (int k = 0; k < N; ++k) walk_.axes[0].stride[k] = k < followers;
    }
    return walk_;
  }

 private:
  Walk<N> walk_{};
  std::array<Direction, N> last_{};
  std::array<int64_t, N> extent_;
};

}  // namespace jaxgrad
