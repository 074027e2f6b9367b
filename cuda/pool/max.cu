// Max pooling and its gradient. A thread works out one position's windows once, and makes several
// results there. The gradient is a gather: an element compares its own index with that of each
// window that holds it.
#include "cuda/pool/axis.cuh"

namespace jaxgrad::cuda {
namespace {

template <typename T>
using Index = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

// A thread's results: a vector of channels in two maps or, where channels are not whole vectors,
// one channel in more of them.
template <typename T, bool kVectors>
struct Share {
  static constexpr int kWidth = kVectors ? kPerVector<Index<T>> : 1,
                       kMaps = kVectors ? 2 : 2 * kPerVector<Index<T>>;
};

template <typename Plan>
struct Args : Plan {
  int threads, source_map, result_map;  // The last two count the elements of one example.
  Divider vectors, positions[3];
  PoolAxis along[3];
};

template <typename T, bool kVectors>
struct Place : Share<T, kVectors> {
  using Share<T, kVectors>::kWidth, Share<T, kVectors>::kMaps;
  int at[3];
  int maps;                    // Those that exist.
  int sources[kMaps], result;  // Offsets. A map that does not exist reads the last one again.

  template <typename Plan>
  __device__ Place(const Args<Plan>& args, int i) {
    const auto [position, vector] = args.vectors.split(i);
    const auto [row, w] = args.positions[2].split(position);
    const auto [slice, h] = args.positions[1].split(row);
    const auto [group, d] = args.positions[0].split(slice);
    at[0] = d, at[1] = h, at[2] = w;
    maps = static_cast<int>(args.batch) - group * kMaps;
    result = i * kWidth + group * (kMaps - 1) * args.result_map;
#pragma unroll
    for (int m = 0; m < kMaps; ++m)
      sources[m] = (group * kMaps + min(m, maps - 1)) * args.source_map + vector * kWidth;
  }

  template <typename U>
  __device__ __forceinline__ Values<Packed<U, kWidth>, kMaps> read(const void* array,
                                                                   int offset) const {
    Values<Packed<U, kWidth>, kMaps> held;
#pragma unroll
    for (int m = 0; m < kMaps; ++m)
      held.at[m] = load_packed<kWidth>(static_cast<const U*>(array) + (sources[m] + offset));
    return held;
  }

  template <typename U>
  __device__ __forceinline__ void write(void* array, int map,
                                        const Values<Wide<U>, kWidth> (&values)[kMaps]) const {
#pragma unroll
    for (int m = 0; m < kMaps; ++m) {
      if (m < maps) store(static_cast<U*>(array) + (result + m * map), pack<U>(values[m]));
    }
  }
};

template <typename T, bool kVectors, bool kIndices>
__global__ void __launch_bounds__(kThreads, kBlocksAt80Registers)
    max_pool(const __grid_constant__ Args<MaxPoolPlan> args) {
  using W = Wide<T>;
  constexpr int V = Share<T, kVectors>::kWidth, M = Share<T, kVectors>::kMaps;
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= args.threads) return;
  const Place<T, kVectors> place(args, i);

  // Padding counts only under XLA's rule, where it can take over from a NaN.
  int first[3], end[3], size[3], step[3];
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const DilatedWindows& axis = args.axes[a];
    size[a] = axis.size, step[a] = axis.dilation;
    const Bounds<int> held = args.along[a].terms(place.at[a]);
    const int start = place.at[a] * static_cast<int>(axis.stride) - static_cast<int>(axis.pad_low);
    first[a] = held.begin, end[a] = held.end;
    if (kIndices && args.as_xla && !axis.adaptive()) {
      first[a] = start, end[a] = start + static_cast<int>(axis.window);
    } else if (step[a] > 1 && start < 0) {
      first[a] = (start % step[a] + step[a]) % step[a];
    }
  }
  const auto is_inside = [&](int a, int k) {
    return static_cast<uint32_t>(k) < static_cast<uint32_t>(size[a]);
  };
  const auto index_of = [&](int d, int h, int w) {
    return is_inside(0, d) && is_inside(1, h) && is_inside(2, w) ? (d * size[1] + h) * size[2] + w
                                                                 : -1;
  };

  const bool is_empty = first[0] >= end[0] || first[1] >= end[1] || first[2] >= end[2];
  const int first_index = is_empty ? -1 : index_of(first[0], first[1], first[2]);
  Values<W, V> maxima[M], chosen[M];
  Values<Index<T>, V> indices[M];
#pragma unroll
  for (int m = 0; m < M; ++m) {
    maxima[m] = chosen[m] = Values<W, V>::all(Max::kIdentity);
    indices[m] = Values<Index<T>, V>::all(first_index);
  }
  const auto visit = [&](int index, auto term) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        const W x = term(m).at[v];
        W &maximum = maxima[m].at[v], &own = chosen[m].at[v];
        const bool leads = x > maximum || x != x;
        if (leads) maximum = x;
        if (kIndices && (args.as_xla ? !(own >= x) : leads)) own = x, indices[m].at[v] = index;
      }
    }
  };
