// The sum of each segment's rows, with no atomics. They lie end to end, or are picked from
// anywhere.
//
// The counts are not known when the launch is chosen, and may be very uneven, so there are three
// tiers. A team sized for the mean count takes an ordinary segment. The whole block takes a long
// one. And beforehand, every fixed chunk of rows that lies within one segment is summed by a block
// of its own, which spreads a segment that holds most of the array over the GPU.
#include "cuda/ragged/segment_sum.cuh"

#include "cuda/common/team.cuh"

namespace jaxgrad::cuda {
namespace {

// Rows that a thread has in flight.
constexpr int kUnroll = 4;
// The rows for each member of a team, in a segment of the mean length, and in a chunk at least.
constexpr int64_t kRowsPerMember = 8;
// With more rows than this for each member, a segment is long.
constexpr int64_t kLongRowsPerMember = 64;
// Chunks in a line. These are enough for a segment that holds every row, and more would most often
// search and find nothing to do.
constexpr int64_t kMaxChunks = kFullGrid;
// Neighbouring segments differ in length, so lanes idle when a warp holds several. Rows shorter
// than this are read in 4-byte words, which spreads each over more of a warp.
constexpr int64_t kMinVectorRowBytes = 256;
// Where rows are that short and segments few rows long, teams would spend most of their time
// finding them. So a block stages the rows of many segments, which lie end to end, if they are no
// more than twice as many as expected, and no segment is too long for one thread.
constexpr int64_t kMaxStagedBytes = 32 << 10, kMaxStagedSegments = 1024, kMaxStagedRows = 128;

template <typename T>
struct Args {
  Offsets offsets;
  int64_t rows, inner, all_segments;
  Teams teams, whole_block;  // With the same lanes.
  Divider groups;            // The teams across a row.
  int chunk_shift;           // A chunk is 2^chunk_shift rows.
  int64_t chunks;            // In a line, or 0.
  int turns;      // The batches of teams that a block stands in for, in every group, or 0.
  Divider width;  // Of a row, if blocks may stage.
  const T* source;
  Picks picks;
  Wide<T>* chunk_sums;  // (batch, outer, chunks, inner).
  T* result;
};

// The rows of a matrix that one member of a team adds up, V columns wide.
template <int V>
struct Rows {
  int64_t row_stride;
  int member, members;

  template <typename T>
  __device__ __forceinline__ Values<Wide<T>, V> sum(const T* column, int64_t begin,
                                                    int64_t end) const {
    Values<Wide<T>, V> sums{};
    const T* row = column + (begin + member) * row_stride;
    const int64_t step = members * row_stride;
#pragma unroll 1
    for (int64_t left = end - begin - member; left > 0; left -= kUnroll * members) {
      const int now = min(left, int64_t{kUnroll * kThreads});
      Packed<T, V> held[kUnroll] = {};
#pragma unroll
      for (int u = 0; u < kUnroll; ++u, row += step) {
        if (u * members < now) held[u] = load_packed<V>(row);
      }
      auto round = unpack<T, V>(held[0]);
#pragma unroll
      for (int u = 1; u < kUnroll; ++u) round += unpack<T, V>(held[u]);
      sums += round;
    }
    return sums;
  }

  // The same for picked terms. A word has one weight, or one for each element.
  template <typename T>
  __device__ __forceinline__ Values<Wide<T>, V> sum(const Picks& picks, const T* source, int column,
                                                    int begin, int end) const {
    using Sums = Values<Wide<T>, V>;
    const T* weights = static_cast<const T*>(picks.weights);
    const bool for_elements = picks.width.divisor() == 1;
    const int group = picks.width.divide(column);
    const Packed<T, V> outside = pack<T>(Sums::all(picks.outside));
    Sums sums{};
#pragma unroll 1
    for (int first = begin + member; first < end; first += kUnroll * members) {
      int rows[kUnroll] = {}, edges[kUnroll] = {};
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (first + u * members >= end) continue;
        rows[u] = load(picks.rows + first + u * members);
        if (weights) edges[u] = load(picks.edges + first + u * members);
      }
      Packed<T, V> held[kUnroll] = {}, factors[kUnroll] = {};
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (first + u * members >= end) continue;
        held[u] = rows[u] < 0 ? outside : load_packed<V>(source + rows[u] * row_stride + column);
        if (!weights) continue;
        const T* weight = weights + int64_t{edges[u]} * picks.groups + group;
        factors[u] = for_elements ? load_packed<V>(weight)
                                  : bits_as<Packed<T, V>>(Values<T, V>::all(load(weight)));
      }
      Sums round{};
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const Sums terms = unpack<T, V>(held[u]);
        round += weights ? product(terms, unpack<T, V>(factors[u]), {}) : terms;
      }
      sums += round;
    }
    return sums;
  }

  template <bool kPicked, typename T>
  __device__ __forceinline__ Values<Wide<T>, V> of_source(const Args<T>& args, int64_t line,
                                                          int64_t column, int64_t begin,
                                                          int64_t end) const {
    if constexpr (kPicked) return sum(args.picks, args.source, column, begin, end);
    return sum(args.source + line * args.rows * args.inner + column, begin, end);
  }
};

