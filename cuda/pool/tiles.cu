// Separable pooling through shared memory.
//
// Adding whole rows to each other takes vectors and no index arithmetic. Summing along a row takes
// neither, so it is done where the data is least. The two kernels are each other's transposes:
//
//   shrink   source -- add rows --> shared -- sum along rows --> result
//   grow     source --> shared -- sum along rows --> shared -- add rows --> result
//
// Large windows add rows in two passes, across planes and then within them, so that k^3 costs 3k.
// In every pass a thread keeps to one position in the row, and looks each row up in a table, so a
// window's bounds are worked out once for a row or a column, never for an element. Every sum is
// taken afresh: a running sum that subtracts would spread a NaN beyond its windows.
#include "cuda/pool/tiling.cuh"

namespace jaxgrad::cuda {
namespace {

template <typename T>
struct Args : PoolTiling {
  const T* from;
  T* to;
};

// The indices that a tile covers in the result, and those that it needs in the source.
struct Tile {
  Bounds<int> result[kDims], source[kDims];
};

// Calls `f(tile)` for each of this block's tiles.
template <typename F>
__device__ __forceinline__ void for_each_tile(const PoolTiling& t, F f) {
  Tile tile;
  const auto cover = [&](int d, int begin) {
    tile.result[d] = {begin, min(begin + t.result.size[d], t.axes[d].result_size)};
    tile.source[d] =
        d == kBatch || d == kChannels ? tile.result[d] : t.axes[d].terms(tile.result[d]);
  };
  int number = blockIdx.x;
#pragma unroll
  for (int d = kDims - 1; d >= 0; --d) {
    const auto [outer, inner] = t.tiles[d].split(number);
    cover(d, inner * t.result.size[d] * (d == kPlanes ? t.march : 1));
    number = outer;
  }
  if (!t.grows) {
    Bounds<int>& columns = tile.source[kColumns];  // The granule is a power of two.
    columns = {columns.begin & -t.granule, (columns.end + t.granule - 1) & -t.granule};
  }

#pragma unroll 1
  for (int left = t.march; true;) {
    f(tile);
    if (--left == 0 || tile.result[kPlanes].end == t.axes[kPlanes].result_size) return;
    cover(kPlanes, tile.result[kPlanes].end);
    __syncthreads();
  }
}

// The offset in global memory of the first element of a tile's part of an array.
__device__ __forceinline__ int64_t origin(const Box& box, const Bounds<int> (&bounds)[kDims]) {
  int64_t offset = 0;
#pragma unroll
  for (int d = 0; d < kDims; ++d) offset += int64_t{bounds[d].begin} * box.stride[d];
  return offset;
}

// A position in a box's rows.
struct Position {
  int column, channel;
  bool inside;  // Whether the tile reaches it.
  int offset;   // In a row in global memory.

