// A product in tiles of y, each of which stays in the L2 cache while its terms go by in blocks.
//
// The product loop takes one side number by number, in any layout, and the other as vectors along
// its own axis. So the sides swap their roles if that spares the larger one a transposition.
#include <memory>

#include "xla_ffi/cpu/loops/products.h"
#include "xla_ffi/cpu/product/product.h"

namespace jaxgrad::cpu::JAXGRAD_ISA::product {
namespace {

constexpr int64_t kPanel = kPanelWidth * kLanes<float>;
constexpr int64_t kTerms = 96;  // A panel of so many stays in L1 while all the numbers use it.
constexpr int64_t kMostNumbers = 192, kMostLanes = 384;
// With no more numbers than this, the vectors are used too seldom to pay for a copy.
constexpr int64_t kFewNumbers = 36;
// With less along any axis, pairing the terms takes longer than it saves.
constexpr int64_t kLeastForPairs = 32;
// With few tiles and many terms, the terms are cut into parts, by the shape alone.
constexpr int64_t kEnoughTasks = 16, kLeastTerms = 1024;

// An axis in pieces of about equal size.
struct Cut {
  Cut(int64_t size, int64_t most, int64_t unit)
      : size(size),
        step(ceil_div(ceil_div(size, ceil_div(size, most)), unit) * unit),
        count(ceil_div(size, step)) {}
  Span operator[](int64_t i) const { return {i * step, std::min(step, size - i * step)}; }
  int64_t size, step, count;
};

// In multiply-adds of vectors for each term, if `b` is the side that is taken as vectors.
double cost(const Side& a, const Side& b, bool turns_result) {
  constexpr double kTurn = 8;
  const double vectors = ceil_div(b.size, kLanes<float>);
  return vectors * (a.size + kTurn * b.has_terms_last * ceil_div(a.size, kMostNumbers) +
                    kTurn * turns_result * a.size / a.terms);
}

struct Schedule {
  Schedule(const ProductPlan& plan, int64_t threads)
      : is_swapped(cost(side_b(plan), side_a(plan), true) <
                   cost(side_a(plan), side_b(plan), false)),
        numbers(is_swapped ? side_b(plan) : side_a(plan)),
        vectors(is_swapped ? side_a(plan) : side_b(plan)),
        rows(numbers.size, kMostNumbers, 6),
        lanes(vectors.size, kMostLanes, kPanel),
        parts(plan.terms,
              std::max(kLeastTerms, ceil_div(plan.terms * tiles() * plan.batch, kEnoughTasks)),
              kTerms) {
    // No sum depends on the tiles, so they may follow the threads.
    const auto is_short = [&] { return plan.batch * tiles() * parts.count < 2 * threads; };
    if (threads == 1 || !is_short()) return;
    if (vectors.size > numbers.size)
      lanes = Cut(vectors.size, ceil_div(vectors.size, 2 * threads), kPanel);
    if (is_short())
      rows = Cut(numbers.size,
                 std::min(kMostNumbers, ceil_div(numbers.size * lanes.count, 2 * threads)), 6);
  }
  int64_t tiles() const { return rows.count * lanes.count; }