#pragma unroll 1
  for (int d = first[0]; d < end[0]; d += step[0]) {
#pragma unroll 1
    for (int h = first[1]; h < end[1]; h += step[1]) {
#pragma unroll 1
      for (int w = first[2]; w < end[2]; w += step[2]) {
        const int index = kIndices ? index_of(d, h, w) : (d * size[1] + h) * size[2] + w;
        if (kIndices && index < 0) {
          visit(index, [](int) { return Values<W, V>::all(Max::kIdentity); });
        } else {
          const auto held =
              place.template read<T>(args.source, index * static_cast<int>(args.channels));
          visit(index, [&](int m) { return unpack<T, V>(held.at[m]); });
        }
      }
    }
  }
  place.template write<T>(args.result, args.result_map, maxima);
  if (kIndices) place.template write<Index<T>>(args.indices, args.result_map, indices);
}

template <typename T, bool kVectors>
__global__ void __launch_bounds__(kThreads, kBlocksAt80Registers)
    max_pool_grad(const __grid_constant__ Args<MaxPoolGradPlan> args) {
  constexpr int V = Share<T, kVectors>::kWidth, M = Share<T, kVectors>::kMaps;
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= args.threads) return;
  const Place<T, kVectors> place(args, i);
  const PoolAxis* const along = args.along;
  const Bounds<int> planes = along[0].terms(place.at[0]), rows = along[1].terms(place.at[1]),
                    columns = along[2].terms(place.at[2]);
  const int own =
      (place.at[0] * along[1].result_size + place.at[1]) * along[2].result_size + place.at[2];

  Values<Wide<T>, V> sums[M] = {};
#pragma unroll 1
  for (int d = planes.begin; d < planes.end; ++d) {
#pragma unroll 1
    for (int h = rows.begin; h < rows.end; ++h) {
#pragma unroll 1
      for (int w = columns.begin; w < columns.end; ++w) {
        const int window = ((d * along[1].source_size + h) * along[2].source_size + w) *
                           static_cast<int>(args.channels);
        const auto indices = place.template read<Index<T>>(args.indices, window);
        const auto terms = place.template read<T>(args.source, window);
#pragma unroll
        for (int m = 0; m < M; ++m) {
#pragma unroll
          for (int v = 0; v < V; ++v) {
            if (unpack<Index<T>, V>(indices.at[m]).at[v] == own)
              sums[m].at[v] += unpack<T, V>(terms.at[m]).at[v];
          }
        }
      }
    }
  }
  place.template write<T>(args.result, args.result_map, sums);
}

// Calls `launch(T{}, whether it is in vectors, grid, args)`.
template <typename Plan, typename Launch>
void enqueue_with(const Plan& plan, bool forward, Launch launch) {
  Args<Plan> args{plan, 0, 0, 0, {}, {}, {}};
  int64_t sources = plan.channels, results = plan.channels;
  for (int a = 0; a < 3; ++a) {
    if (!fits_32_bits(plan.axes[a])) throw std::length_error("on a GPU, a pooled axis is too long");
    args.along[a] = pooled(plan.axes[a], forward, false);
    args.positions[a] = Divider(args.along[a].result_size);
    sources *= args.along[a].source_size, results *= args.along[a].result_size;
  }
  if (plan.batch * std::max(sources, results) > kMaxIndex - kThreads)
    throw std::length_error("on a GPU, max pooling takes under 2^31 elements");
  args.source_map = sources, args.result_map = results;

  visit_real(plan.dtype, [&]<typename T>(T) {
    const auto in = [&]<bool kVectors>(std::bool_constant<kVectors> vectors) {
      using S = Share<T, kVectors>;
      args.vectors = Divider(plan.channels / S::kWidth);
      args.threads = ceil_div(plan.batch, S::kMaps) * (results / S::kWidth);
      // Smaller blocks spread a few results over more SMs.
      const int threads = args.threads < kThinGrid * kThreads ? kWarp : kThreads;
      launch(T{}, vectors, Grid{ceil_div(args.threads, threads), threads}, args);
    };
    const int64_t row_bytes = plan.channels * sizeof(Index<T>);
    widest_word(row_bytes, plan.source, plan.result, plan.indices) == kVectorBytes
        ? in(std::true_type{})
        : in(std::false_type{});
  });
}

}  // namespace

void enqueue(const MaxPoolPlan& plan, Queue& queue) {
  if (enqueue_pool_slides(plan, queue)) return;
  enqueue_with(
      plan, true,
      [&]<typename T, bool kVectors>(T, std::bool_constant<kVectors>, Grid grid, const auto& args) {
        plan.indices ? queue.launch<max_pool<T, kVectors, true>>("window maxima", grid, args)
                     : queue.launch<max_pool<T, kVectors, false>>("window maxima", grid, args);
      });
}

void enqueue(const MaxPoolGradPlan& plan, Queue& queue) {
  if (enqueue_pool_slides(plan, queue)) return;
  enqueue_with(
      plan, false,
      [&]<typename T, bool kVectors>(T, std::bool_constant<kVectors>, Grid grid, const auto& args) {
        queue.launch<max_pool_grad<T, kVectors>>("compared indices", grid, args);
      });
}

}  // namespace jaxgrad::cuda