  __device__ Position(int position, const Box& box, const Bounds<int> (&bounds)[kDims]) {
    const Divider::Split split = box.channels.split(position);
    column = split.quotient;
    channel = split.remainder;
    inside = column < bounds[kColumns].size() && channel < bounds[kChannels].size();
    offset = column * box.stride[kColumns] + channel;
  }
};

template <typename W>
__device__ __forceinline__ W weight(const PoolAxis& axis, int window) {
  return 1 / static_cast<W>(axis.counted(window).size());
}

// Fills in a pass's table, which can be read after a barrier.
template <typename W>
__device__ __forceinline__ const Row<W>* tabulate(const PoolTiling& t, const RowPass& pass,
                                                  const Tile& tile, bool weighs_terms = false) {
  Row<W>* table = shared_at<Row<W>>(pass.table_room);
#pragma unroll 1
  for (int r = threadIdx.x; r < pass.count; r += kThreads) {
    const auto [plane, h] = pass.rows.split(r);
    const auto [batch, d] = pass.planes.split(plane);
    bool used = batch < tile.result[kBatch].size();
    // Unsigned, since the offsets of empty windows may overflow.
    uint32_t from = batch * pass.from_stride[kBatch], to = batch * t.result.stride[kBatch];
    int terms[2];
    W scale = 1;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int dim = kPlanes + i;
      const PoolAxis& axis = t.axes[dim];
      const RowPass::Stage stage = pass.stage[i];
      const Bounds<int> bounds = stage == RowPass::kBefore ? tile.source[dim] : tile.result[dim];
      uint32_t at = i == 0 ? d : h;
      const int index = bounds.begin + at;
      used &= index < bounds.end;
      to += at * t.result.stride[dim];
      terms[i] = 1;
      if (used && stage == RowPass::kSums) {
        const Bounds<int> summed = axis.terms(index);
        at = summed.begin - tile.source[dim].begin;
        terms[i] = summed.size();
      }
      from += at * pass.from_stride[dim];
      const bool divides =
          weighs_terms ? axis.divides_terms : stage == RowPass::kSums && axis.divides_results;
      if (used && divides) scale *= weight<W>(axis, index);
    }
    table[r] = used
                   ? Row<W>{static_cast<int>(from), static_cast<int>(to),
                            static_cast<uint16_t>(terms[0]), static_cast<uint16_t>(terms[1]), scale}
                   : Row<W>{0, -1, 0, 0, 0};
  }
  return table;
}

// Calls `f(position, first_row)` for each of this thread's positions in a row. Its rows there are
// `columns.groups` apart, so that neighbouring lanes run on from one row into the next.
template <typename F>
__device__ __forceinline__ void for_each_position(const Columns& columns, F f) {
#pragma unroll 1
  for (int i = threadIdx.x; i < columns.count.divisor() * columns.groups; i += kThreads) {
    const auto [first_row, position] = columns.count.split(i);
    f(position, first_row);
  }
}

// Makes a pass's rows from the source, a vector at a time, and leaves them in shared memory.
template <typename T, int V>
__device__ __forceinline__ void add_source_rows(const PoolTiling& t, const RowPass& pass,
                                                const Row<Wide<T>>* table, const Tile& tile,
                                                const T* source, Wide<T>* to) {
  using W = Wide<T>;
  constexpr int U = kRowsAtOnce;
  const int groups = t.vectors.groups;
  for_each_position(t.vectors, [&](int vector, int first_row) {
    const Position at(vector * V, t.source, tile.source);
    if (!at.inside) return;
#pragma unroll 1
    for (int first = first_row; first < pass.count; first += U * groups) {
      Row<W> rows[U] = {};
      int planes = 0, height = 0;
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (first + u * groups < pass.count) rows[u] = table[first + u * groups];
        planes = max(planes, int{rows[u].planes});
        height = max(height, int{rows[u].rows});
      }
      Values<W, V> sums[U] = {};
#pragma unroll 1
      for (int d = 0; d < planes; ++d) {
#pragma unroll 1
        for (int h = 0; h < height; ++h) {
          const int step = at.offset + d * pass.from_stride[kPlanes] + h * pass.from_stride[kRows];
          Packed<T, V> terms[U] = {};
#pragma unroll
          for (int u = 0; u < U; ++u) {
            if (d < rows[u].planes && h < rows[u].rows) {
              terms[u] = load_packed<V>(source + (rows[u].from + step));
            }
          }
#pragma unroll
          for (int u = 0; u < U; ++u) sums[u] += unpack<T, V>(terms[u]);
        }
      }
#pragma unroll
      for (int u = 0; u < U; ++u) {
        const int r = first + u * groups;
        if (r < pass.count)
          store_shared(to + r * t.source.row() + vector * V, sums[u] * rows[u].scale);
      }
    }
  });
}

// A vector of a half type widens to two in shared memory. Lanes that each read two neighbouring
// ones would collide in the banks, so a row holds all the first halves and then all the second.
template <typename W, int V>
struct SplitRow {
  static constexpr int kPiece = std::min(V, int{kPerVector<W>}), kPieces = V / kPiece;
  using Pieces = Values<Values<W, kPiece>, kPieces>;
  int length;

  __device__ int place(int position) const {
    return position / kPiece % kPieces * (length / kPieces) + position / V * kPiece +
           position % kPiece;
  }
  __device__ Values<W, V> read(const W* first_piece) const {
    Pieces pieces;
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      pieces.at[p] =
          *reinterpret_cast<const Values<W, kPiece>*>(first_piece + p * (length / kPieces));
    }
    return bits_as<Values<W, V>>(pieces);
  }
};

