// Max pooling's gradient. A thread owns a piece of the result, and collects for it from the windows
// that reach it.
#include "xla_ffi/cpu/loops/stage.h"
#include "xla_ffi/cpu/runtime/kernels.h"
#include "xla_ffi/cpu/simd/stores.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

constexpr int64_t kPieceBytes = 128 << 10, kSmallPieceBytes = 8 << 10;
constexpr int64_t kMostChannels = 64;  // In a piece whose terms are placed.
// Past this, comparing a vector for each window takes longer than placing its lanes one by one.
constexpr int64_t kFewHolders = 27;

// Fewer channels would not repay finding the windows of each position.
bool compares_vectors(const MaxPoolGradPlan& plan) {
  double holders = 1;
  for (const DilatedWindows& axis : plan.axes) holders *= axis.max_holders();
  return plan.channels >= 32 && holders <= kFewHolders;
}

struct Range {
  int64_t begin, end;
};

Range holders_of(const DilatedWindows& axis, int64_t begin, int64_t count) {
  return {axis.holders(begin).begin, axis.holders(begin + count - 1).end};
}

// Each element compares its own index with that of each window that holds it.
template <typename T>
void compare(const MaxPoolGradPlan& plan, int64_t example, const Region& piece) {
  using R = Real<T>;
  const auto& [slices, rows, columns] = plan.axes;
  const int64_t channels = plan.channels;
  const T* source = static_cast<const T*>(plan.source);
  const R* indices = static_cast<const R*>(plan.indices);  // Only their bits.
  Range* across = reinterpret_cast<Range*>(workspace());
  for (int64_t w = 0; w < piece.extent[2]; ++w)
    across[w] = holders_of(columns, piece.begin[2] + w, 1);

  for (int64_t i = 0; i < piece.extent[0] * piece.extent[1]; ++i) {
    const int64_t d = piece.begin[0] + i / piece.extent[1],
                  h = piece.begin[1] + i % piece.extent[1];
    const Range deep = holders_of(slices, d, 1), down = holders_of(rows, h, 1);
    int64_t starts[kFewHolders], count = 0;
    for (int64_t z = deep.begin; z < deep.end; ++z) {
      for (int64_t y = down.begin; y < down.end; ++y) {
        starts[count++] =
            ((example * slices.count + z) * rows.count + y) * columns.count * channels;
      }
    }
    const int64_t first = (d * rows.size + h) * columns.size + piece.begin[2];
    T* result = static_cast<T*>(plan.result) +
                (example * slices.size * rows.size * columns.size + first) * channels;
    for (int64_t w = 0; w < piece.extent[2]; ++w, result += channels) {
      const Bit<R> own = first + w;
      const int64_t begin = across[w].begin * channels, end = across[w].end * channels;
      // Takes `kWidth` vectors from channel `c` on.
      const auto collect = [&]<int kWidth>(std::integral_constant<int, kWidth>,
                                           int64_t c) JAXGRAD_INLINE {
        const auto read = [&](const auto* from) JAXGRAD_INLINE {
          prefetch_at(from, kPrefetchBytes / sizeof(*from));
          return load(from);
        };
        Reals<T> sums[kWidth] = {};
        for (int64_t k = 0; k < count; ++k) {
          for (int64_t at = starts[k] + c + begin; at < starts[k] + c + end; at += channels) {
            unrolled<kWidth>([&](auto v) JAXGRAD_INLINE {
              const int64_t from = at + v * kLanes<T>;
              const Reals<T> term = read(source + from);
              sums[v] += as<Bits<R>>(read(indices + from)) == own ? term : Reals<T>{};
            });
          }
        }
        unrolled<kWidth>([&](auto v) JAXGRAD_INLINE {
          prefetch_result(result + c, v * kLanes<T>);
          store(result + c + v * kLanes<T>, sums[v]);
        });
      };
      int64_t c = 0;
      for (; c + 4 * kLanes<T> <= channels; c += 4 * kLanes<T>)
        collect(std::integral_constant<int, 4>{}, c);
      for (; c + kLanes<T> <= channels; c += kLanes<T>)
        collect(std::integral_constant<int, 1>{}, c);
      // The last vector overlaps the one before.
      if (c < channels) collect(std::integral_constant<int, 1>{}, channels - kLanes<T>);
    }
  }
}

