// Repeat by a count per element. Blocks share out the result, so uneven counts cost nothing.
#include "cuda/common/arithmetic.cuh"
#include "cuda/common/index.cuh"
#include "cuda/ragged/offsets.cuh"

namespace jaxgrad::cuda {
namespace {

// The entries of the table for each thread. An odd number of vectors keeps them in different banks.
constexpr int kPerThread = 12;
constexpr int kTileWords = kPerThread * kThreads;
// A tile pays for its table with at least so many words, and up to this much while tiles are many.
constexpr int kTileBytes = 48 << 10;
// The words that a thread has in flight.
template <typename W>
constexpr int kUnroll = sizeof(W) > 4 ? 6 : 12;

template <typename W>
struct Args {
  Offsets offsets;
  int64_t rows, all_rows;  // In a line, and in the whole result.
  int64_t all_segments, row_words;
  // A tile is several whole rows, or one piece of a long row.
  int tile_rows;
  Divider tile_width, pieces;
  const W* source;
  W* result;
};

// Shared memory holds a table with an entry for each row of a tile, and then these.
struct Found {
  int64_t first_segment;
  uint32_t warp_maxima[kThreads / kWarp];
};
constexpr int kFoundAt = kTileWords * sizeof(uint32_t);

// Gives the segment of the result's row `first`, counted through all lines, and puts in the table
// how many segments later those of the next `count` rows are. There is one search: each segment
// from there on marks its first row, and a running maximum fills in the others.
template <typename W>
__device__ __forceinline__ int64_t find_sources(const Args<W>& args, int64_t first, int count) {
  constexpr int kEntries = kPerVector<uint32_t>, kVectors = kPerThread / kEntries;
  using Entries = Values<uint32_t, kEntries>;
  uint32_t* const table = shared_at<uint32_t>(0);
  Found& found = *shared_at<Found>(kFoundAt);
  const Offsets& offsets = args.offsets;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;

  Entries* const own = reinterpret_cast<Entries*>(table) + threadIdx.x * kVectors;

#pragma unroll
  for (int v = 0; v < kVectors; ++v) store_shared(own + v, Entries{});
  if (threadIdx.x == 0) {
    const int64_t line = first < args.rows ? 0 : first / args.rows;
    found.first_segment =
        line * offsets.segments + offsets.of_line(line).find(first - line * args.rows);
  }
  __syncthreads();
  const int64_t first_segment = found.first_segment;
#pragma unroll 1
  for (int64_t s = first_segment + 1 + threadIdx.x; s < args.all_segments; s += kThreads) {
    const int64_t line = offsets.line_of(s), number = s - line * offsets.segments;
    const Segments segments = offsets.of_line(line);
    const int64_t begin = segments.begin(number), row = line * args.rows + begin - first;
    if (row >= count) break;
    if (segments.begin(number + 1) > begin) table[row] = s - first_segment;
  }

  __syncthreads();

  Entries held[kVectors];
  uint32_t through = 0;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    held[v] = bits_as<Entries>(reinterpret_cast<const uint4*>(own)[v]);
#pragma unroll
    for (uint32_t& entry : held[v].at) entry = through = max(entry, through);
  }
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2)
    through = max(through, __shfl_up_sync(~0u, through, distance));
  if (lane == kWarp - 1) found.warp_maxima[warp] = through;
  const uint32_t earlier_lanes = __shfl_up_sync(~0u, through, 1);
  __syncthreads();
  uint32_t before = lane ? earlier_lanes : 0;
#pragma unroll
  for (int w = 0; w < kThreads / kWarp - 1; ++w)
    before = max(before, w < warp ? found.warp_maxima[w] : 0);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
#pragma unroll
    for (uint32_t& entry : held[v].at) entry = max(entry, before);
    store_shared(own + v, held[v]);
  }
  __syncthreads();
  return first_segment;
}

template <typename W>
__global__ void __launch_bounds__(kThreads, kBlocksAt64Registers)
    expand_ragged(const __grid_constant__ Args<W> args) {
  const auto [group, piece] = args.pieces.split(blockIdx.x);
  const int64_t first_row = int64_t{group} * args.tile_rows;
  const int64_t first_word = int64_t{piece} * args.tile_width.divisor();
  const int rows = min(int64_t{args.tile_rows}, args.all_rows - first_row);
  const int words = rows * min(int64_t{args.tile_width.divisor()}, args.row_words - first_word);

  const uint32_t* table = shared_at<uint32_t>(0);
  const W* source = args.source + find_sources(args, first_row, rows) * args.row_words + first_word;
  W* result = args.result + first_row * args.row_words + first_word;
  // A tile that is not as wide as a row has one row, whose entry is 0.
  const auto fetch = [&](int i) {
    const auto [row, word] = args.tile_width.split(i);
    const uint32_t width = args.tile_width.divisor();
    return load(source + (uint64_t{table[row]} * width + static_cast<uint32_t>(word)));
  };
  constexpr int U = kUnroll<W>;
  int first = threadIdx.x;
#pragma unroll 1
  for (; first + (U - 1) * kThreads < words; first += U * kThreads) {
    W held[U];
#pragma unroll
    for (int u = 0; u < U; ++u) held[u] = fetch(first + u * kThreads);
#pragma unroll
    for (int u = 0; u < U; ++u) store(result + first + u * kThreads, held[u]);
  }
  if (first >= words) return;
  W held[U - 1];
#pragma unroll
  for (int u = 0; u < U - 1; ++u) held[u] = fetch(min(first + u * kThreads, words - 1));
#pragma unroll
  for (int u = 0; u < U - 1; ++u) {
    if (first + u * kThreads < words) store(result + first + u * kThreads, held[u]);
  }
}

}  // namespace

void enqueue(const RaggedExpandPlan& plan, Queue& queue) {
  const int64_t lines = plan.batch * plan.outer;
  if (lines * plan.segments > UINT32_MAX)
    throw std::length_error("on a GPU, under 2^32 rows can be repeated by counts");
  const Offsets offsets = enqueue_offsets(plan, plan.scratch, queue);
  visit_word(widest_word(plan.inner, plan.source, plan.result), [&]<typename W>(W) {
    const int64_t row_words = plan.inner / sizeof(W), pieces = ceil_div(row_words, kTileWords);
    const int64_t width = pieces == 1 ? row_words : round_up(ceil_div(row_words, pieces), kWarp);
    const int64_t tile_words = std::clamp<int64_t>(lines * plan.rows * row_words / kFullGrid,
                                                   kTileWords, kTileBytes / sizeof(W));
    const int64_t most_rows = pieces == 1 ? std::min<int64_t>(tile_words / width, kTileWords) : 1;
    // Whole warps of rows keep every tile aligned.
    const int tile_rows = most_rows < 4 * kWarp ? most_rows : most_rows / kWarp * kWarp;
    const Args<W> args{offsets,
                       plan.rows,
                       lines * plan.rows,
                       lines * plan.segments,
                       row_words,
                       tile_rows,
                       Divider(width),
                       Divider(pieces),
                       reinterpret_cast<const W*>(plan.source),
                       reinterpret_cast<W*>(plan.result)};
    const Grid grid{ceil_div(args.all_rows, tile_rows) * pieces, kThreads,
                    kFoundAt + sizeof(Found)};
    queue.launch<expand_ragged<W>>("ragged copy", grid, args);
  });
}

}  // namespace jaxgrad::cuda
