// Pooling and its gradient for windows of two or three rows, straight from global memory to
// registers. A thread makes a strip of results down one column. It first adds up each row that the
// strip needs, over the planes and the columns of its windows, and then combines neighbouring rows.
// So a row is read once for all the windows that share it, with no shared memory and no barrier.
#include "cuda/pool/axis.cuh"

namespace jaxgrad::cuda {
namespace {

// What a thread has at each position: V channels or, where there is one channel, a pair of columns.
// A pair lies in the larger array, beside one column of the smaller.
enum class Unit { kChannels, kPair };

template <typename T>
struct Args {
  PoolAxis planes, rows, columns;
  int channels, threads, used_lanes;
  Divider vectors, across, strips, depth;  // A thread's place, innermost first.
  int row_pad, column_pad;
  bool tall, wide;  // Whether windows are three rows tall, and three columns wide.
  float scale;
  const T* source;
  T* result;
};

// The windows down a strip. Enough to repay finding the strip, and few enough for the registers.
template <int V>
constexpr int kWindows = V > 2 ? 4 : 16 / V;

struct Strip {
  bool live;
  int example, plane, number, column, channel;

  // Lanes past `used_lanes` repeat their warp's last strip, and write nothing.
  template <typename T>
  __device__ Strip(const Args<T>& args, int width) {
    const int lane = threadIdx.x % kWarp,
              warp = blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp;
    const int i = warp * args.used_lanes + min(lane, args.used_lanes - 1);
    live = lane < args.used_lanes && i < args.threads;
    const auto [position, vector] = args.vectors.split(min(i, args.threads - 1));
    const auto [line, across] = args.across.split(position);
    const auto [map, strip] = args.strips.split(line);
    const auto [outer, depth] = args.depth.split(map);
    example = outer, plane = depth, number = strip, column = across, channel = vector * width;
  }
};

// Adds N rows from `first` on, as far as they exist, at each plane and column of the source that
// is given. `add(sum, terms, column)` takes V elements, and its `kThird` is the row that only
// windows of three need.
template <int V, int N, typename T, typename Sum, typename Add>
__device__ __forceinline__ void add_rows(const Args<T>& args, const Strip& strip, int first,
                                         Bounds<int> columns, Sum (&sums)[N], Add add) {
  const int height = args.rows.source_size, row = args.columns.source_size * args.channels;
  // A row that does not exist reads one that does, and is cleared afterwards.
  const int last = height - 1, begin = max(first + (Add::kThird == 0 && !args.tall), 0),
            end = min(first + N - (Add::kThird != 0 && !args.tall), height);
  uint32_t offsets[N];
#pragma unroll
  for (int i = 0; i < N; ++i) offsets[i] = min(max(min(first + i, end - 1), begin), last) * row;
  const Bounds<int> planes = args.planes.terms(strip.plane);
#pragma unroll 1
  for (int d = planes.begin; d < planes.end; ++d) {
    const int start = (strip.example * args.planes.source_size + d) * height * row + strip.channel;
#pragma unroll 1
    for (int w = columns.begin; w < columns.end; ++w) {
      const uint32_t column = start + w * args.channels;
      Packed<T, V> held[N];
#pragma unroll
      for (int i = 0; i < N; ++i) held[i] = load_packed<V>(args.source + (column + offsets[i]));
#pragma unroll
      for (int i = 0; i < N; ++i) add(sums[i], unpack<T, V>(held[i]), w);
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (static_cast<uint32_t>(first + i) >= static_cast<uint32_t>(height)) sums[i] = {};
  }
}

template <int kRow>
struct AddAll {
  static constexpr int kThird = kRow;
  template <typename Sum>
  __device__ void operator()(Sum& sum, const Sum& terms, int) const {
    sum += terms;
  }
};

// The term of a window goes to those of a pair of columns that it holds.
struct AddToHeld {
  static constexpr int kThird = 0;
  Bounds<int> first, second;
  __device__ void operator()(Values<float, 2>& sum, const Values<float, 1>& term, int w) const {
    if (w < first.end) sum.at[0] += term.at[0];
    if (w >= second.begin) sum.at[1] += term.at[0];
  }
};

// The results down a strip, from row `first` on.
template <typename T>
class Writer {
 public:
  __device__ Writer(const Args<T>& args, const Strip& strip, int first, int column)
      : first_(first),
        height_(strip.live && column < args.columns.result_size ? args.rows.result_size : 0),
        row_(args.columns.result_size * args.channels),
        scale_(args.scale),
        result_(args.result) {
    const int line =
        (strip.example * args.planes.result_size + strip.plane) * args.rows.result_size;
    start_ = line * row_ + column * args.channels + strip.channel;
  }

  template <int V>
  __device__ __forceinline__ void put(int i, const Values<float, V>& sum) const {
    const uint32_t row = first_ + i;
    const Packed<T, V> means = pack<T>(sum * scale_);
    if (row < height_) store(result_ + (start_ + row * row_), means);
  }

 private:
  int first_;
  uint32_t height_, row_, start_;
  float scale_;
  T* result_;
};

// Pooling at a stride of one or two rows, and the gradient at a stride of one.
template <typename T, int V, int kStride, Unit kUnit>
__global__ void __launch_bounds__(kThreads, kBlocksAt128Registers)
    shrink_strips(const __grid_constant__ Args<T> args) {
  constexpr int R = kWindows<V>, N = (R - 1) * kStride + 3;
  constexpr bool kPairs = kUnit == Unit::kPair;
  const Strip strip(args, kPairs ? 1 : V);
  const Bounds<int> columns = kPairs ? Bounds<int>{2 * strip.column, 2 * strip.column + 1}
                                     : args.columns.terms(strip.column);
  Values<float, V> rows[N] = {};
  add_rows<V>(args, strip, strip.number * (R * kStride) - args.row_pad, columns, rows,
              AddAll<N - 1>{});
  const Writer<T> writer(args, strip, strip.number * R, strip.column);
#pragma unroll
  for (int r = 0; r < R; ++r) {
    Values<float, V> sum = rows[r * kStride];
    sum += rows[r * kStride + 1];
    if (args.tall) sum += rows[r * kStride + 2];
    if constexpr (kPairs) {
      // A third column is a neighbouring lane's, since a warp then has whole rows.
      const int side = args.column_pad ? -1 : 1;
      const float theirs =
          __shfl_sync(~0u, args.column_pad ? sum.at[1] : sum.at[0], threadIdx.x + side);
      const bool has_third = args.wide && static_cast<uint32_t>(strip.column + side) <
                                              static_cast<uint32_t>(args.across.divisor());
      writer.put(r, Values<float, 1>{sum.at[0] + sum.at[1] + (has_third ? theirs : 0)});
    } else {
      writer.put(r, sum);
    }
  }
}

// The gradient at a stride of two rows. The first row of a window is the third of the one before.
template <typename T, int V, Unit kUnit>
__global__ void __launch_bounds__(kThreads, kBlocksAt128Registers)
    grow_strips(const __grid_constant__ Args<T> args) {
  constexpr int R = kWindows<V>;
  const Strip strip(args, kUnit == Unit::kPair ? 1 : V);
  const int column = kUnit == Unit::kPair ? 2 * strip.column : strip.column;
  Values<float, V> windows[R + 1] = {};
  if constexpr (kUnit == Unit::kPair) {
    const AddToHeld add{args.columns.terms(column), args.columns.terms(column + 1)};
    add_rows<1>(args, strip, strip.number * R - 1, {add.first.begin, add.second.end}, windows, add);
  } else {
    add_rows<V>(args, strip, strip.number * R - 1, args.columns.terms(column), windows,
                AddAll<0>{});
  }
  const Writer<T> writer(args, strip, 2 * R * strip.number - args.row_pad, column);
#pragma unroll
  for (int r = 0; r < R; ++r) {
    Values<float, V> shared = windows[r + 1];
    if (args.tall) shared += windows[r];
    writer.put(2 * r, shared);
    writer.put(2 * r + 1, windows[r + 1]);
  }
}

bool is_small(const Windows& axis) {
  return (axis.window == 3 && axis.stride <= 2) || (axis.window == 2 && axis.stride == 2);
}

template <typename T>
bool enqueue_typed(const Gather& gather, double divisor, Queue& queue) {
  const auto& [planes, rows, columns] = gather.axes;
  const bool grows = !gather.forward && rows.stride == 2;
  const int64_t pairs = columns.size / 2;
  const bool wide = columns.window == 3, shuffles = gather.forward && wide;
  const bool in_pairs =
      gather.channels == 1 && rows.stride == 2 && columns.stride == 2 && is_small(columns) &&
      columns.size % 2 == 0 &&
      (grows || (columns.pad_low <= wide && columns.count <= pairs && (!wide || pairs <= kWarp))) &&
      widest_word(0, grows ? gather.result : gather.source) >= 2 * int{sizeof(T)};
  const bool in_vectors =
      widest_word(gather.channels * sizeof(T), gather.source, gather.result) == kVectorBytes;
  // Single elements at a stride would use only part of each sector that they ask for.
  if (!in_pairs && !in_vectors && (rows.stride != 1 || columns.stride != 1)) return false;

  const auto launch = [&]<auto kKernel, int V>(const char* name) {
    const int64_t windows = grows ? ceil_div(rows.size + rows.pad_low, 2) : gather.result_size(1);
    const int64_t vectors = in_pairs ? 1 : gather.channels / V,
                  across = in_pairs ? pairs : gather.result_size(2);
    const int64_t strips = ceil_div(windows, kWindows<V>);
    const int64_t threads = gather.batch * gather.result_size(0) * strips * across * vectors;
    const int64_t used_lanes = in_pairs && shuffles ? kWarp / pairs * pairs : kWarp;
    const Args<T> args{pooled(planes, gather.forward, false),
                       pooled(rows, gather.forward, false),
                       pooled(columns, gather.forward, false),
                       static_cast<int>(gather.channels),
                       static_cast<int>(threads),
                       static_cast<int>(used_lanes),
                       Divider(vectors),
                       Divider(across),
                       Divider(strips),
                       Divider(gather.result_size(0)),
                       static_cast<int>(gather.forward || grows ? rows.pad_low : 2 - rows.pad_low),
                       static_cast<int>(columns.pad_low),
                       rows.window == 3,
                       wide,
                       static_cast<float>(1 / divisor),
                       static_cast<const T*>(gather.source),
                       static_cast<T*>(gather.result)};
    // Smaller blocks spread a few strips over more SMs.
    const int warps = threads < kThinGrid * kThreads ? 2 : kThreads / kWarp;
    queue.launch<kKernel>(name, {ceil_div(threads, used_lanes * warps), warps * kWarp}, args);
    return true;
  };
  constexpr int V = kPerVector<T>;
  constexpr Unit kChannels = Unit::kChannels, kPair = Unit::kPair;
  if (grows) {
    return in_pairs ? launch.template operator()<grow_strips<T, 2, kPair>, 2>("growing strips")
                    : launch.template operator()<grow_strips<T, V, kChannels>, V>("growing strips");
  }
  const char* const name = "shrinking strips";
  if (in_pairs) return launch.template operator()<shrink_strips<T, 2, 2, kPair>, 2>(name);
  if (!in_vectors) return launch.template operator()<shrink_strips<T, 1, 1, kChannels>, 1>(name);
  return rows.stride == 1 ? launch.template operator()<shrink_strips<T, V, 1, kChannels>, V>(name)
                          : launch.template operator()<shrink_strips<T, V, 2, kChannels>, V>(name);
}

}  // namespace

bool enqueue_pool_strips(const Gather& gather, Queue& queue) {
  // More planes and columns than this for each result are better added in passes of their own.
  constexpr int64_t kMaxTerms = 9;
  const Windows& rows = gather.axes[1];
  const double divisor = gather.common_divisor();
  double elements = gather.batch * gather.channels;
  for (const Windows& axis : gather.axes) {
    if (!fits_32_bits(axis)) return false;
    // With the overhang of a strip, offsets must fit in an int32.
    elements *= std::max(axis.size, axis.count) + (&axis == &rows ? 32 : 0);
  }
  if (!is_small(rows) || rows.pad_low >= rows.window || divisor == 0 || elements > kMaxIndex ||
      gather.max_terms(0) * gather.max_terms(2) > kMaxTerms)
    return false;
  return visit_real(gather.dtype, [&]<typename T>(T) {
    if constexpr (std::is_same_v<T, double>) {
      return false;
    } else {
      return enqueue_typed<T>(gather, divisor, queue);
    }
  });
}

}  // namespace jaxgrad::cuda