// Each window adds to the element that it names, if that is in the piece. Vectors list where the
// terms go, so that one at a time there is nothing left but to add.
template <typename T>
class Placer {
  using R = Real<T>;
  static constexpr int64_t kListed = 512, kStep = kLanes<T>;

 public:
  // A piece is `positions` from `first` on, with `used` channels, in each of some maps.
  Placer(const MaxPoolGradPlan& plan, int64_t windows, R* sums, int64_t first, int64_t positions,
         int64_t used)
      : plan_(plan),
        source_(plan.source, windows),
        indices_(plan.indices, windows),
        sums_(sums),
        first_(first),
        positions_(positions),
        used_(used) {
    for (int64_t i = 0, c = 0; i < used + kStep; ++i, c = c + 1 == used ? 0 : c + 1) cycle_[i] = c;
  }

  // Takes `length` terms that lie side by side, and are of the piece's map `map`.
  JAXGRAD_INLINE void add(int64_t start, int64_t length, int64_t map) {
    using Unsigned = Vector<std::make_unsigned_t<Bit<R>>>;
    const Bit<R> first = first_, positions = positions_, used = used_,
                 origin = map * positions_ * used_, turn = kStep % used;
    int64_t count = count_;
    for (int64_t i = 0, c = 0; i < length; i += kStep) {
      prefetch_at(static_cast<const T*>(plan_.source), kPrefetchBytes / sizeof(T), start + i);
      prefetch_at(static_cast<const R*>(plan_.indices), kPrefetchBytes / sizeof(R), start + i);
      const Unsigned position = as<Unsigned>(indices_.load(start + i)) - first;
      const Bits<R> slot =
          as<Bits<R>>(position * used + as<Unsigned>(load_raw<kVectorBytes>(cycle_ + c)) + origin);
      // What is not the piece's adds zero to its first element.
      const Bits<R> own = position < as<Unsigned>(positions + Bits<R>{});
      store_raw(slots_ + count, slot & own);
      store_raw(terms_ + count, as<Bits<R>>(source_.load(start + i)) & own);
      c += c + turn < used ? turn : turn - used;
      if ((count += std::min(kStep, length - i)) >= kListed) flush(std::exchange(count, 0));
    }
    count_ = count;
  }

  void finish() { flush(count_); }

 private:
  // Neighbouring windows often name one element, and would wait for each other.
  [[gnu::noinline]] void flush(int64_t count) {
    constexpr int kStreams = 4;
    R* const sums = sums_;
    const int64_t length = ceil_div(count, kStreams);
    std::fill(slots_ + count, slots_ + length * kStreams, 0);
    std::fill(terms_ + count, terms_ + length * kStreams, 0);
    for (int64_t i = 0; i < length; ++i) {
      unrolled<kStreams>(
          [&](auto k) JAXGRAD_INLINE { sums[slots_[k * length + i]] += terms_[k * length + i]; });
    }
  }

  const MaxPoolGradPlan& plan_;
  const Source<T> source_;
  const Source<R> indices_;  // Only their bits.
  R* const sums_;
  const int64_t first_, positions_, used_;
  int64_t count_ = 0;
  Bit<R> cycle_[kMostChannels + kStep];  // The channels of a run of terms.
  Bit<R> slots_[kListed + 2 * kStep];
  R terms_[kListed + 2 * kStep];
};

