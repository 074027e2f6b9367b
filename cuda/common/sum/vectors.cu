// Sums over arrays whose innermost axis is whole vectors, straight from global memory to registers.
//
// One kernel serves every regime, through the shape of its teams:
//
//   column sums, few rows    32 lanes x 1 member     a thread for each vector of results
//   column sums, many rows   32 lanes x 8 members    a tile of the array for each block
//   narrow columns           2 lanes x 128 members   a warp reads several rows at once
//   row sums                 1 lane x 8 to 256       the vector is added up at the end
//
// With few results, each sum is also split into parts, one for each of several blocks. Row sums can
// ride along with column sums: the lanes exchange what they have of each row.
#include "cuda/common/sum/sum.cuh"
#include "cuda/common/sweep.cuh"
#include "cuda/common/team.cuh"

namespace jaxgrad::cuda {
namespace {

using Rider = Sum::Rider;

// Neighbouring threads read at least this many consecutive vectors, a 128-byte line, if they can.
constexpr int64_t kLineVectors = 8;
// Vectors that a thread should add before it joins its team: 16 elements or more. With row sums
// to exchange as well, it should add twice as many.
constexpr int64_t kMinSerialTerms = 4;
// A sum of fewer vectors than this, in runs shorter than half a line, is mostly bookkeeping here.
constexpr int64_t kShortSum = 16;

// The arrays whose offsets the kernel computes, of which each variant needs the first few.
enum Array { kDense, kFactor, kRiderFactor, kRiderResult };

template <bool kHasFactor, Rider kRider>
constexpr int kArrays = !kHasFactor ? 1 : 2 + static_cast<int>(kRider);

struct Geometry {
  Teams teams;
  bool sums_rows;     // The innermost axis is summed.
  int columns;        // The vectors in the innermost axis if it is kept, or else 1.
  Divider groups;     // The teams that lie across those columns.
  int outer_results;  // The size of the other kept axes.
  int terms, terms_per_part, parts;
  Divider blocks_per_part;
};

template <typename T, int N>
struct Args : Geometry {
  Indexer<uint32_t, N> kept, summed;
  const uint4* dense;
  Factor<T> factor, rider_factor;
  Negate negate, rider_negate;
  T *result, *rider_result;
  Wide<T>*result_parts, *rider_parts;
  int64_t results, rider_results;
  Wide<T> zero, divisor;
};

template <typename W, int V>
__device__ __forceinline__ W total(Values<W, V> values) {
#pragma unroll
  for (int half = V / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) values.at[i] += values.at[i + half];
  }
  return values.at[0];
}

// Writes results `first` to `first` + V, or their part of the sum.
template <typename T, int N, int V>
__device__ __forceinline__ void write_results(const Args<T, N>& args, int part, int64_t first,
                                              Values<Wide<T>, V> sums) {
  if (args.parts > 1) return store(args.result_parts + part * args.results + first, sums);
#pragma unroll
  for (Wide<T>& sum : sums.at) sum = divided(sum, args.divisor);
  store(args.result + first, pack<T>(sums));
}

template <typename T, bool kHasFactor, Rider kRider>
__global__ void __launch_bounds__(kThreads, kBlocksAt128Registers)
    sum_vectors(const __grid_constant__ Args<T, kArrays<kHasFactor, kRider>> args) {
  constexpr int N = kArrays<kHasFactor, kRider>, V = kPerVector<T>;
  // Terms in flight: four vectors or more from memory, without the registers halving occupancy.
  constexpr int U = kRider == Rider::kElementwise ? 2 : 4;
  using Sums = Values<Wide<T>, V>;

  const Teams& teams = args.teams;
  const Teams::Seat seat = teams.seat();
  const auto [part, block] = args.blocks_per_part.split(blockIdx.x);
  const auto [outer, group] = args.groups.split(block * teams.teams() + seat.team);
  const int column = group * teams.lanes() + seat.lane;
  const bool team_live = seat.team < teams.teams() && outer < args.outer_results;
  const bool live = team_live && column < args.columns;
  const uint32_t kept = static_cast<uint32_t>(outer) * args.columns + column;
  // A lane past the last column follows lane 0, for it may have a row sum to write.
  uint32_t base[1][N];
  args.kept.map(live ? kept : kept - seat.lane, 0, base);

  // A member's terms are interleaved with the others', unless it is to write U row sums together.
  const int lead = kRider == Rider::kSummed ? seat.member * U : seat.member;
  const int spacing = kRider == Rider::kSummed ? 1 : teams.members();
  const uint32_t begin = part * args.terms_per_part;
  const uint32_t end = min(begin + args.terms_per_part, static_cast<uint32_t>(args.terms));

  Sums sums = Sums::all(args.zero);
#pragma unroll 1
  for (uint32_t round = begin; round < end; round += U * teams.members()) {
    uint32_t at[U][N];
    args.summed.map(round + lead, spacing, at);
    const auto within = [&](int u) { return round + lead + u * spacing < end; };

    uint4 dense[U] = {};
    [[maybe_unused]] uint4 factor[U] = {}, rider_factor[U] = {};
#pragma unroll
    for (int u = 0; u < U; ++u) {
#pragma unroll
      for (int k = 0; k < N; ++k) at[u][k] += base[0][k];
      if (!live || !within(u)) continue;
      dense[u] = load(args.dense + at[u][kDense]);
      if constexpr (kHasFactor) factor[u] = args.factor.fetch(at[u][kFactor]);
      if constexpr (kRider != Rider::kNone) {
        rider_factor[u] = args.rider_factor.fetch(at[u][kRiderFactor]);
      }
    }

    [[maybe_unused]] Values<Wide<T>, U> row_sums{};
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (!live || !within(u)) continue;
      const Sums values = unpack<T, V>(dense[u]);
      if constexpr (kHasFactor) {
        sums += product(values, args.factor.spread(factor[u]), args.negate);
      } else {
        sums += values;
      }
      if constexpr (kRider != Rider::kNone) {
        const Sums products =
            product(values, args.rider_factor.spread(rider_factor[u]), args.rider_negate);
        if constexpr (kRider == Rider::kElementwise) {
          store(reinterpret_cast<uint4*>(args.rider_result) + at[u][kDense], pack<T>(products));
        } else {
          row_sums.at[u] += total(products);
        }
      }
    }

    if constexpr (kRider == Rider::kSummed) {
#pragma unroll 1
      for (int mask = teams.lanes() / 2; mask > 0; mask /= 2) row_sums += exchange(row_sums, mask);
      // Every lane now has every row sum, and lane u writes the uth.
      Wide<T> row_sum{};
      uint32_t row = 0;
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (seat.lane != u) continue;
        row_sum = row_sums.at[u];
        row = at[u][kRiderResult];
      }
      if (!team_live || seat.lane >= U || !within(seat.lane)) continue;
      if (args.groups.divisor() == 1) {
        store(args.rider_result + row, narrow<T>(row_sum));
      } else {
        store(args.rider_parts + group * args.rider_results + row, row_sum);
      }
    }
  }

  const bool writes = live && seat.member == 0;
  if (args.sums_rows) {
    const Values<Wide<T>, 1> sum{teams.sum(total(sums), seat)};
    if (writes) write_results(args, part, kept, sum);
  } else {
    sums = teams.sum(sums, seat);
    if (writes) write_results(args, part, int64_t{kept} * V, sums);
  }
}

