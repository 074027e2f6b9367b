// Sums along edges, with no atomics: a stable radix sort puts the edges in the order of their
// segments, and then each segment gathers its rows.
#include <cmath>

#include "cuda/ragged/segment_sum.cuh"
#include "xla_ffi/plan/check.h"

namespace jaxgrad::cuda {
namespace {

// A warp takes this many consecutive runs of 32 edges.
constexpr int kPerThread = 8;
constexpr int kTile = kPerThread * kThreads, kWarps = kThreads / kWarp;
// A thread for each digit. One more stands for the lanes past the last edge.
constexpr int kMaxBits = 8, kSlots = (1 << kMaxBits) + 1;

struct Sorted {
  int32_t *keys, *edges;  // A key is a segment, or the number of those for a dropped edge.
};

struct Args {
  Edges edges;
  Divider count;
  int all_edges, all_segments;
  int shift = 0, digits = 0;
  Sorted in{}, out{};               // The first round reads the ids instead.
  int32_t* counts = nullptr;        // (digits, blocks).
  const int64_t* places = nullptr;  // Their running sum.
  int64_t* offsets = nullptr;
};

// One round of the sort takes two launches. Both rank a block's edges among those of their digit.
// The first then counts each digit, and the second moves the edges.
template <bool kMoves>
__global__ void __launch_bounds__(kThreads, kBlocksAt64Registers)
    sort_round(const __grid_constant__ Args args) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  int* const counts = shared_at<int>(0);
  int* const own = counts + warp * kSlots;
  for (int digit = lane; digit < args.digits; digit += kWarp) own[digit] = 0;

  const int first = blockIdx.x * kTile + warp * (kWarp * kPerThread) + lane;
  const bool reads_ids = args.shift == 0;
  int keys[kPerThread] = {}, edges[kPerThread] = {}, ranks[kPerThread];
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) {
    const int i = first + u * kWarp;
    if (i >= args.all_edges) continue;
    keys[u] = load((reads_ids ? args.edges.to : args.in.keys) + i);
    edges[u] = kMoves && !reads_ids ? load(args.in.edges + i) : i;
  }
  const auto digit_of = [&](int u) {
    return first + u * kWarp < args.all_edges ? keys[u] >> args.shift & (args.digits - 1)
                                              : kSlots - 1;
  };
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) {
    if (reads_ids) {
      const uint32_t segment = args.edges.segment(args.count.divide(edges[u]), keys[u]);
      keys[u] = min(segment, static_cast<uint32_t>(args.all_segments));
    }
    const int digit = digit_of(u);
    const uint32_t peers = __match_any_sync(~0u, digit);
    __syncwarp();
    ranks[u] = (digit < kSlots - 1 ? own[digit] : 0) + __popc(peers & ((1u << lane) - 1));
    __syncwarp();
    if (peers >> lane == 1) own[digit] = ranks[u] + 1;
  }
  __syncthreads();

  if (const int digit = threadIdx.x; digit < args.digits) {
    const int at = digit * gridDim.x + blockIdx.x;
    int place = kMoves ? load(args.places + at) : 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const int count = counts[w * kSlots + digit];
      if (kMoves) counts[w * kSlots + digit] = place;
      place += count;
    }
    if (!kMoves) store(args.counts + at, place);
  }
  if (!kMoves) return;
  __syncthreads();
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) {
    if (first + u * kWarp >= args.all_edges) continue;
    const int place = own[digit_of(u)] + ranks[u];
    store(args.out.keys + place, keys[u]);
    store(args.out.edges + place, edges[u]);
  }
}

// Finds where each segment begins. Each edge's row of x goes where the keys of `out` were.
__global__ void __launch_bounds__(kThreads, kBlocksAt64Registers)
    locate(const __grid_constant__ Args args) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (args.edges.gathers && i < args.all_edges) {
    const int edge = load(args.in.edges + i);
    store(args.out.keys + i,
          args.edges.source_row(args.count.divide(edge), load(args.edges.from + edge)));
  }
  if (i > args.all_segments) return;
  int low = 0;
  for (int high = args.all_edges; low < high;) {
    const int middle = low + (high - low) / 2;
    load(args.in.keys + middle) < i ? low = middle + 1 : high = middle;
  }
  store(args.offsets + i, int64_t{low});
}

}  // namespace

void enqueue(const EdgeSumPlan& plan, Queue& queue) {
  const int64_t edges = plan.batch * plan.count, segments = plan.batch * plan.segments;
  if (plan.inner() > kMaxIndex)
    throw std::length_error("on a GPU, a row takes under 2^31 elements");
  require(plan.scratch.bytes >= plan.least_scratch(), "the scratch must have ",
          plan.least_scratch(), " bytes");
  Scratch left = plan.scratch;
  const auto take = [&]<typename T>(T, int64_t count) {
    const int64_t bytes = round_up(count * sizeof(T), kVectorBytes);
    left = {offset_by(left.data, bytes), left.bytes - bytes};
    return static_cast<T*>(offset_by(left.data, -bytes));
  };
  // The sums read the first three arrays, and may overwrite the others.
  Args args{plan, Divider(plan.count), static_cast<int>(edges), static_cast<int>(segments)};
  args.offsets = take(int64_t{}, segments + 1);
  Sorted last, other;
  last.edges = take(int32_t{}, edges);
  other.keys = take(int32_t{}, edges);
  const Scratch spare = left;
  last.keys = take(int32_t{}, edges);
  other.edges = take(int32_t{}, edges);

  // Each digit of each block has a count and a place.
  const int64_t blocks = ceil_div(edges, kTile);
  const int64_t room = (left.bytes - 2 * kVectorBytes) / (12 * blocks);
  const int key_bits = std::bit_width<uint64_t>(segments);
  const int rounds =
      ceil_div(key_bits, std::min<int>(std::bit_width<uint64_t>(room) - 1, kMaxBits));
  const int bits = ceil_div(key_bits, rounds);
  args.digits = 1 << bits;
  args.counts = take(int32_t{}, args.digits * blocks);
  args.in = rounds % 2 ? other : last;
  args.out = rounds % 2 ? last : other;
  const Grid grid{blocks, kThreads, kWarps * kSlots * sizeof(int)};
  for (int round = 0; round < rounds; ++round, std::swap(args.in, args.out)) {
    args.shift = round * bits;
    queue.launch<sort_round<false>>("digit counts", grid, args);
    const Ragged counts{1, 1, args.digits * blocks, edges, 1, args.counts, false};
    args.places = enqueue_offsets(counts, left, queue).data;
    queue.launch<sort_round<true>>("digit sort", grid, args);
  }
  const int64_t located = std::max(segments + 1, plan.gathers ? edges : 0);
  queue.launch<locate>("segment search", {ceil_div(located, kThreads)}, args);

  const Picks picks{plan.gathers ? other.keys : last.edges,
                    last.edges,
                    plan.weights,
                    static_cast<int>(plan.groups),
                    Divider(plan.width),
                    plan.outside == Edges::kNaN ? NAN : 0};
  enqueue_picked_sums(
      {{1, 1, segments, edges, plan.inner(), nullptr, false}, plan.dtype, plan.x, plan.y, {}},
      {args.offsets, segments, 1, spare}, picks, queue);
}

}  // namespace jaxgrad::cuda