template <typename T, int V, bool kPicked>
__global__ void __launch_bounds__(kThreads, kBlocksAt80Registers)
    sum_chunks(const __grid_constant__ Args<T> args) {
  const auto [chunk, group] = args.groups.split(blockIdx.x);
  const int64_t line = chunk < args.chunks ? 0 : chunk / args.chunks;
  const int64_t begin = (chunk - line * args.chunks) << args.chunk_shift;
  const int64_t end = begin + (int64_t{1} << args.chunk_shift);
  const Segments segments = args.offsets.of_line(line);
  const bool searches = threadIdx.x < kWarp;
  if (!__syncthreads_or(searches && segments.begin(segments.find(begin) + 1) >= end)) return;

  const Teams& block = args.whole_block;
  const Teams::Seat seat = block.seat();
  const int64_t column = (int64_t{group} * block.lanes() + seat.lane) * V;
  const bool live = seat.team == 0 && column < args.inner;
  Values<Wide<T>, V> sums{};
  if (live) {
    const Rows<V> rows{args.inner, seat.member, block.members()};
    sums = rows.template of_source<kPicked>(args, line, column, begin, end);
  }
  sums = block.sum(sums, seat);
  if (live && seat.member == 0) store(args.chunk_sums + chunk * args.inner + column, sums);
}

// One segment of one line.
struct Segment {
  int64_t line, begin, end;
};

template <typename T>
__device__ __forceinline__ Segment segment_at(const Args<T>& args, int64_t index) {
  const int64_t line = args.offsets.line_of(index), segment = index - line * args.offsets.segments;
  const Segments segments = args.offsets.of_line(line);
  return {line, segments.begin(segment), segments.begin(segment + 1)};
}

// One member's share of a long segment: rows, the sums of whole chunks, and rows again.
template <bool kPicked, typename T, int V>
__device__ __forceinline__ Values<Wide<T>, V> sum_share(const Args<T>& args, const Segment& segment,
                                                        int64_t column, const Rows<V>& rows) {
  const int shift = args.chunk_shift;
  const int64_t first_chunk = (segment.begin + (int64_t{1} << shift) - 1) >> shift;
  const int64_t end_chunk = min(segment.end >> shift, args.chunks);
  const bool has_chunks = first_chunk < end_chunk;
  auto sums = rows.template of_source<kPicked>(args, segment.line, column, segment.begin,
                                               has_chunks ? first_chunk << shift : segment.end);
  if (has_chunks) {
    const Wide<T>* chunk_sums = args.chunk_sums + segment.line * args.chunks * args.inner + column;
    sums += rows.sum(chunk_sums, first_chunk, end_chunk);
    sums += rows.template of_source<kPicked>(args, segment.line, column, end_chunk << shift,
                                             segment.end);
  }
  return sums;
}

// Shared memory holds where each segment starts, and then the rows.
constexpr int kStagedAt = round_up((kMaxStagedSegments + 1) * sizeof(int), kVectorBytes);