// `axes` count vectors. `affordable(n)` is how many of n parts there is room for.
template <typename Affordable>
Geometry choose_geometry(const Axes<5>& axes, Rider rider, Affordable affordable) {
  const bool sums_rows = !axes.moves_innermost(Sum::kResult);
  const int64_t columns = sums_rows ? 1 : axes.at[0].size;
  const int64_t outer_results = axes.where_moving(Sum::kResult).size() / columns;
  const int64_t terms = axes.where_still(Sum::kResult).size();
  // Row sums are exchanged among a team's lanes, which must then tile a warp.
  const int64_t lanes = rider == Rider::kSummed ? std::min<int64_t>(ceil_pow2(columns), kWarp)
                                                : Teams::lanes_for(columns);
  const int64_t groups = ceil_div(columns, lanes), team_count = outer_results * groups;

  // The threads that share each sum: enough to fill the GPU, if that leaves each some work.
  const int64_t to_fill = ceil_div(kFullGrid * kThreads, team_count * lanes);
  const int64_t to_bound = ceil_div(terms, kMaxSerialTerms);
  const int64_t least_terms = (rider == Rider::kSummed ? 2 : 1) * kMinSerialTerms;
  const int64_t sharers = std::max(std::min(to_fill, terms / least_terms), to_bound);

  const bool next_is_summed = axes.rank > 1 && axes.at[1].stride[Sum::kResult] == 0;
  const int64_t run = sums_rows ? axes.at[0].size : next_is_summed ? axes.at[1].size : 1;
  const int64_t to_coalesce = std::min(ceil_pow2(ceil_div(kLineVectors, lanes)), floor_pow2(run));
  const int64_t members =
      std::min(std::max({floor_pow2(sharers), ceil_pow2(to_bound), to_coalesce}),
               Teams::most_members(lanes));
  const Teams teams(lanes, members);

  // A second launch costs more than a GPU that is only partly full.
  const int64_t blocks = ceil_div(team_count, teams.teams());
  const int64_t wanted =
      std::max(ceil_div(to_bound, members), blocks < kThinGrid ? sharers / members : 1);
  const int64_t terms_per_part =
      std::min(round_up(ceil_div(terms, affordable(wanted)), members * kMinSerialTerms), terms);
  return {teams,
          sums_rows,
          static_cast<int>(columns),
          Divider(groups),
          static_cast<int>(outer_results),
          static_cast<int>(terms),
          static_cast<int>(terms_per_part),
          static_cast<int>(ceil_div(terms, terms_per_part)),
          Divider(blocks)};
}

