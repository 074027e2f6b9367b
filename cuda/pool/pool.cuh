// Pooling and its gradient as one problem, and the strategies that solve it.
#pragma once

#include <cstdint>

#include "cuda/common/arithmetic.cuh"
#include "xla_ffi/plan/operators.h"

namespace jaxgrad::cuda {

// Either way, each element of the result is a weighted sum over a box of the source. Forward, the
// box is a window. Backward, it is the windows that hold the element. So both are gathers.
struct Gather : Pooling {
  bool forward;

  __host__ __device__ int64_t source_size(int axis) const {
    return forward ? axes[axis].size : axes[axis].count;
  }
  __host__ __device__ int64_t result_size(int axis) const {
    return forward ? axes[axis].count : axes[axis].size;
  }
  // An upper bound on the terms of one sum along an axis.
  int64_t max_terms(int axis) const {
    return forward ? axes[axis].max_elements() : axes[axis].max_holders();
  }
  // The divisor of every window, or 0 if they differ.
  double common_divisor() const {
    if (divisor) return divisor;
    double product = 1;
    for (const Windows& axis : axes) product *= axis.common_divisor();
    return product;
  }
};

// Returns false, having launched nothing, unless the windows are small and share one divisor.
bool enqueue_pool_strips(const Gather& gather, Queue& queue);

// These return false, having launched nothing, unless the windows slide, and are large enough to
// gain from sharing their elements. Sums must share one divisor.
bool enqueue_pool_slides(const Gather& gather, Queue& queue);
bool enqueue_pool_slides(const MaxPoolPlan& plan, Queue& queue);
bool enqueue_pool_slides(const MaxPoolGradPlan& plan, Queue& queue);

// Returns false, having launched nothing, if a window is too large for a tile, or a map for 32
// bits.
bool enqueue_pool_tiles(const Gather& gather, Queue& queue);

// Takes any size of window and of map.
void enqueue_pool_windows(const Gather& gather, Scratch scratch, Queue& queue);

}  // namespace jaxgrad::cuda