  bool is_swapped;
  Side numbers, vectors;
  Cut rows, lanes, parts;
};

struct Task {
  int64_t batch;
  Span rows, lanes, terms;
};

// Copies a block of bfloat16, making each two neighbouring terms one. An odd last term gets a zero.
void stage_pairs(const Typed& from, const Extent block, bool has_terms_last, const Lines to) {
  const auto* first = static_cast<const BFloat16*>(from.data) + block.offset;
  constexpr int64_t kHalves = 2 * kLanes<float>;
  for (int64_t row = 0; has_terms_last && row < block.rows; ++row) {
    const BFloat16* line = first + row * block.pitch;
    int64_t i = 0;
    for (; i + kHalves <= block.width; i += kHalves)
      store_raw(to[row] + i / 2, load_raw<kVectorBytes>(line + i));
    if (i < block.width)
      store_raw(to[row] + i / 2, load_raw<kVectorBytes, 2>(line + i, 2 * (block.width - i)));
  }
  for (int64_t row = 0; !has_terms_last && row < block.rows; row += 2) {
    const BFloat16* line = first + row * block.pitch;
    const bool has_second = row + 1 < block.rows;
    for_vectors(0, block.width, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
      const Floats second = has_second ? get(line + block.pitch + i, lanes) : Floats{};
      store(to[row / 2] + i, as<Floats>(as<Words>(get(line + i, lanes)) >> 16 | as<Words>(second)));
    });
  }
}

class Worker {
 public:
  Worker(const ProductPlan& plan, const Schedule& schedule)
      : sums(arena_.lines(schedule.rows.step, schedule.lanes.step + kLanes<float>)),
        plan_(plan),
        numbers_(schedule.numbers),
        vectors_(schedule.vectors),
        is_swapped_(schedule.is_swapped),
        in_pairs_(takes_pairs(plan)),
        most_terms_(kTerms << in_pairs_),
        copy_(arena_.take(kTerms * (kMostNumbers + kLanes<float>))),
        panel_(arena_.lines(kTerms, kPanel)),
        unturned_(arena_.lines(kPanel, kTerms)),
        turned_(arena_.lines(kPanel, kMostNumbers)),
        buffer_(arena_.take(2 * kMostColumns)) {}

  // Fills `sums`.
  void multiply(const Task& task, const Task& next) {
    const Cut blocks(task.terms.count, most_terms_, kLanes<float>);
    for (int64_t i = 0; i < blocks.count; ++i) {
      const Span terms{task.terms.begin + blocks[i].begin, blocks[i].count};
      ahead_.restart((terms.count >> in_pairs_) * task.rows.count *
                     ceil_div(task.lanes.count, kLanes<float>));
      if (i + 1 < blocks.count) {
        look_ahead(task, {terms.begin + terms.count, blocks[i + 1].count});
      } else if (next.batch < plan_.batch) {
        look_ahead(next, {next.terms.begin, std::min(most_terms_, next.terms.count)});
      }
      add(task, terms, i == 0);
    }
  }

  void store(const Task& task, const Lines& totals) const {
    if (!is_swapped_) return finish(plan_, task.batch, task.rows, task.lanes, totals, buffer_);
    for (int64_t at = 0; at < task.lanes.count; at += kPanel) {
      const Span some{task.lanes.begin + at, std::min(kPanel, task.lanes.count - at)};
      turn({totals.data + at, totals.pitch}, task.rows.count, some.count, turned_);
      finish(plan_, task.batch, some, task.rows, turned_, buffer_);
    }
  }

 private:
  Arena arena_;

 public:
  const Lines sums;

 private:
  void look_ahead(const Task& task, const Span& terms) {
    if (numbers_.size * numbers_.terms > kInCache)
      ahead_.add(numbers_.array, numbers_.block(task.batch, task.rows, terms));
    if (vectors_.size * vectors_.terms > kInCache)
      ahead_.add(vectors_.array, vectors_.block(task.batch, task.lanes, terms));
  }

  void add(const Task& task, const Span& terms, bool starts) {
    const Extent block = numbers_.block(task.batch, task.rows, terms);
    // Far apart, the lines that the loop steps through would share a few sets of the cache.
    Lines x{copy_, padded(block.width) | kLanes<float>};
    const bool is_near = numbers_.has_terms_last || block.pitch <= kMostNumbers;
    if (numbers_.array.dtype == DType::kF32 && is_near && block.pitch < kLongestPitch) {
      x = lines_for(numbers_.array, block, nullptr);
    } else {
      x.pitch = numbers_.has_terms_last ? kTerms : x.pitch;
      stage(numbers_, block, x);
    }
    const auto pitch = static_cast<int32_t>(x.pitch);
    const int32_t row_step = numbers_.has_terms_last ? pitch : 1,
                  term_step = numbers_.has_terms_last ? 1 : pitch;

    const Cut panels(task.lanes.count, kPanel, kLanes<float>);
    for (int64_t p = 0; p < panels.count; ++p) {
      const auto [at, width] = panels[p];
      const Lines factors = panel(task, {task.lanes.begin + at, width}, terms);
      add_products(MatrixProduct{x.data,
                                 factors.data,
                                 sums.data + at,
                                 {task.rows.count, {row_step, static_cast<int32_t>(sums.pitch)}},
                                 {in_pairs_ ? ceil_div(terms.count, 2) : terms.count,
                                  {term_step, static_cast<int32_t>(factors.pitch)}},
                                 ceil_div(width, kLanes<float>),
                                 starts,
                                 &ahead_,
                                 in_pairs_ ? Operand::kPair : Operand::kNumber});
    }
  }

