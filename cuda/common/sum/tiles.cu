// Sums over arrays of any shape: short rows, odd rows, repeats of the last axis, three channels.
//
// A block visits tiles that all add to the same results. Each thread keeps the same positions in
// every tile and adds across the tiles in registers. What is left is one tile's worth of sums,
// whose summed axes are then added up in stages in shared memory. A rider is finished at every
// visit.
#include "cuda/common/sum/sum.cuh"
#include "cuda/common/tiling.cuh"

namespace jaxgrad::cuda {
namespace {

using Rider = Sum::Rider;

// The positions that a thread keeps: 16 registers of sums. Products of half types would then spill
// on sm_80.
template <typename T, bool kHasFactor>
constexpr int kPositions = kIsHalf<T> && kHasFactor ? 12 : kTileBytes / kThreads / sizeof(Wide<T>);

// A stage shortens an axis by at most this factor, so that a long one keeps many threads busy.
constexpr int kMaxStageTerms = 8;
// Every stage at least halves a tile.
constexpr int kMaxStages = 12;
static_assert(kPositions<float, false> * kThreads <= 1 << kMaxStages);

// Adds up (outer, from, inner) into (outer, to, inner).
struct Stage {
  Divider outputs_per_outer;  // to * inner, which is also the distance between an output's terms.
  int inputs_per_outer, outputs;
  // Where an even stride would put lanes in one bank, these bits of a term's place vary by lane.
  int swizzle;
};

struct Stages {
  int count = 0;
  Stage at[kMaxStages];