// One vector of a pass's row, from rows in shared memory.
template <typename W, int V>
__device__ __forceinline__ Values<W, V> add_shared_rows(const RowPass& pass, const Row<W>& row,
                                                        const W* first_piece) {
  const SplitRow<W, V> layout{pass.from_stride[kRows]};
  Values<W, V> sum{};
  const W* plane = first_piece + row.from;
#pragma unroll 1
  for (int d = 0; d < row.planes; ++d, plane += pass.from_stride[kPlanes]) {
#pragma unroll 1
    for (int h = 0; h < row.rows; ++h) sum += layout.read(plane + h * layout.length);
  }
  return sum * row.scale;
}

// A pass from shared memory to shared memory. It is blind to the order within a row.
template <typename W, int V>
__device__ __forceinline__ void add_within_shared(const PoolTiling& t, const RowPass& pass,
                                                  const Row<W>* table, const W* from, W* to) {
  using Layout = SplitRow<W, V>;
  const int length = pass.from_stride[kRows];
  for_each_position(t.vectors, [&](int vector, int first_row) {
#pragma unroll 1
    for (int r = first_row; r < pass.count; r += t.vectors.groups) {
      const int at = vector * Layout::kPiece;
      const auto sum =
          bits_as<typename Layout::Pieces>(add_shared_rows<W, V>(pass, table[r], from + at));
#pragma unroll
      for (int p = 0; p < Layout::kPieces; ++p) {
        store_shared(to + r * length + p * (length / Layout::kPieces) + at, sum.at[p]);
      }
    }
  });
}

// Sums along each of `rows` rows. `writer(position, at)` gives what to call with a row and its sum.
template <typename W, typename Writer>
__device__ __forceinline__ void sum_along_rows(const PoolTiling& t, const Tile& tile, int rows,
                                               const W* from, Writer writer) {
  constexpr int U = kRowsAtOnce;
  const PoolAxis& axis = t.axes[kColumns];
  const int groups = t.result_elements.groups, channels = t.source.size[kChannels];
  for_each_position(t.result_elements, [&](int position, int first_row) {
    const Position at(position, t.result, tile.result);
    if (!at.inside) return;
    const int index = tile.result[kColumns].begin + at.column;
    const Bounds<int> terms = axis.terms(index);
    const W* column = from + (terms.begin - tile.source[kColumns].begin) * channels + at.channel;
    W scale = static_cast<W>(t.scale);
    if (axis.divides_results) scale *= weight<W>(axis, index);
    const auto write = writer(position, at);

#pragma unroll 1
    for (int first = first_row; first < rows; first += U * groups) {
      // Past the end, the last row is summed again, which is cheaper than a guard on every term.
      const W* lines[U];
#pragma unroll
      for (int u = 0; u < U; ++u)
        lines[u] = column + min(first + u * groups, rows - 1) * t.source.row();
      W sums[U] = {};
#pragma unroll 1
      for (int j = 0; j < terms.size() * channels; j += channels) {
#pragma unroll
        for (int u = 0; u < U; ++u) sums[u] += lines[u][j];
      }
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (first + u * groups < rows) write(first + u * groups, sums[u] * scale);
      }
    }
  });
}

