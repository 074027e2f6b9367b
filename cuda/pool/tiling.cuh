// How the separable pooling kernels see a problem, and how it is cut into tiles.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "cuda/pool/axis.cuh"

namespace jaxgrad::cuda {

// The dimensions of the source, the result and a tile. The middle three are pooled.
enum Dim { kBatch, kPlanes, kRows, kColumns, kChannels, kDims };
using Extents = std::array<int64_t, kDims>;

// One thread adds a window's extent along an axis. Longer ones are shared out by another kernel.
inline constexpr int64_t kMaxTerms = 512;

// The rows that a thread works on at once, each with a load in flight.
inline constexpr int kRowsAtOnce = 4;

// A tile's part of the source or the result, as it lies in shared memory. Near an edge it is partly
// unused. A row is (columns, channels), and there are (batch, planes, rows) of them.
struct Box {
  int size[kDims];
  int stride[kDims];  // In global memory.
  Divider channels;

  __host__ __device__ int rows() const { return size[kBatch] * size[kPlanes] * size[kRows]; }
  __host__ __device__ int row() const { return size[kColumns] * size[kChannels]; }
};

// A step that makes each of its rows from a block of other rows. In planes and in rows apart, it
// has not come to the pooling yet, does it, or has it behind it.
struct RowPass {
  enum Stage : uint8_t { kBefore, kSums, kAfter };
  Stage stage[2];
  int count = 0;  // The rows that it makes, or 0 if it is left out.
  Divider planes, rows;
  int from_stride[3];  // Of the batch, the planes and the rows of what it reads.
  int table_room;
};

// An entry in a pass's table, which a block fills in once for each tile.
template <typename W>
struct alignas(kVectorBytes) Row {
  int from;               // The offset of the first row to add.
  int to;                 // After the last pass, the offset in the result. Negative if unused.
  uint16_t planes, rows;  // How many to add.
  W scale;
};

// Threads across the positions in a row, and as many groups of them as fit, to share out the rows.
struct Columns {
  Divider count;
  int groups;
};

struct PoolTiling {
  bool grows;  // Which kernel. One that grows accesses the result in vectors, the other the source.
  int width;   // The elements in such a vector.
  int granule;  // The fewest columns that make whole vectors.
  double scale;
  PoolAxis axes[kDims];
  Box source, result;
  // `staging` is only for growing. `first` is only for windows that are worth two passes.
  RowPass staging, first, last;
  Columns source_elements, result_elements, vectors;
  Divider tiles[kDims];
  // A block takes this many tiles along the planes, so that those they share come from its L1.
  int march;
  // What lies between the pass along rows and the others, and what lies on the far side of those.
  int inner_room, outer_room;
  Grid grid;
};

// Gives nothing if a window is too large for a tile, or a map too large for 32 bits.
std::optional<PoolTiling> tile_pooling(const Gather& gather);

}  // namespace jaxgrad::cuda