  // Outer axes go first: their terms are far apart, so lanes fall in different banks.
  explicit Stages(const Axes<2>& tile) {
    int64_t outer = 1;
    for (int i = tile.rank - 1; i >= 0; --i) {
      const int64_t inner = tile.at[i].stride[0];
      int64_t size = tile.at[i].size;
      while (tile.at[i].stride[1] == 0 && size > 1) {
        const int64_t shorter = ceil_div(size, kMaxStageTerms);
        const auto inputs = static_cast<uint32_t>(size * inner);
        const bool collides = std::has_single_bit(inputs) && inputs <= kWarp;
        at[count++] = {Divider(shorter * inner), static_cast<int>(inputs),
                       static_cast<int>(outer * shorter * inner),
                       collides ? static_cast<int>(inputs - shorter * inner) : 0};
        size = shorter;
      }
      outer *= size;
    }
  }
};

// Offsets into shared memory. The stages begin when the last tile is done with, and overlay it.
struct Rooms {
  int spans[5], stages[2], rider_stages[2];
  int64_t bytes;
};

template <typename T>
struct Args {
  Tiling<5> tiling;
  PairIndexer factors_of;
  Stages stages, rider_stages;
  Rooms rooms;
  const T *dense, *factor, *rider_factor;
  T *result, *rider_result;
  Wide<T>*result_parts, *rider_parts;
  Negate negate, rider_negate;
  Rider rider;
  bool rider_in_parts;
  int tile_size;
  int visits, visits_per_part;
  Divider parts;
  int64_t results;
  Wide<T> zero, divisor;
};

// Leaves the sums in one of the two buffers, and returns it.
template <typename W>
__device__ __forceinline__ W* add_in_stages(const Stages& stages, W* from, W* to) {
#pragma unroll 1
  for (int f = 0; f < stages.count; ++f) {
    const Stage& stage = stages.at[f];
    const int distance = stage.outputs_per_outer.divisor();
    for (int i = threadIdx.x; i < stage.outputs; i += kThreads) {
      const auto [outer, first] = stage.outputs_per_outer.split(i);
      const uint32_t start = outer * stage.inputs_per_outer, end = start + stage.inputs_per_outer;
      const uint32_t twist = start / kWarp * distance & stage.swizzle;
      W sum = from[(start + first) ^ twist];
#pragma unroll 1
      for (uint32_t j = start + first + distance; j < end; j += distance) sum += from[j ^ twist];
      to[i] = sum;
    }
    __syncthreads();
    W* const done = from;
    from = to;
    to = done;
  }
  return from;
}

// Adds up one tile's products for the rider, and writes them as its results or as a part of them.
template <typename T>
__device__ __forceinline__ void sum_rider(const Args<T>& args, const Tile<5>& tile,
                                          Wide<T>* products) {
  for (int i = tile.size[Sum::kDense] + threadIdx.x; i < args.tile_size; i += kThreads)
    products[i] = {};
  __syncthreads();
  const Wide<T>* totals =
      add_in_stages(args.rider_stages, products, shared_at<Wide<T>>(args.rooms.rider_stages[1]));
  const int64_t first = tile.begin[Sum::kRiderResult];
#pragma unroll 1
  for (int i = threadIdx.x; i < tile.size[Sum::kRiderResult]; i += kThreads) {
    Wide<T> sum{};  // As everywhere, a sum starts from +0.
    sum += totals[i];
    if (args.rider_in_parts) {
      store(args.rider_parts + first + i, sum);
    } else {
      store(args.rider_result + first + i, narrow<T>(sum));
    }
  }
}

// A summed rider has a kernel of its own, so that the others need not make room for its registers.
template <typename T, bool kHasFactor, bool kSumsRider>
__global__ void __launch_bounds__(kThreads,
                                  kSumsRider ? kBlocksAt128Registers : kBlocksAt80Registers)
    sum_tiles(const __grid_constant__ Args<T> args) {
  constexpr int P = kPositions<T, kHasFactor>;
  const Rooms& rooms = args.rooms;
  const int thread = threadIdx.x;
  const auto [group, part] = args.parts.split(blockIdx.x);
  const int first_visit = part * args.visits_per_part;
  const int visits = min(args.visits_per_part, args.visits - first_visit);

  [[maybe_unused]] PairIndexer::Pair factors_at[P];
  if constexpr (kHasFactor) args.factors_of.map(thread, factors_at);
  auto sums = Values<Wide<T>, P>::all(args.zero);
  int64_t first_result = 0;
  int result_count = 0;

#pragma unroll 1
  for (int visit = 0; visit < visits; ++visit) {
    const Tile<5> tile = args.tiling[group * args.visits + first_visit + visit];
    const auto span = [&](int array, auto* data) {
      return tile.span(array, data, rooms.spans[array]);
    };
    first_result = tile.begin[Sum::kResult];
    result_count = tile.size[Sum::kResult];
    const int size = tile.size[Sum::kDense];
    const auto dense = span(Sum::kDense, args.dense);
    dense.read();

    if constexpr (kHasFactor) {
      const auto factor = span(Sum::kFactor, args.factor);
      const auto rider_factor = span(Sum::kRiderFactor, args.rider_factor);
      const auto rider_result = span(Sum::kRiderResult, args.rider_result);
      Wide<T>* const rider_products = shared_at<Wide<T>>(rooms.rider_stages[0]);
      factor.read();
      if (args.rider != Rider::kNone) rider_factor.read();
      await_staged();
      const bool odd = (tile.begin[Sum::kDense] + thread) % 2;
#pragma unroll
      for (int p = 0; p < P; ++p) {
        const int i = thread + p * kThreads;
        if (i >= size) continue;
        const Wide<T> value = widen(dense[i]);
        sums.at[p] += product(value, widen(factor[factors_at[p].first()]), args.negate, odd);
        if (args.rider == Rider::kNone) continue;
        const Wide<T> other = widen(rider_factor[factors_at[p].second()]);
        const Wide<T> rider_product = product(value, other, args.rider_negate, odd);
        if (kSumsRider) {
          rider_products[i] = rider_product;
        } else {
          rider_result[i] = narrow<T>(rider_product);
        }
      }
      if constexpr (kSumsRider) {
        sum_rider(args, tile, rider_products);
      } else {
        __syncthreads();
        if (args.rider == Rider::kElementwise) rider_result.write();
      }
    } else {
      await_staged();
#pragma unroll
      for (int p = 0; p < P; ++p) {
        if (thread + p * kThreads < size) sums.at[p] += widen(dense[thread + p * kThreads]);
      }
      __syncthreads();
    }
  }

  Wide<T>* const buffers[] = {shared_at<Wide<T>>(rooms.stages[0]),
                              shared_at<Wide<T>>(rooms.stages[1])};
#pragma unroll
  for (int p = 0; p < P; ++p) {
    if (thread + p * kThreads < args.tile_size) buffers[0][thread + p * kThreads] = sums.at[p];
  }
  __syncthreads();
  const Wide<T>* totals = add_in_stages(args.stages, buffers[0], buffers[1]);

  if (args.parts.divisor() > 1) {
    Wide<T>* parts = args.result_parts + part * args.results + first_result;
    for (int i = thread; i < result_count; i += kThreads) store(parts + i, totals[i]);
    return;
  }
  const Span<T> result(args.result + first_result, result_count, rooms.spans[Sum::kResult]);
  for (int i = thread; i < result_count; i += kThreads) {
    result[i] = narrow<T>(divided(totals[i], args.divisor));
  }
  __syncthreads();
  result.write();
}

template <typename T>
Rooms rooms_for(const Sum& sum, const Cut<5>& cut) {
  Rooms rooms{};
  const auto span_bytes = [&](int array) { return Span<T>::room_for(cut.span(array)); };
  // The last stage leaves one buffer free, which also gets room for `spare_bytes`, and is returned.
  const auto place_stages = [&](SharedLayout& layout, int array, int (&buffers)[2],
                                int spare_bytes) {
    const Stages stages(cut.inner.select(Sum::kDense, array));
    const int64_t sizes[] = {cut.inner.size(), stages.count ? stages.at[0].outputs : 0};
    const int free = 1 - stages.count % 2;
    for (int i : {0, 1}) {
      buffers[i] = layout.reserve(
          std::max<int64_t>(sizes[i] * sizeof(Wide<T>), i == free ? spare_bytes : 0));
    }
    return buffers[free];
  };

  // A slow warp may still be writing the rider's result out, so nothing overlays that.
  SharedLayout visiting;
  if (sum.rider == Rider::kElementwise) {
    rooms.spans[Sum::kRiderResult] = visiting.reserve(span_bytes(Sum::kRiderResult));
  } else if (sum.rider == Rider::kSummed) {
    place_stages(visiting, Sum::kRiderResult, rooms.rider_stages, 0);
  }
  SharedLayout adding = visiting;
  rooms.spans[Sum::kResult] =
      place_stages(adding, Sum::kResult, rooms.stages, span_bytes(Sum::kResult));

  rooms.spans[Sum::kDense] = visiting.reserve(span_bytes(Sum::kDense));
  if (sum.has_factor) rooms.spans[Sum::kFactor] = visiting.reserve(span_bytes(Sum::kFactor));
  if (sum.rider != Rider::kNone) {
    rooms.spans[Sum::kRiderFactor] = visiting.reserve(span_bytes(Sum::kRiderFactor));
  }
  rooms.bytes = std::max(visiting.bytes(), adding.bytes());
  return rooms;
}

// Gives each of the tiles that add to the same results of the rider a part of its own.
Parts split_rider(const Sum& sum, Cut<5>& cut) {
  Parts parts{sum.scratch.data, 1, sum.axes.where_moving(Sum::kRiderResult).size(),
              sum.second.result};
  for (int i = 0; i < cut.outer.rank; ++i) {
    auto& axis = cut.outer.at[i];
    if (axis.stride[Sum::kRiderResult] != 0) continue;
    axis.stride[Sum::kRiderResult] = parts.count * parts.results;
    parts.count *= axis.size;
  }
  return parts;
}

template <typename T, bool kHasFactor, bool kSumsRider = false>
bool enqueue_variant(const Sum& sum, Queue& queue) {
  Cut<5> cut = cut_to_fit(sum.axes, kPositions<T, kHasFactor> * kThreads,
                          [&](const Cut<5>& cut) { return rooms_for<T>(sum, cut).bytes; });
  // The rider's parts come first in the scratch.
  const Parts rider = sum.rider == Rider::kSummed ? split_rider(sum, cut) : Parts{};
  const int64_t rider_bytes = rider.bytes<T>();
  if (rider_bytes > std::min(sum.scratch.bytes, sum.worthwhile_part_bytes<T>())) return false;
  void* const main_parts = offset_by(sum.scratch.data, rider_bytes);

  const int64_t groups = cut.outer.where_moving(Sum::kResult).size();
  const int64_t visits = cut.outer.size() / groups;
  const int64_t wanted =
      std::max(groups < kThinGrid ? kFullGrid / groups : 1, ceil_div(visits, kMaxSerialTerms));
  const int64_t visits_per_part =
      ceil_div(visits, sum.affordable_parts<T>(wanted, sum.scratch.bytes - rider_bytes));
  const int64_t parts = ceil_div(visits, visits_per_part);

  const Args<T> args{Tiling<5>(cut, Sum::kResult),
                     PairIndexer(cut.inner.select(Sum::kFactor, Sum::kRiderFactor)),
                     Stages(cut.inner.select(Sum::kDense, Sum::kResult)),
                     Stages(cut.inner.select(Sum::kDense, Sum::kRiderResult)),
                     rooms_for<T>(sum, cut),
                     static_cast<const T*>(sum.dense),
                     static_cast<const T*>(sum.main.factor),
                     static_cast<const T*>(sum.second.factor),
                     static_cast<T*>(sum.main.result),
                     static_cast<T*>(sum.second.result),
                     static_cast<Wide<T>*>(main_parts),
                     static_cast<Wide<T>*>(sum.scratch.data),
                     sum.main.negate,
                     sum.second.negate,
                     sum.rider,
                     rider.count > 1,
                     static_cast<int>(cut.inner.size()),
                     static_cast<int>(visits),
                     static_cast<int>(visits_per_part),
                     Divider(parts),
                     sum.results(),
                     filled_with<Wide<T>>(sum.zero()),
                     filled_with<Wide<T>>(sum.divisor)};
  queue.launch<sum_tiles<T, kHasFactor, kSumsRider>>(
      "staged sums", {groups * parts, kThreads, args.rooms.bytes}, args);
  enqueue_parts(sum.dtype, {main_parts, parts, args.results, args.result, sum.divisor}, rider,
                queue);
  return true;
}

}  // namespace

bool enqueue_tile_sum(const Sum& sum, Queue& queue) {
  if (!sum.has_factor) {
    return visit_real(sum.dtype,
                      [&]<typename T>(T) { return enqueue_variant<T, false>(sum, queue); });
  }
  return visit_inexact(sum.dtype, [&]<typename T>(T) {
    if (sum.rider == Rider::kSummed) return enqueue_variant<T, true, true>(sum, queue);
    return enqueue_variant<T, true>(sum, queue);
  });
}

}  // namespace jaxgrad::cuda