template <int N>
Indexer<uint32_t, N> indexer_for(const Axes<5>& axes) {
  Axes<N> needed;
  for (const auto& axis :
       axes.select(Sum::kDense, Sum::kFactor, Sum::kRiderFactor, Sum::kRiderResult)) {
    typename Axes<N>::Axis first{axis.size, {}};
    std::copy_n(axis.stride, N, first.stride);
    needed.add(first);
  }
  return Indexer<uint32_t, N>(needed);
}

template <typename T, bool kHasFactor, Rider kRider>
bool enqueue_variant(const Sum& sum, Queue& queue) {
  if (!fits_vectors(sum.axes, sizeof(T), sum.dense, sum.main.factor, sum.main.result,
                    sum.second.factor, sum.second.result)) {
    return false;
  }
  const Axes<5> axes = sum.axes.in_units_of(kPerVector<T>);
  const Axes<5> summed = axes.where_still(Sum::kResult);
  const int64_t run = axes.at[0].size;
  if (run < kLineVectors / 2 && summed.size() < kShortSum) return false;

  // A row's sum has a part for each team across it. Those come first in the scratch.
  Parts rows;
  if (kRider == Rider::kSummed) {
    if (!axes.moves_innermost(Sum::kResult) || axes.moves_innermost(Sum::kRiderResult) ||
        axes.where_still(Sum::kRiderResult).rank > 1 || run <= kLineVectors / 2) {
      return false;
    }
    rows = {sum.scratch.data, ceil_div(run, kWarp), axes.size() / run, sum.second.result};
  }
  const int64_t rows_bytes = rows.bytes<T>();
  if (rows_bytes > sum.scratch.bytes) return false;
  const Geometry geometry = choose_geometry(axes, kRider, [&](int64_t parts) {
    return sum.affordable_parts<T>(parts, sum.scratch.bytes - rows_bytes);
  });
  void* const parts = offset_by(sum.scratch.data, rows_bytes);

  constexpr int N = kArrays<kHasFactor, kRider>;
  const Args<T, N> args{
      geometry,
      indexer_for<N>(axes.where_moving(Sum::kResult)),
      indexer_for<N>(summed),
      static_cast<const uint4*>(sum.dense),
      {static_cast<const T*>(sum.main.factor), axes.moves_innermost(Sum::kFactor)},
      {static_cast<const T*>(sum.second.factor), axes.moves_innermost(Sum::kRiderFactor)},
      sum.main.negate,
      sum.second.negate,
      static_cast<T*>(sum.main.result),
      static_cast<T*>(sum.second.result),
      static_cast<Wide<T>*>(parts),
      static_cast<Wide<T>*>(sum.scratch.data),
      sum.results(),
      rows.results,
      filled_with<Wide<T>>(sum.zero()),
      filled_with<Wide<T>>(sum.divisor)};
  const char* name = kRider == Rider::kSummed         ? "row and column sums"
                     : kHasFactor && sum.terms() == 1 ? "vector products"
                     : geometry.sums_rows             ? "row sums"
                                                      : "column sums";
  const Grid grid{int64_t{geometry.parts} * geometry.blocks_per_part.divisor(),
                  geometry.teams.threads(), Teams::kRoom<Values<Wide<T>, kPerVector<T>>>};
  queue.launch<sum_vectors<T, kHasFactor, kRider>>(name, grid, args);
  enqueue_parts(sum.dtype, {parts, geometry.parts, args.results, args.result, sum.divisor}, rows,
                queue);
  return true;
}

}  // namespace

bool enqueue_vector_sum(const Sum& sum, Queue& queue) {
  if (!sum.has_factor) {
    return visit_real(sum.dtype, [&]<typename T>(T) {
      return enqueue_variant<T, false, Rider::kNone>(sum, queue);
    });
  }
  return visit_inexact(sum.dtype, [&]<typename T>(T) {
    if (sum.rider == Rider::kNone) return enqueue_variant<T, true, Rider::kNone>(sum, queue);
    if (sum.rider == Rider::kSummed) return enqueue_variant<T, true, Rider::kSummed>(sum, queue);
    return enqueue_variant<T, true, Rider::kElementwise>(sum, queue);
  });
}

}  // namespace jaxgrad::cuda
