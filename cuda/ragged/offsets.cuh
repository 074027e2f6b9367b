// Where each segment of a ragged array begins: computed on the device, and searched there.
#pragma once

#include <cstdint>

#include "cuda/common/memory.cuh"

namespace jaxgrad::cuda {

// One batch's offsets. Segment s holds rows [begin(s), begin(s + 1)). Whatever the counts were,
// they rise from 0 to the number of rows, which is what keeps the kernels in bounds.
struct Segments {
  const int64_t* offsets;
  int64_t count;

  __device__ int64_t begin(int64_t segment) const { return load(offsets + segment); }

  // The segment that holds `row`.
  __device__ int64_t find(int64_t row) const {
    int64_t low = 0;
    for (int64_t high = count; high - low > 1;) {
      const int64_t middle = (low + high) >> 1;
      (begin(middle) <= row ? low : high) = middle;
    }
    return low;
  }
};

struct Offsets {
  const int64_t* data;  // (batch, segments + 1).
  int64_t segments, outer;
  Scratch spare;  // What is left of the scratch.

  // The line of a segment that is counted through all lines. Most arrays have one.
  __device__ int64_t line_of(int64_t segment) const {
    return segment < segments ? 0 : segment / segments;
  }

  // `line` counts (batch, outer).
  __device__ Segments of_line(int64_t line) const {
    return {data + (line < outer ? 0 : line / outer) * (segments + 1), segments};
  }
};

// Computes the offsets into the scratch. Throws std::invalid_argument if they do not fit.
Offsets enqueue_offsets(const Ragged& ragged, Scratch scratch, Queue& queue);

}  // namespace jaxgrad::cuda
