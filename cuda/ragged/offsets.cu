// The running sum of the counts. A batch is cut into chunks, one for each block. With several, a
// first launch totals each chunk, so that no block has to wait for another.
#include "cuda/ragged/offsets.cuh"

#include <stdexcept>

#include "cuda/common/team.cuh"

namespace jaxgrad::cuda {
namespace {

// Counts that a thread takes in one round.
constexpr int kPerThread = 4;
constexpr int kRound = kPerThread * kThreads;
// One block takes about as long over this many rounds as a second launch would.
constexpr int kRoundsAlone = 4;

struct Args {
  Ragged ragged;
  int64_t chunk_size;
  Divider chunks;
  int64_t *totals, *offsets;
};

struct Chunk {
  int batch, number;
  int64_t begin, end;

  __device__ explicit Chunk(const Args& args) {
    const auto split = args.chunks.split(blockIdx.x);
    batch = split.quotient;
    number = split.remainder;
    begin = number * args.chunk_size;
    end = min(begin + args.chunk_size, args.ragged.segments);
  }
};

// Ragged::count, through the read-only path.
__device__ __forceinline__ int64_t load_count(const Ragged& ragged, int batch, int64_t segment) {
  const int64_t at = batch * ragged.segments + segment;
  return ragged.clamp(ragged.wide_counts ? load(static_cast<const int64_t*>(ragged.counts) + at)
                                         : load(static_cast<const int32_t*>(ragged.counts) + at));
}

// The sum of `value` over this lane and those before it.
__device__ __forceinline__ int64_t scan_warp(int64_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(~0u, value, distance);
    if (static_cast<int>(threadIdx.x % kWarp) >= distance) value += earlier;
  }
  return value;
}

struct BlockSums {
  int64_t before_warp, all;
};

// Adds up the values that the warps' last lanes hold. The whole block calls this.
__device__ __forceinline__ BlockSums sum_warps(int64_t value) {
  int64_t* posted = shared_at<int64_t>(0);
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  if (threadIdx.x % kWarp == kWarp - 1) posted[warp] = value;
  __syncthreads();
  BlockSums sums{};
  for (int w = 0; w < warps; ++w) {
    if (w == warp) sums.before_warp = sums.all;
    sums.all += posted[w];
  }
  __syncthreads();
  return sums;
}

// Every sum below is of at most kRound numbers that are at most `rows`, and is then clamped. So
// none can overflow, however hostile the counts.
__global__ void __launch_bounds__(kThreads, kBlocksAt64Registers)
    total_counts(const __grid_constant__ Args args) {
  const Ragged& ragged = args.ragged;
  const Chunk chunk(args);
  int64_t total = 0;
#pragma unroll kPerThread
  for (int64_t segment = chunk.begin + threadIdx.x; segment < chunk.end; segment += kThreads) {
    total = min(total + load_count(ragged, chunk.batch, segment), ragged.rows);
  }
  total = min(sum_warps(scan_warp(total)).all, ragged.rows);
  if (threadIdx.x == 0) store(args.totals + blockIdx.x, total);
}

__global__ void __launch_bounds__(kThreads, kBlocksAt64Registers)
    scan_counts(const __grid_constant__ Args args) {
  const Ragged& ragged = args.ragged;
  const Chunk chunk(args);
  int64_t* offsets = args.offsets + chunk.batch * (ragged.segments + 1);

  int64_t start = 0;
  if (chunk.number > 0) {
    const int64_t* totals = args.totals + (blockIdx.x - chunk.number);
    for (int i = threadIdx.x; i < chunk.number; i += kThreads) {
      start = min(start + load(totals + i), ragged.rows);
    }
    start = min(sum_warps(scan_warp(start)).all, ragged.rows);
  }

  // A warp takes kPerThread consecutive runs of 32 counts.
  const int lead = threadIdx.x / kWarp * (kWarp * kPerThread) + threadIdx.x % kWarp;
  for (int64_t round = chunk.begin; round < chunk.end; round += kPerThread * blockDim.x) {
    int64_t counts[kPerThread] = {}, before[kPerThread], in_warp = 0;
#pragma unroll
    for (int u = 0; u < kPerThread; ++u) {
      const int64_t segment = round + lead + u * kWarp;
      if (segment < chunk.end) counts[u] = load_count(ragged, chunk.batch, segment);
    }
#pragma unroll
    for (int u = 0; u < kPerThread; ++u) {
      const int64_t through = in_warp + scan_warp(counts[u]);
      before[u] = through - counts[u];
      in_warp = __shfl_sync(~0u, through, kWarp - 1);
    }
    const BlockSums sums = sum_warps(in_warp);
#pragma unroll
    for (int u = 0; u < kPerThread; ++u) {
      const int64_t segment = round + lead + u * kWarp;
      if (segment < chunk.end) {
        store(offsets + segment, min(start + sums.before_warp + before[u], ragged.rows));
      }
    }
    start = min(start + sums.all, ragged.rows);
  }
  // The last segment takes all the rows that remain.
  if (threadIdx.x == 0 && chunk.end == ragged.segments) store(offsets + chunk.end, ragged.rows);
}

}  // namespace

Offsets enqueue_offsets(const Ragged& ragged, Scratch scratch, Queue& queue) {
  const int64_t bytes = ragged.batch * (ragged.segments + 1) * sizeof(int64_t);
  if (bytes > scratch.bytes)
    throw std::invalid_argument(
        "on a GPU, the scratch must hold an int64 for each count, and one more");
  const int64_t taken = std::min(round_up(bytes, kVectorBytes), scratch.bytes);
  const Scratch spare{offset_by(scratch.data, taken), scratch.bytes - taken};

  // The totals are done with before anything else uses the spare scratch.
  const int64_t rounds = ceil_div(ragged.segments, kRound);
  const int64_t room = std::min<int64_t>(spare.bytes / sizeof(int64_t), kFullGrid) / ragged.batch;
  const int64_t wanted = rounds > kRoundsAlone ? std::clamp<int64_t>(room, 1, rounds) : 1;
  const int64_t chunk_size = ceil_div(rounds, wanted) * kRound;
  const int64_t chunks = ceil_div(ragged.segments, chunk_size);

  const Args args{ragged, chunk_size, Divider(chunks), static_cast<int64_t*>(spare.data),
                  static_cast<int64_t*>(scratch.data)};
  const int64_t threads = round_up(ceil_div(ragged.segments, kPerThread), kWarp);
  const Grid grid{ragged.batch * chunks, static_cast<int>(std::min<int64_t>(threads, kThreads)),
                  kThreads / kWarp * sizeof(int64_t)};
  if (chunks > 1) queue.launch<total_counts>("count totals", grid, args);
  queue.launch<scan_counts>("offsets", grid, args);
  return Offsets{args.offsets, ragged.segments, ragged.outer, spare};
}

}  // namespace jaxgrad::cuda