// Sums `count` segments from `first` on through shared memory, or else returns false.
template <typename T>
__device__ __forceinline__ bool sum_staged(const Args<T>& args, int64_t first, int count) {
  // Lines lie end to end too.
  const auto row_of = [&](int64_t index) {
    const int64_t line = args.offsets.line_of(min(index, args.all_segments - 1));
    return line * args.rows +
           args.offsets.of_line(line).begin(index - line * args.offsets.segments);
  };
  const int64_t origin = row_of(first), elements = (row_of(first + count) - origin) * args.inner;
  if (elements > kMaxStagedBytes / int64_t{sizeof(T)}) return false;
  const int width = args.width.divisor();
  const Span<const T> span(args.source + origin * width, elements, kStagedAt);
  span.read();
  int* const starts = shared_at<int>(0);
#pragma unroll 4
  for (int s = threadIdx.x; s <= count; s += kThreads)
    starts[s] = (row_of(first + s) - origin) * width;
  await_staged();
  bool any_long = false;
#pragma unroll 1
  for (int s = threadIdx.x; s < count; s += kThreads)
    any_long |= starts[s + 1] - starts[s] > kMaxStagedRows * width;
  if (__syncthreads_or(any_long)) return false;

  T* const result = args.result + first * width;
#pragma unroll 1
  for (int i = threadIdx.x; i < count * width; i += kThreads) {
    const auto [s, column] = args.width.split(i);
    Wide<T> sum{};
    const T* const end = &span[starts[s + 1]];
#pragma unroll 1
    for (const T* term = &span[starts[s] + column]; term < end; term += width) sum += widen(*term);
    store(result + i, narrow<T>(sum));
  }
  return true;
}

// Shared memory holds the teams' sums, and then a flag for each team.
template <typename T, int V>
constexpr int kFlagsAt = Teams::kRoom<Values<Wide<T>, V>>;

// Sums one group of columns in a segment for each team.
template <typename T, int V, bool kPicked>
__device__ __forceinline__ void sum_by_teams(const Args<T>& args, uint32_t number) {
  using Sums = Values<Wide<T>, V>;
  const Teams &teams = args.teams, &block = args.whole_block;
  const auto [batch, group] = args.groups.split(number);
  const int64_t first = int64_t{batch} * teams.teams();
  const Teams::Seat seat = teams.seat();
  const int64_t column = (int64_t{group} * teams.lanes() + seat.lane) * V;
  const bool live = column < args.inner;

  const bool has_segment = seat.team < teams.teams() && first + seat.team < args.all_segments;
  const Segment own = has_segment ? segment_at(args, first + seat.team) : Segment{};
  const bool is_long = own.end - own.begin > kLongRowsPerMember * teams.members();
  Sums sums{};
  if (live && !is_long) {
    const Rows<V> rows{args.inner, seat.member, teams.members()};
    sums = rows.template of_source<kPicked>(args, own.line, column, own.begin, own.end);
  }
  sums = teams.sum(sums, seat);
  if (live && has_segment && !is_long && seat.member == 0) {
    store(args.result + (first + seat.team) * args.inner + column, pack<T>(sums));
  }

  bool* long_segments = shared_at<bool>(kFlagsAt<T, V>);
  if (seat.team < teams.teams() && seat.member == 0 && seat.lane == 0) {
    long_segments[seat.team] = is_long;
  }
  if (!__syncthreads_or(is_long)) return;

  const Teams::Seat helper = block.seat();
  const bool helps = live && helper.team == 0;
  for (int team = 0; team < teams.teams(); ++team) {
    if (!long_segments[team]) continue;
    sums = {};
    if (helps) {
      const Rows<V> rows{args.inner, helper.member, block.members()};
      sums = sum_share<kPicked>(args, segment_at(args, first + team), column, rows);
    }
    sums = block.sum(sums, helper);
    if (helps && helper.member == 0) {
      store(args.result + (first + team) * args.inner + column, pack<T>(sums));
    }
    __syncthreads();
  }
}

template <typename T, int V, bool kPicked>
__global__ void __launch_bounds__(kThreads, kPicked ? kBlocksAt128Registers : kBlocksAt80Registers)
    sum_segments(const __grid_constant__ Args<T> args) {
  if constexpr (kPicked || V == kPerVector<T>) {
    sum_by_teams<T, V, kPicked>(args, blockIdx.x);
  } else {
    const int segments = args.turns * args.teams.teams(),
              turns = args.turns * args.groups.divisor();
    const int64_t first = int64_t{blockIdx.x} * segments;
    const bool stages = args.turns > 0;
    if (stages && sum_staged(args, first, min(int64_t{segments}, args.all_segments - first)))
      return;
#pragma unroll 1
    for (int turn = 0; turn < max(turns, 1); ++turn) {
      if (turn > 0) __syncthreads();
      sum_by_teams<T, V, kPicked>(args, stages ? blockIdx.x * turns + turn : blockIdx.x);
    }
  }
}