// Brings a tile's part of the source into shared memory, each element over its window's divisor.
template <typename T>
__device__ __forceinline__ void stage_source(const PoolTiling& t, const Row<Wide<T>>* table,
                                             const Tile& tile, const T* source, Wide<T>* staged) {
  using W = Wide<T>;
  constexpr int U = kRowsAtOnce;
  const PoolAxis& axis = t.axes[kColumns];
  const int groups = t.source_elements.groups, rows = t.staging.count;
  for_each_position(t.source_elements, [&](int position, int first_row) {
    const Position at(position, t.source, tile.source);
    if (!at.inside) return;
    const W scale =
        axis.divides_terms ? weight<W>(axis, tile.source[kColumns].begin + at.column) : 1;
#pragma unroll 1
    for (int first = first_row; first < rows; first += U * groups) {
      Packed<T> held[U] = {};
      W scales[U] = {};
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (first + u * groups >= rows) continue;
        const Row<W> row = table[first + u * groups];
        scales[u] = row.scale * scale;
        if (row.planes) held[u] = load_packed(source + (row.from + at.offset));
      }
#pragma unroll
      for (int u = 0; u < U; ++u) {
        const int r = first + u * groups;
        if (r < rows)
          staged[r * t.source.row() + position] = unpack<T, 1>(held[u]).at[0] * scales[u];
      }
    }
  });
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads, kBlocksAt80Registers)
    pool_shrink(const __grid_constant__ Args<T> args) {
  using W = Wide<T>;
  W *const inner = shared_at<W>(args.inner_room), *const outer = shared_at<W>(args.outer_room);
  const bool two_passes = args.first.count > 0;

  for_each_tile(args, [&](const Tile& tile) {
    const Row<W>* first = tabulate<W>(args, args.first, tile);
    const Row<W>* last = tabulate<W>(args, args.last, tile);
    __syncthreads();
    add_source_rows<T, V>(args, two_passes ? args.first : args.last, two_passes ? first : last,
                          tile, args.from + origin(args.source, tile.source),
                          two_passes ? outer : inner);
    __syncthreads();
    if (two_passes) {
      add_within_shared<W, V>(args, args.last, last, outer, inner);
      __syncthreads();
    }
    T* result = args.to + origin(args.result, tile.result);
    sum_along_rows<W>(args, tile, args.last.count, inner, [&](int, const Position& at) {
      return [=](int r, W sum) {
        if (last[r].to >= 0) store(result + (last[r].to + at.offset), narrow<T>(sum));
      };
    });
  });
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads, kBlocksAt64Registers)
    pool_grow(const __grid_constant__ Args<T> args) {
  using W = Wide<T>;
  W *const inner = shared_at<W>(args.inner_room), *const outer = shared_at<W>(args.outer_room);
  const bool two_passes = args.first.count > 0;
  const SplitRow<W, V> layout{args.result.row()};

  for_each_tile(args, [&](const Tile& tile) {
    const Row<W>* staging = tabulate<W>(args, args.staging, tile, true);
    const Row<W>* first = tabulate<W>(args, args.first, tile);
    const Row<W>* last = tabulate<W>(args, args.last, tile);
    __syncthreads();
    stage_source(args, staging, tile, args.from + origin(args.source, tile.source), outer);
    __syncthreads();
    sum_along_rows<W>(args, tile, args.staging.count, outer, [&](int position, const Position&) {
      return
          [=, to = inner + layout.place(position)](int r, W sum) { to[r * layout.length] = sum; };
    });
    __syncthreads();
    if (two_passes) {
      add_within_shared<W, V>(args, args.first, first, inner, outer);
      __syncthreads();
    }

    T* result = args.to + origin(args.result, tile.result);
    for_each_position(args.vectors, [&](int vector, int first_row) {
      const Position at(vector * V, args.result, tile.result);
      if (!at.inside) return;
      const W* from = (two_passes ? outer : inner) + layout.place(vector * V);
#pragma unroll 1
      for (int r = first_row; r < args.last.count; r += args.vectors.groups) {
        const Row<W> row = last[r];
        const Values<W, V> sum = add_shared_rows<W, V>(args.last, row, from);
        if (row.to >= 0) store(result + (row.to + at.offset), pack<T>(sum));
      }
    });
  });
}

template <typename T, int V>
void enqueue_variant(const Gather& gather, const PoolTiling& tiling, Queue& queue) {
  const Args<T> args{tiling, static_cast<const T*>(gather.source), static_cast<T*>(gather.result)};
  if (tiling.grows) return queue.launch<pool_grow<T, V>>("growing tiles", tiling.grid, args);
  queue.launch<pool_shrink<T, V>>("shrinking tiles", tiling.grid, args);
}

}  // namespace

bool enqueue_pool_tiles(const Gather& gather, Queue& queue) {
  const std::optional<PoolTiling> tiling = tile_pooling(gather);
  if (!tiling) return false;
  visit_real(gather.dtype, [&]<typename T>(T) {
    if (tiling->width == 1) return enqueue_variant<T, 1>(gather, *tiling, queue);
    if constexpr (kIsHalf<T>) {
      if (tiling->width == 4) return enqueue_variant<T, 4>(gather, *tiling, queue);
    }
    enqueue_variant<T, kPerVector<T>>(gather, *tiling, queue);
  });
  return true;
}

}  // namespace jaxgrad::cuda
