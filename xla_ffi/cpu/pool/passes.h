// Pooling and its transpose, one axis at a time.
//
// For each tile: add its runs of sources across the outer axes, make a pass along each of the other
// axes, and divide. The steps hand over through the workspace, in float32 or wider, and the first
// and last work on the operand and the result directly.
#pragma once

#include <optional>

#include "xla_ffi/cpu/loops/axis_pass.h"
#include "xla_ffi/cpu/pool/divisors.h"
#include "xla_ffi/cpu/pool/tiles.h"
#include "xla_ffi/cpu/simd/stores.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

template <typename T, typename Op>
class PoolPasses {
  static constexpr int kAxes = PoolTiles::kAxes;
  using R = Real<T>;
  using V = Vector<R>;

 public:
  PoolPasses(const Pooling& plan, bool transposed)
      : plan_(plan), transposed_(transposed), tiles_(plan, transposed, sizeof(R)) {
    const auto& axes = tiles_.axes;
    const int cut = tiles_.cut;
    source_stride_[kAxes - 1] = result_stride_[kAxes - 1] = 1;
    for (int i = kAxes - 1; i > 0; --i) {
      source_stride_[i - 1] = source_stride_[i] * axes[i].sources;
      result_stride_[i - 1] = result_stride_[i] * axes[i].outputs;
    }
    // Passes along the innermost axes cost the most for each element, so they go where the data is
    // smallest: last when pooling, and first in the transpose.
    double written = 0;  // By all the passes, in vectors.
    for (int n = cut; n < kAxes; ++n) {
      const int i = transposed ? kAxes - 1 - (n - cut) : n;
      if (axes[i].is_identity()) continue;
      int64_t slabs = 1;
      for (int j = 0; j < i; ++j)
        slabs *= transposed && j >= cut ? axes[j].sources : axes[j].outputs;
      const int64_t piece = i > cut ? axes[i].outputs : tiles_.length;
      const int64_t width = transposed ? result_stride_[i] : source_stride_[i];
      passes_[i].emplace(axes[i], width, piece, slabs);
      if (piece < axes[i].outputs) tiles_.length -= piece % passes_[i]->alignment();
      order_[pass_count_++] = i;
      written += static_cast<double>(slabs) * axes[i].outputs * width / kLanes<T>;
    }
    for (int i = 0; i < cut; ++i) gathers_ |= !axes[i].is_identity();
    // The next tile's results follow this one's, and so do its sources if they are one run.
    grows_ = result_stride_[0] > source_stride_[0];
    if ((grows_ || !gathers_) && pass_count_ > 0) {
      const double bytes = static_cast<double>(plan.batch) *
                           std::max(source_stride_[0], result_stride_[0]) * sizeof(T);
      lookahead_step_ = static_cast<uintptr_t>(
          std::min<double>(bytes / written / Lookahead::kPrefetches, 2 * kCacheLineBytes));
    }
    if (plan.divisor == 0) {
      divisors_.emplace(plan, cut);
    } else {
      divide_ = Divisor<R>(plan.divisor);
    }
    gathers_ |= pass_count_ == 0;
  }

  void run(const Threads& threads) const {
    const auto& axes = tiles_.axes;
    const int cut = tiles_.cut;
    // Tiles that share many sources along an outer axis follow each other, while those are cached.
    int order[kAxes], count = 0;
    const bool deep = cut > 1 && axes[1].reach(1) > 3 && axes[1].overlap() > 0;
    if (deep) order[count++] = 1;
    for (int i = cut; i >= 0; --i) {
      if (!deep || i != 1) order[count++] = i;
    }
    int64_t size[kAxes], tiles = 1;
    for (int i = 0; i <= cut; ++i)
      tiles *= size[i] = i < cut ? axes[i].outputs : ceil_div(axes[i].outputs, tiles_.length);

    const bool bypass = pass_count_ > 0 && passes_[order_[pass_count_ - 1]]->writes_in_order() &&
                        bytes_to_align(plan_.result, kStoredBytes<T>) == 0 &&
                        bypasses(plan_.batch * result_stride_[0] * sizeof(T),
                                 plan_.batch * (source_stride_[0] + result_stride_[0]) * sizeof(T));
    // Pooling takes about twice as long as moving the same elements.
    const int64_t bytes = plan_.batch * (source_stride_[0] + result_stride_[0]) * sizeof(R);
    parallel_for(threads, tiles, 2 * bytes, [&](int64_t begin, int64_t end) {
      int64_t index[kAxes];
      for (int64_t n = 0, rest = begin; n < count; rest /= size[order[n++]])
        index[order[n]] = rest % size[order[n]];
      R* const buffers = reinterpret_cast<R*>(workspace());
      for (int64_t tile = begin; tile < end; ++tile) {
        run_tile(index, buffers, bypass);
        for (int n = 0; n < count && ++index[order[n]] == size[order[n]]; ++n) index[order[n]] = 0;
      }
    });
  }

