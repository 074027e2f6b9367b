// The index space of a dense array, with the strides at which other arrays follow it.
#pragma once

#include <cstdint>

#include "xla_ffi/plan/dtype.h"

namespace jaxgrad {

// Axes that may remain after merging. An array needs 2^17 elements in a contrived shape to pass it.
inline constexpr int kMaxRank = 16;

JAXGRAD_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A dense array and N followers, each of which may be broadcast (stride 0) or reversed (a negative
// stride) along any axis. Axis 0 is the innermost. There is at least one axis, no unit axis beside
// another, and no two neighbours that could be merged.
template <int N>
struct Walk {
  struct Axis {
    int64_t size;
    int64_t stride[N];
  };

  int rank = 0;
  Axis axes[kMaxRank + 1];  // One more for the bytes or the components within an element.

  JAXGRAD_HOST_DEVICE int64_t size() const {
    int64_t size = 1;
    for (int i = 0; i < rank; ++i) size *= axes[i].size;
    return size;
  }

  // The number of distinct elements that follower `k` has.
  JAXGRAD_HOST_DEVICE int64_t size_of(int k) const {
    int64_t size = 1;
    for (int i = 0; i < rank; ++i) size *= axes[i].stride[k] ? axes[i].size : 1;
    return size;
  }
};

}  // namespace jaxgrad
