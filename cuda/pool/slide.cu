// Pooling at stride 1, by a pass along each axis of a tile. The windows of a strip of results share
// a core, and each is that, a suffix of what lies before it and a prefix of what lies after.
// Nothing is subtracted, so a NaN stays in its windows, and a maximum works as a sum does.
#include "cuda/pool/slide.cuh"

namespace jaxgrad::cuda {
namespace {

// Under this many elements, it is quicker to visit each window.
constexpr int64_t kMinWindow = 10;

struct Args : SlideTiling {
  DType dtype;
  const void* source;
  void* result;
  int32_t* indices;
  float scale;
  bool as_xla;
};

// Calls `f(T{})`. Only loads and stores depend on the dtype, so one kernel serves all three.
template <typename F>
__device__ __forceinline__ void visit_stored(DType dtype, F f) {
  dtype == DType::kF32 ? f(float{}) : dtype == DType::kF16 ? f(Float16{}) : f(BFloat16{});
}

// What the passes carry. `then` puts the run `b` after the run `a`.
struct Sums {
  using State = float;
  __device__ State of(float x, uint32_t) const { return x; }
  __device__ State padding() const { return 0; }
  __device__ static State then(State a, State b) { return a + b; }
  __device__ static float value(State total, float scale) { return (total + 0) * scale; }
};

struct Maxima {
  using State = float;
  __device__ State of(float x, uint32_t) const { return x; }
  __device__ State padding() const { return Max::kIdentity; }
  __device__ static State then(State a, State b) { return Max::combine(b, a); }
  __device__ static float value(State maximum, float) { return maximum; }
};

struct alignas(8) Indexed {
  float value;
  uint32_t index;
};

// An index is held one higher, so that padding has 0, under a bit that says the run has a NaN. A
// value that is NaN gives way to anything: under XLA's rule that is a NaN itself, and under
// PyTorch's the padding.
struct ArgMaxima {
  using State = Indexed;
  static constexpr uint32_t kHasNaN = 1u << 31;
  static constexpr float kNaN = std::numeric_limits<float>::quiet_NaN(), kLeast = Max::kIdentity;
  bool as_xla;

  __device__ State of(float x, uint32_t position) const {
    return x == x ? State{x, position + 1} : State{as_xla ? x : -kLeast, position + 1 + kHasNaN};
  }
  __device__ State padding() const { return {as_xla ? kLeast : kNaN, 0}; }
  __device__ static State then(State a, State b) {
    const bool leads = (b.index >= kHasNaN) | (b.value > a.value) | (a.value != a.value);
    return {leads ? b.value : a.value, leads ? b.index | (a.index & kHasNaN) : a.index};
  }
  __device__ static float value(State best, float) {
    return best.index >= kHasNaN ? kNaN : best.index ? best.value : kLeast;
  }
};

// Elements of shared memory at even distances. Counting in bytes saves an instruction for each.
template <typename State>
struct Line {
  State* first;
  int step_bytes;

  __device__ Line(State* first, int step) : first(first), step_bytes(step * sizeof(State)) {}
  __device__ State& operator[](int i) const {
    return *reinterpret_cast<State*>(reinterpret_cast<char*>(first) + i * step_bytes);
  }
};

// Where a tile lies.
struct Corner {
  int source[kDims], result[kDims];
  uint32_t source_offset = 0, result_offset = 0;
  // Adding `bias` to a result's place sets all the bits of `owned` unless an earlier tile has it.
  uint32_t bias = 0, owned = 0;

  __device__ Corner(const SlideTiling& t, int number) {
#pragma unroll
    for (const int d : {kPlanes, kChannels, kColumns, kRows, kBatch}) {
      const SlidingAxis& axis = t.axes[d];
      const auto [outer, own] = t.tiles[d].split(number);
      number = outer;
      const int begin = own * t.last.size[d];
      result[d] = min(begin, axis.results - t.last.size[d]);
      source[d] = max(min(result[d] - axis.pad, axis.sources - t.reach[d]), 0);
      source_offset += source[d] * t.source_stride[d];
      result_offset += result[d] * t.result_stride[d];
      if (begin > result[d]) {
        const uint32_t top = 1u << (t.field_begin[d + 1] - 1);
        bias += top - ((begin - result[d]) << t.field_begin[d]);
        owned |= top;
      }
    }
  }