 private:
  void run_tile(const int64_t* index, R* buffers, bool bypass) const {
    const auto& axes = tiles_.axes;
    const int cut = tiles_.cut;
    const int64_t first = index[cut] * tiles_.length;
    const Bounds<int64_t> outputs{first, std::min(first + tiles_.length, axes[cut].outputs)};
    const Bounds<int64_t> sources = outputs.size() == axes[cut].outputs
                                        ? Bounds<int64_t>{0, axes[cut].sources}
                                        : axes[cut].of(outputs.begin, outputs.end);

    Bounds<int64_t> outer[kAxes];
    int64_t from = sources.begin * source_stride_[cut], to = first * result_stride_[cut];
    for (int i = 0; i < cut; ++i) {
      outer[i] = axes[i].of(index[i]);
      from += outer[i].begin * source_stride_[i];
      to += index[i] * result_stride_[i];
    }
    T* const result = static_cast<T*>(plan_.result) + to;
    const bool divides_last = divisors_ && !transposed_;
    R *held = nullptr, *spare = buffers;
    const auto hand_over = [&] {
      held = spare;
      spare = held == buffers ? buffers + kCapacity : buffers;
    };

    // A single divisor is applied by the step that has the fewest outputs.
    const int steps = gathers_ + pass_count_;
    const auto divisor_of = [&](int step) {
      return step == (transposed_ ? 0 : steps - 1) ? divide_ : one_;
    };
    if (gathers_) {
      const int64_t width = sources.size() * source_stride_[cut];
      if (pass_count_ == 0 && !divisors_) return gather(outer, from, width, result, divide_);
      gather(outer, from, width, spare, divisor_of(0));
      hand_over();
      if (divisors_ && transposed_) {
        if (pass_count_ == 0) return divisors_->divide(held, result, sources, 1);
        divisors_->divide(held, held, sources, 1);
      }
    }

    const T* const source = static_cast<const T*>(plan_.source) + from;
    if (!gathers_ && divisors_ && transposed_) {
      divisors_->divide(source, spare, sources, outer_factor(index));
      hand_over();
    }
    const T* const next = grows_ ? result + outputs.size() * result_stride_[cut]
                                 : source + sources.size() * source_stride_[cut];
    Lookahead lookahead = lookahead_step_ && !(grows_ && bypass)
                              ? Lookahead{reinterpret_cast<uintptr_t>(next), lookahead_step_}
                              : Lookahead{reinterpret_cast<uintptr_t>(buffers), 0};
    for (int n = 0; n < pass_count_; ++n) {
      const int axis = order_[n];
      Extent extent{1, sources, outputs};
      if (axis > cut) {
        extent = {transposed_ ? sources.size() : outputs.size(),
                  {0, axes[axis].sources},
                  {0, axes[axis].outputs}};
        for (int i = cut + 1; i < axis; ++i)
          extent.slabs *= transposed_ ? axes[i].sources : axes[i].outputs;
      }
      const bool last = n + 1 == pass_count_;
      const auto pass = [&](auto* destination, bool past_caches) {
        const Divisor<R> divide = divisor_of(gathers_ + n);
        if (held)
          return passes_[axis]->run(held, kCapacity, destination, extent, divide, lookahead,
                                    past_caches);
        const int64_t readable = plan_.batch * source_stride_[0] - from;
        passes_[axis]->run(source, readable, destination, extent, divide, lookahead, past_caches);
      };
      if (last && !divides_last) return pass(result, bypass);
      pass(spare, false);
      hand_over();
    }
    divisors_->divide(held, result, outputs, outer_factor(index));
  }

  R outer_factor(const int64_t* index) const {
    R factor = 1;
    for (int i = 1; i < tiles_.cut; ++i) factor *= divisors_->factor(i, index[i]);
    return factor;
  }

  // Adds a tile's runs of `width` sources, the first of which is at `from`.
  template <typename To>
  [[gnu::noinline]] void gather(const Bounds<int64_t>* outer, int64_t from, int64_t width, To* to,
                                const Divisor<R> divide) const {
    const int cut = tiles_.cut;
    const bool weighted = divisors_ && transposed_;
    int64_t rows = 1, at[kAxes];
    for (int i = 1; i < cut; ++i) {
      rows *= outer[i].size();
      at[i] = outer[i].begin;
    }
    const auto add_group = [&](int64_t, int64_t count, int64_t begin, int64_t end,
                               auto use) JAXGRAD_INLINE {
      const T* runs[kGroupRows];
      R weights[kGroupRows];
      for (int64_t r = 0; r < count; ++r) {
        runs[r] = static_cast<const T*>(plan_.source) + from;
        R factor = 1;
        for (int i = 1; i < cut; ++i) {
          runs[r] += (at[i] - outer[i].begin) * source_stride_[i];
          if (weighted) factor *= divisors_->factor(i, at[i]);
        }
        weights[r] = 1 / factor;
        for (int i = cut - 1; i > 0 && ++at[i] == outer[i].end; --i) at[i] = outer[i].begin;
      }
      add_rows<T, Op>(
          count, width, begin, end, [&](int64_t r) JAXGRAD_INLINE { return runs[r]; },
          [&](int64_t r, V v) JAXGRAD_INLINE { return v * weights[r]; }, use);
    };
    sum_across<R, Op>(
        rows, ceil_div(width, kLanes<T>), add_group, [&](int64_t step, V sum) JAXGRAD_INLINE {
          store(to + step * kLanes<T>, Op::finish(sum, divide), width - step * kLanes<T>);
        });
  }

  static constexpr int64_t kCapacity = PoolTiles::kBufferBytes / sizeof(R);

  const Pooling& plan_;
  const bool transposed_;
  PoolTiles tiles_;
  int64_t source_stride_[kAxes], result_stride_[kAxes];
  std::optional<AxisPass<R, Op>> passes_[kAxes];
  int order_[kAxes], pass_count_ = 0;
  bool gathers_ = false, grows_;
  uintptr_t lookahead_step_ = 0;
  Divisor<R> divide_, one_;
  std::optional<PoolDivisors<R>> divisors_;  // Only where they differ between windows.
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