template <typename T, int V, bool kPicked>
void enqueue_variant(const SegmentSumPlan& plan, const Offsets& offsets, const Picks& picks,
                     Queue& queue) {
  const int64_t lines = plan.batch * plan.outer, columns = plan.inner / V;
  const int64_t lanes = Teams::lanes_for(columns), groups = ceil_div(columns, lanes);
  const int64_t most = Teams::most_members(lanes);
  const int64_t members = std::clamp<int64_t>(plan.rows / plan.segments / kRowsPerMember, 1, most);

  // Chunks grow until they are few enough and their sums fit.
  const int64_t room = offsets.spare.bytes / (lines * plan.inner * sizeof(Wide<T>));
  int shift = std::countr_zero<uint64_t>(most * kRowsPerMember);
  while (plan.rows >> shift > std::min(room, kMaxChunks)) ++shift;
  // A block can take a line this short by itself.
  const bool chunked = plan.rows > kLongRowsPerMember * most;

  const Teams teams(lanes, floor_pow2(members));
  const int64_t batches = ceil_div(lines * plan.segments, teams.teams()),
                expected = teams.teams() * ceil_div(plan.rows, plan.segments) * plan.inner;
  const bool may_stage = !kPicked && V < kPerVector<T> && members == 1 &&
                         (batches + kMaxStagedSegments) * groups <= kMaxIndex;
  const int64_t turns =
      may_stage
          ? std::min({kMaxStagedBytes / (2 * std::max<int64_t>(expected, 1) * int64_t{sizeof(T)}),
                      kMaxStagedSegments / teams.teams(), ceil_div(batches, kFullGrid)})
          : 0;

  const Args<T> args{offsets,
                     plan.rows,
                     plan.inner,
                     lines * plan.segments,
                     teams,
                     Teams(lanes, most),
                     Divider(groups),
                     shift,
                     chunked ? plan.rows >> shift : 0,
                     static_cast<int>(turns),
                     Divider(turns ? plan.inner : 1),
                     static_cast<const T*>(plan.source),
                     picks,
                     static_cast<Wide<T>*>(offsets.spare.data),
                     static_cast<T*>(plan.result)};
  constexpr int kShared = kFlagsAt<T, V> + kThreads * sizeof(bool);
  if (args.chunks > 0) {
    queue.launch<sum_chunks<T, V, kPicked>>(
        "chunk sums", {lines * args.chunks * groups, args.whole_block.threads(), kShared}, args);
  }
  const Grid grid = turns ? Grid{ceil_div(batches, turns), kThreads,
                                 kStagedAt + Span<T>::room_for(kMaxStagedBytes / sizeof(T))}
                          : Grid{batches * groups, teams.threads(), kShared};
  queue.launch<sum_segments<T, V, kPicked>>("segment sums", grid, args);
}

}  // namespace

void enqueue(const SegmentSumPlan& plan, Queue& queue) {
  const Offsets offsets = enqueue_offsets(plan, plan.scratch, queue);
  visit_real(plan.dtype, [&]<typename T>(T) {
    const int64_t row_bytes = plan.inner * sizeof(T);
    const int word_bytes = widest_word(row_bytes, plan.source, plan.result);
    if (word_bytes == kVectorBytes && row_bytes >= kMinVectorRowBytes) {
      return enqueue_variant<T, kPerVector<T>, false>(plan, offsets, {}, queue);
    }
    if constexpr (kIsHalf<T>) {
      if (word_bytes >= 4) return enqueue_variant<T, 2, false>(plan, offsets, {}, queue);
    }
    enqueue_variant<T, 1, false>(plan, offsets, {}, queue);
  });
}

void enqueue_picked_sums(const SegmentSumPlan& plan, const Offsets& offsets, const Picks& picks,
                         Queue& queue) {
  visit_real(plan.dtype, [&]<typename T>(T) {
    const int width = picks.width.divisor();
    const int64_t run_bytes = (width == 1 ? plan.inner : width) * sizeof(T);
    widest_word(run_bytes, plan.source, plan.result, picks.weights) == kVectorBytes
        ? enqueue_variant<T, kPerVector<T>, true>(plan, offsets, picks, queue)
        : enqueue_variant<T, 1, true>(plan, offsets, picks, queue);
  });
}

}  // namespace jaxgrad::cuda
