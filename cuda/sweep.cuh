// The geometry of the elementwise vector kernels, for arrays whose innermost axis is whole vectors.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/index.cuh"
#include "cuda/memory.cuh"

namespace jaxgrad::cuda {

// Each thread takes kSlots vectors of the dense array. Where an operand is broadcast along an axis
// whose steps lie far apart, the thread also takes several of those steps, as `copies`: the operand
// is then read from memory once for all of them.
template <int N>
struct Sweep {
  // With 2048 threads an SM this keeps 64 KiB in flight, twice what an H100's latency calls for.
  static constexpr int kSlots = 2;
  // Beyond this the operand's share of the traffic is too small to matter.
  static constexpr int64_t kMaxCopies = 32;

  uint32_t size;
  Indexer<uint32_t, N> indexer;
  int copies = 1;
  uint32_t copy_stride[N] = {};

  // `axes` count vectors, at most kMaxIndex of them.
  explicit Sweep(Axes<N> axes) {
    const int64_t spare = std::min(axes.size() / (kFullGrid * kThreads * kSlots), kMaxCopies);
    for (int i = axes.rank - 1; i > 0 && copies == 1; --i) {
      auto& axis = axes.at[i];
      if (axis.stride[0] < kThreads || !std::count(axis.stride, axis.stride + N, 0)) continue;
      for (int divisor = 2; divisor <= spare; ++divisor) {
        if (axis.size % divisor == 0) copies = divisor;
      }
      axis.size /= copies;
      for (int k = 0; k < N; ++k) {
        copy_stride[k] = static_cast<uint32_t>(axis.stride[k]);
        axis.stride[k] *= copies;
      }
    }
    size = static_cast<uint32_t>(axes.size());
    indexer = Indexer<uint32_t, N>(axes);
  }

  Grid grid() const { return {ceil_div(size, kThreads * kSlots)}; }

  // This thread's offsets in the first copy, and which of its slots lie within the array.
  __device__ __forceinline__ void locate(uint32_t (&offsets)[kSlots][N],
                                         bool (&live)[kSlots]) const {
    const uint32_t first = blockIdx.x * (kThreads * kSlots) + threadIdx.x;
    indexer.map(first, kThreads, offsets);
#pragma unroll
    for (int u = 0; u < kSlots; ++u) live[u] = first + u * kThreads < size;
  }
};

// Whether the vector kernels can take these axes of `element_bytes`-wide elements.
template <int N, typename... T>
bool fits_vectors(const Axes<N>& axes, int element_bytes, const T*... pointers) {
  return widest_word(axes.at[0].size * element_bytes, pointers...) == kVectorBytes &&
         axes.size() * element_bytes / kVectorBytes <= kMaxIndex;
}

}  // namespace jaxgrad::cuda
