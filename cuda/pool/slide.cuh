// Pooling at stride 1, at a cost that hardly grows with the windows: how a tile lies in shared
// memory, and how it gets there and back.
//
// The pooled axes lie outside the batch there, so that neighbouring lanes take neighbouring words
// in a pass across rows. Rows have an odd number of columns, for the pass along them.
#pragma once

#include <optional>

#include "cuda/pool/tiling.cuh"

namespace jaxgrad::cuda {

// Result j takes the `window` sources from j - `pad` on.
struct SlidingAxis {
  int sources = 1, results = 1, window = 1, pad = 0;
};

// The most elements that a thread has in its registers.
inline constexpr int kStripLength = 8;

// A box in shared memory.
struct Held {
  int size[kDims], stride[kDims];
};

// Shares out a box in strips along one axis, with an offset in each of N arrays.
template <int N>
struct Strips {
  int dim, size, length, items;
  uint32_t step[N];
  Divider lines;
  Indexer<uint32_t, N> starts;

  // Calls `f(line, first, count)` for this thread's strips. `line` has the offsets of element 0.
  template <typename F>
  __device__ __forceinline__ void for_each(F f) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < items; i += kThreads) {
      const auto [strip, line] = lines.split(i);
      uint32_t at[1][N];
      starts.map(line, 0, at);
      f(at[0], strip * length, min(length, size - strip * length));
    }
  }
};

struct SlideTiling {
  // What Indexers give for an element of a box.
  enum { kGlobal, kShared, kPlace };

  SlidingAxis axes[kDims];
  int source_stride[kDims], result_stride[kDims], position_stride[kDims];
  // Every tile has one size, so the last along an axis overlaps the one before.
  int reach[kDims];
  Divider tiles[kDims];
  int tiles_per_block, all_tiles;
  bool sums_planes;  // As they are read, so that their halo takes no room.
  Held first, last;
  Divider last_planes, last_rows;  // The strides of those in `last`.
  // A source's place is its position in the map. A result's is its coordinates, each in a field of
  // bits from `field_begin` on, with one more bit on top.
  Strips<3> loads, stores;
  int field_begin[kDims + 1];
  int pass_count;
  Strips<2> passes[3];  // Each takes a box to the next.
  int rooms[2];
  Grid grid;
};

// What a kernel does between loading a tile and storing it.
enum class Sliding { kSums, kMaxima, kArgMaxima, kPlacing };

// Gives nothing unless every axis slides, the arrays fit 32 bits, and a tile has room for a window.
std::optional<SlideTiling> tile_sliding(const Gather& gather, Sliding kind);

}  // namespace jaxgrad::cuda