  // Where the window of the tile's first result begins, counted from its first source.
  __device__ int shift(const SlideTiling& t, int d) const {
    return result[d] - t.axes[d].pad - source[d];
  }
};

// Calls `put(r, state)` for the first `count` of N windows that begin at `begin`, `begin` + 1 and
// so on, in a line of `size` elements. Windows must be at least N wide.
template <int N, typename Op, typename Get, typename Put>
__device__ __forceinline__ void slide_by(const Op& op, int begin, int window, int count, int size,
                                         Get get, Put put) {
  using State = typename Op::State;
  // Element r of these ends a prefix, or begins a suffix, for the rth window.
  State prefixes[N], suffixes[N];
  const auto read = [&](auto at) {
#pragma unroll
    for (int r = 0; r < N; ++r) {
      suffixes[r] = at(begin + r);
      if (r > 0) prefixes[r] = at(begin + window + r - 1);
    }
#pragma unroll(N == 1 ? 4 : 1)
    for (int i = begin + N; i < begin + window; ++i)
      suffixes[N - 1] = Op::then(suffixes[N - 1], at(i));
  };
  if (begin >= 0 && begin + window + N - 1 <= size) {
    read(get);
  } else {
    read([&](int i) {
      State state = op.padding();
      if (static_cast<uint32_t>(i) < static_cast<uint32_t>(size)) state = get(i);
      return state;
    });
  }
#pragma unroll
  for (int r = 1; r < N; ++r) {
    suffixes[N - 1 - r] = Op::then(suffixes[N - 1 - r], suffixes[N - r]);
    if (r > 1) prefixes[r] = Op::then(prefixes[r - 1], prefixes[r]);
  }
#pragma unroll
  for (int r = 0; r < N; ++r) {
    const State state = r ? Op::then(suffixes[r], prefixes[r]) : suffixes[0];
    if (r == 0 || r < count) put(r, state);
  }
}

// Calls `f(N)` with the constant that `slide_by` needs for strips of a length.
template <typename F>
__device__ __forceinline__ void visit_length(int length, F f) {
  if (length > 4) return f(std::integral_constant<int, kStripLength>{});
  length > 1 ? f(std::integral_constant<int, 4>{}) : f(std::integral_constant<int, 1>{});
}

// Brings a tile's sources into shared memory. `companion(offset, place)` gives what goes with each.
template <typename State, typename Companion, typename Make>
__device__ __forceinline__ void load_tile(const Args& args, const Corner& corner, State* held,
                                          Companion companion, Make make) {
  visit_stored(args.dtype, [&]<typename T>(T) {
    args.loads.for_each([&](const uint32_t* line, int first, int count) {
      const auto at = [&](int k, int r) { return line[k] + (first + r) * args.loads.step[k]; };
      Packed<T> values[kStripLength] = {};
      uint32_t companions[kStripLength] = {};
#pragma unroll
      for (int r = 0; r < kStripLength; ++r) {
        const uint32_t offset = corner.source_offset + at(Args::kGlobal, r);
        if (r < count) values[r] = load_packed(static_cast<const T*>(args.source) + offset);
        if (r < count) companions[r] = companion(offset, at(Args::kPlace, r));
      }
      const Line<State> out(held + at(Args::kShared, 0), args.loads.step[Args::kShared]);
#pragma unroll
      for (int r = 0; r < kStripLength; ++r) {
        const State state = make(unpack<T, 1>(values[r]).at[0], companions[r]);
        if (r < count) out[r] = state;
      }
    });
  });
}

// The same for sums, with the pass across planes on the way.
__device__ __forceinline__ void sum_planes(const Args& args, const Corner& corner, float* held) {
  const Strips<3>& loads = args.loads;
  visit_stored(args.dtype, [&]<typename T>(T) {
    const T* source = static_cast<const T*>(args.source);
    visit_length(loads.length, [&](auto length) {
      loads.for_each([&](const uint32_t* line, int, int count) {
        const Line<float> out(held + line[Args::kShared], loads.step[Args::kShared]);
        slide_by<length>(
            Sums{}, corner.shift(args, kPlanes), args.axes[kPlanes].window, count,
            args.reach[kPlanes],
            [&](int d) {
              return widen(load(source + (corner.source_offset + line[Args::kGlobal] +
                                          d * loads.step[Args::kGlobal])));
            },
            [&](int d, float sum) { out[d] = sum; });
      });
    });
  });
}

// `value(state, offset)` gives what to store in the result at that offset.
template <typename State, typename Value>
__device__ __forceinline__ void store_tile(const Args& args, const Corner& corner, State* held,
                                           Value value) {
  visit_stored(args.dtype, [&]<typename T>(T) {
    args.stores.for_each([&](const uint32_t* line, int first, int count) {
      const uint32_t* const step = args.stores.step;
      uint32_t offset = corner.result_offset + line[Args::kGlobal] + first * step[Args::kGlobal],
               place = corner.bias + line[Args::kPlace] + first * step[Args::kPlace];
      const Line<State> in(held + line[Args::kShared] + first * step[Args::kShared],
                           step[Args::kShared]);
#pragma unroll
      for (int r = 0; r < kStripLength; ++r) {
        if (r < count && (place & corner.owned) == corner.owned)
          store(static_cast<T*>(args.result) + offset, narrow<T>(value(in[r], offset)));
        offset += step[Args::kGlobal], place += step[Args::kPlace];
      }
    });
  });
}

template <typename Op>
__global__ void __launch_bounds__(kThreads, kBlocksAt80Registers)
    slide_tiles(const __grid_constant__ Args args) {
  using State = typename Op::State;
  constexpr bool kIndices = std::is_same_v<Op, ArgMaxima>;
  Op op{};
  if constexpr (kIndices) op.as_xla = args.as_xla;
  const int first_tile = blockIdx.x * args.tiles_per_block;
#pragma unroll 1
  for (int tile = first_tile; tile < min(first_tile + args.tiles_per_block, args.all_tiles);
       ++tile) {
    const Corner corner(args, tile);
    State *from = shared_at<State>(args.rooms[0]), *to = shared_at<State>(args.rooms[1]);
    if (tile > first_tile) __syncthreads();
    uint32_t position = 0;
#pragma unroll
    for (int d = kPlanes; d <= kColumns; ++d)
      position += corner.source[d] * args.position_stride[d];
    if constexpr (std::is_same_v<Op, Sums>) {
      if (args.sums_planes) sum_planes(args, corner, from);
    }
    if (!args.sums_planes) {
      load_tile(
          args, corner, from, [&](uint32_t, uint32_t place) { return position + place; },
          [&](float x, uint32_t place) { return op.of(x, place); });
    }
    __syncthreads();

#pragma unroll 1
    for (int p = 0; p < args.pass_count; ++p) {
      const Strips<2>& pass = args.passes[p];
      const int shift = pass.dim == kColumns ? corner.shift(args, kColumns)
                        : pass.dim == kRows  ? corner.shift(args, kRows)
                                             : corner.shift(args, kPlanes);
      const int window = args.axes[pass.dim].window, sources = args.reach[pass.dim];
      const uint32_t from_step = pass.step[0], to_step = pass.step[1];
      visit_length(pass.length, [&](auto length) {
        pass.for_each([&](const uint32_t* line, int first, int count) {
          const Line<State> in(from + line[0], from_step),
              out(to + line[1] + first * to_step, to_step);
          slide_by<length>(
              op, shift + first, window, count, sources, [&](int i) { return in[i]; },
              [&](int r, State state) { out[r] = state; });
        });
      });
      __syncthreads();
      State* const done = from;
      from = to, to = done;
    }

    store_tile(args, corner, from, [&](State state, uint32_t offset) {
      if constexpr (kIndices)
        store(args.indices + offset, static_cast<int32_t>(state.index & ~Op::kHasNaN) - 1);
      return Op::value(state, args.scale);
    });
  }
}

// The gradient of maxima. A thread owns a strip of one row, and adds to it the terms of the windows
// that name an element there. So it looks at a window once for each row, and not for each element.
__global__ void __launch_bounds__(kThreads, kBlocksAt80Registers)
    place_terms(const __grid_constant__ Args args) {
  const Corner corner(args, blockIdx.x);
  Indexed* const terms = shared_at<Indexed>(args.rooms[0]);
  float* const sums = shared_at<float>(args.rooms[1]);
  load_tile(
      args, corner, terms, [&](uint32_t offset, uint32_t) { return load(args.indices + offset); },
      [](float x, uint32_t index) { return Indexed{x, index}; });
  __syncthreads();

  const Strips<2>& pass = args.passes[0];
  const int from_step = pass.step[0], to_step = pass.step[1];
  // The windows that hold the results [begin, end) along an axis.
  const auto holders = [&](int d, int begin, int end) {
    const int shift = corner.shift(args, d);
    return Bounds<int>{max(begin + shift, 0),
                       min(end + shift + args.axes[d].window - 1, args.reach[d])};
  };
  pass.for_each([&](const uint32_t* line, int w, uint32_t length) {
    const auto [d, in_plane] = args.last_planes.split(line[1]);
    const int h = args.last_rows.divide(in_plane);
    const Line<float> own(sums + line[1] + w * to_step, to_step);
#pragma unroll 4
    for (uint32_t k = 0; k < length; ++k) own[k] = 0;

    const uint32_t position = (corner.result[kPlanes] + d) * args.position_stride[kPlanes] +
                              (corner.result[kRows] + h) * args.position_stride[kRows] +
                              corner.result[kColumns] + w;
    const Bounds<int> planes = holders(kPlanes, d, d + 1), rows = holders(kRows, h, h + 1),
                      columns = holders(kColumns, w, w + length);
#pragma unroll 1
    for (int z = planes.begin; z < planes.end; ++z) {
#pragma unroll 1
      for (int y = rows.begin; y < rows.end; ++y) {
        const Indexed* term =
            terms + (static_cast<int>(line[0]) + (z - d) * args.first.stride[kPlanes] +
                     (y - h) * args.first.stride[kRows] + columns.begin * from_step);
#pragma unroll 4
        for (int left = columns.size(); left > 0; --left, term += from_step) {
          if (const uint32_t k = term->index - position; k < length) own[k] += term->value;
        }
      }
    }
  });
  __syncthreads();
  store_tile(args, corner, sums, [](float sum, uint32_t) { return sum; });
}

// `indices` are those of maxima, in either direction.
template <auto kKernel>
bool enqueue_sliding(const char* name, const Gather& gather, Sliding kind, const void* indices,
                     bool as_xla, Queue& queue) {
  double window = 1;
  for (const Windows& axis : gather.axes) window *= axis.max_elements();
  const std::optional<SlideTiling> tiling =
      window < kMinWindow ? std::nullopt : tile_sliding(gather, kind);
  if (!tiling) return false;
  const Args args{*tiling,
                  gather.dtype,
                  gather.source,
                  gather.result,
                  static_cast<int32_t*>(const_cast<void*>(indices)),
                  static_cast<float>(1 / gather.divisor),
                  as_xla};
  queue.launch<kKernel>(name, args.grid, args);
  return true;
}

// Gives nothing if windows skip elements.
std::optional<Gather> as_gather(const MaxPooling& plan, bool forward) {
  Gather gather{{plan.dtype, plan.batch, plan.channels, {}, 1, plan.source, plan.result}, forward};
  for (int a = 0; a < 3; ++a) {
    const DilatedWindows& axis = plan.axes[a];
    if (axis.dilation > 1) return {};
    gather.axes[a] = axis;
  }
  return gather;
}

}  // namespace

bool enqueue_pool_slides(const Gather& given, Queue& queue) {
  Gather gather = given;
  gather.divisor = given.common_divisor();
  // With one window along an axis there is nothing to share, and other kernels use vectors.
  const bool slides = std::ranges::all_of(
      gather.axes, [](const Windows& axis) { return axis.count > 1 || axis.identity(); });
  return slides && gather.divisor != 0 &&
         enqueue_sliding<slide_tiles<Sums>>("sliding tiles", gather, Sliding::kSums, nullptr, false,
                                            queue);
}

bool enqueue_pool_slides(const MaxPoolPlan& plan, Queue& queue) {
  const std::optional<Gather> gather = as_gather(plan, true);
  if (!gather) return false;
  const char* const name = "sliding tiles";
  return plan.indices ? enqueue_sliding<slide_tiles<ArgMaxima>>(name, *gather, Sliding::kArgMaxima,
                                                                plan.indices, plan.as_xla, queue)
                      : enqueue_sliding<slide_tiles<Maxima>>(name, *gather, Sliding::kMaxima,
                                                             nullptr, false, queue);
}

bool enqueue_pool_slides(const MaxPoolGradPlan& plan, Queue& queue) {
  const std::optional<Gather> gather = as_gather(plan, false);
  if (!gather || gather->max_terms(0) * gather->max_terms(1) * gather->max_terms(2) < kMinWindow)
    return false;
  return enqueue_sliding<place_terms>("placed terms", *gather, Sliding::kPlacing, plan.indices,
                                      false, queue);
}

}  // namespace jaxgrad::cuda