// Several `maps` must be whole.
template <typename T>
void place(const MaxPoolGradPlan& plan, int64_t example, int64_t maps, const Region& piece,
           int64_t first_channel, int64_t used) {
  using R = Real<T>;
  const auto& [slices, rows, columns] = plan.axes;
  const int64_t channels = plan.channels, positions = piece.extent.volume();
  const int64_t first =
      (piece.begin[0] * rows.size + piece.begin[1]) * columns.size + piece.begin[2];
  const int64_t size = maps * positions * used, windows = slices.count * rows.count * columns.count;
  T* const result = static_cast<T*>(plan.result) +
                    (example * slices.size * rows.size * columns.size + first) * channels +
                    first_channel;
  const bool in_place = std::is_same_v<T, R> && used == channels;
  R* const sums = in_place ? reinterpret_cast<R*>(result) : reinterpret_cast<R*>(workspace());
  for (int64_t i = 0; i < size; i += kLanes<R>) {
    prefetch_result(sums, i);
    store(sums + i, Vector<R>{}, size - i);
  }

  const Range deep = holders_of(slices, piece.begin[0], piece.extent[0]);
  const Range down = holders_of(rows, piece.begin[1], piece.extent[1]);
  const Range across = holders_of(columns, piece.begin[2], piece.extent[2]);
  // Windows lie side by side, unless some channels are left out.
  const int64_t joined_columns = used == channels ? across.end - across.begin : 1;
  const int64_t joined_rows =
      joined_columns == columns.count && used == channels ? down.end - down.begin : 1;
  Placer<T> placer(plan, plan.batch * windows * channels, sums, first, positions, used);
  for (int64_t map = 0; map < maps; ++map) {
    for (int64_t z = deep.begin; z < deep.end; ++z) {
      for (int64_t y = down.begin; y < down.end; y += joined_rows) {
        for (int64_t x = across.begin; x < across.end; x += joined_columns) {
          const int64_t window =
              (example + map) * windows + (z * rows.count + y) * columns.count + x;
          placer.add(window * channels + first_channel, joined_rows * joined_columns * used, map);
        }
      }
    }
  }
  placer.finish();
  if (in_place) return;

  const int64_t runs = used == channels ? 1 : maps * positions, length = size / runs;
  for (int64_t run = 0; run < runs; ++run) {
    for (int64_t i = 0; i < length; i += kLanes<T>)
      store(result + run * channels + i, load(sums + run * length + i), length - i);
  }
}

}  // namespace

void run(const MaxPoolGradPlan& plan, const Threads& threads) {
  const bool compares = compares_vectors(plan);
  const int64_t block = compares ? plan.channels : std::min(plan.channels, kMostChannels);
  const int64_t blocks = ceil_div(plan.channels, block);
  const Triple size = for_axes([&](int a) { return plan.axes[a].size; });
  // A piece is one range of positions, or some small maps.
  int64_t halo = 0;
  for (int64_t a = 2, inner = 1; a >= 0; inner *= size[a--]) {
    if (plan.axes[a].max_holders() > 1) halo = (plan.axes[a].max_elements() - 1) * inner;
  }
  // Each piece that a window reaches places its terms, so pieces outgrow that while they are many.
  const int64_t wanted =
      std::min({4 * halo, plan.batch * size.volume() / 16, kWorkspaceCapacity / 8 / block});
  Triple extent;
  for (int64_t a = 2, room = std::max(kPieceBytes / 4 / block, compares ? 0 : wanted); a >= 0;
       room /= size[a--]) {
    extent[a] = std::clamp<int64_t>(room, 1, size[a]);
  }
  const Cover pieces(size, extent);
  const int64_t maps =
      compares ? 1 : std::max<int64_t>(kSmallPieceBytes / 4 / block / size.volume(), 1);

  visit_real(plan.dtype, [&]<typename T>(T) {
    const int64_t bytes = 2 * plan.batch * size.volume() * plan.channels * sizeof(T);
    const int64_t tasks = ceil_div(plan.batch, maps) * pieces.count() * blocks;
    parallel_for(threads, tasks, bytes, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t example = task / blocks / pieces.count() * maps,
                      channel = task % blocks * block;
        const Region piece = pieces[task / blocks % pieces.count()];
        compares ? compare<T>(plan, example, piece)
                 : place<T>(plan, example, std::min(maps, plan.batch - example), piece, channel,
                            std::min(block, plan.channels - channel));
      }
    });
  });
}

const char* strategy(const MaxPoolGradPlan& plan) {
  return compares_vectors(plan) ? "compared indices" : "placed terms";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