  Lines panel(const Task& task, const Span& lanes, const Span& terms) const {
    const Extent block = vectors_.block(task.batch, lanes, terms);
    if (vectors_.has_terms_last) {
      stage(vectors_, block, unturned_);
      turn(unturned_, lanes.count, in_pairs_ ? ceil_div(terms.count, 2) : terms.count, panel_);
      return panel_;
    }
    const bool is_whole = lanes.count % kLanes<float> == 0 && block.pitch < kLongestPitch;
    if (vectors_.array.dtype == DType::kF32 && is_whole && task.rows.count <= kFewNumbers)
      return lines_for(vectors_.array, block, nullptr);
    stage(vectors_, block, panel_);
    return panel_;
  }

  void stage(const Side& side, const Extent& block, const Lines& to) const {
    if (in_pairs_) return stage_pairs(side.array, block, side.has_terms_last, to);
    widen(side.array, block, to);
  }

  static constexpr int64_t kInCache = 1 << 16;       // Elements.
  static constexpr int64_t kLongestPitch = 1 << 22;  // The product loop's offsets are int32.

  const ProductPlan& plan_;
  const Side numbers_, vectors_;
  const bool is_swapped_, in_pairs_;
  const int64_t most_terms_;
  float* const copy_;
  const Lines panel_, unturned_, turned_;
  float* const buffer_;
  Prefetcher ahead_;
};

}  // namespace

bool takes_pairs(const ProductPlan& plan) {
  const bool pays = std::min({plan.rows, plan.columns, plan.terms}) >= kLeastForPairs;
  return pays && plan.a.dtype == plan.b.dtype && multiplies_pairs(plan.a.dtype);
}

void run_in_tiles(const ProductPlan& plan, const Threads& threads) {
  const int64_t work = plan.batch * plan.rows * plan.columns * plan.terms / kProductsPerByte;
  const Schedule schedule(plan, threads.worth(work));
  const int64_t parts = schedule.parts.count, tiles = plan.batch * schedule.tiles();
  const auto task = [&](int64_t i) {
    const int64_t tile = i / parts, across = schedule.lanes.count;
    return Task{tile / schedule.tiles(), schedule.rows[tile % schedule.tiles() / across],
                schedule.lanes[tile % across], schedule.parts[i % parts]};
  };
  const int64_t pitch = schedule.lanes.step, size = schedule.rows.step * pitch;
  const std::unique_ptr<float[]> partials(parts > 1 ? new float[tiles * parts * size] : nullptr);

  parallel_for(threads, tiles * parts, work, [&](int64_t begin, int64_t end) {
    Worker worker(plan, schedule);
    for (int64_t i = begin; i < end; ++i) {
      const Task own = task(i);
      worker.multiply(own, task(i + 1));
      if (parts == 1) worker.store(own, worker.sums);
      if (parts > 1)
        narrow(worker.sums, as_typed(partials.get()),
               {i * size, own.rows.count, padded(own.lanes.count), pitch});
    }
  });
  if (parts == 1) return;
  parallel_for(threads, tiles, 4 * tiles * parts * size, [&](int64_t begin, int64_t end) {
    const Worker worker(plan, schedule);
    for (int64_t tile = begin; tile < end; ++tile) {
      const Task own = task(tile * parts);
      const Lines totals{partials.get() + tile * parts * size, pitch};
      for (int64_t row = 0; row < own.rows.count; ++row) {
        for (float* at = totals[row]; at < totals[row] + own.lanes.count; at += kLanes<float>) {
          Floats total{};
          for (int64_t part = 0; part < parts; ++part) total += load(at + part * size);
          store(at, total);
        }
      }
      worker.store(own, totals);
    }
  });
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA::product
