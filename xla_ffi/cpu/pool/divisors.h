// Divides a tile's means by divisors that differ between windows.
#pragma once

#include <vector>

#include "xla_ffi/cpu/simd/arithmetic.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// Axes are numbered as in PoolTiles, so axis i is the plan's axis i - 1.
template <typename R>
class PoolDivisors {
 public:
  PoolDivisors(const Pooling& plan, int cut)
      : plan_(plan), cut_(cut), row_(cut < 4 ? plan.channels : 1) {
    for (int axis = cut + 1; axis < 4; ++axis) row_ *= plan.axes[axis - 1].count;
    if (cut >= 3) return;
    // The divisors of one row along the cut, built outward from the channels. It fits in a tile.
    table_.resize(ceil_div(row_, kLanes<R>));
    R* const table = &table_[0].lanes[0];
    int64_t size = plan.channels;
    std::fill_n(table, size, R{1});
    for (int axis = 3; axis > cut; size *= plan.axes[--axis].count) {
      for (int64_t j = plan.axes[axis - 1].count - 1; j >= 0; --j) {
        const R own = factor(axis, j);
        for (int64_t i = 0; i < size; ++i) table[j * size + i] = table[i] * own;
      }
    }
  }

  // An axis's factor in the divisor of its window `j`.
  R factor(int axis, int64_t j) const {
    return 1 <= axis && axis <= 3 ? static_cast<R>(plan_.axes[axis - 1].divisor(j)) : 1;
  }

  // Divides `rows` along the cut. `outer` is the product of the outer axes' factors.
  template <typename From, typename To>
  void divide(const From* from, To* to, Bounds<int64_t> rows, R outer) const {
    const R* const table = table_.empty() ? nullptr : &table_[0].lanes[0];
    for (int64_t j = rows.begin; j < rows.end;) {
      const int64_t next = table ? j + 1 : std::min(next_change(j), rows.end),
                    length = (next - j) * row_;
      const R common = outer * factor(cut_, j);
      const auto for_each_vector = [&](auto quotient) JAXGRAD_INLINE {
        int64_t i = 0;
        for (; i + kLanes<R> <= length; i += kLanes<R>) store(to + i, quotient(i, load(from + i)));
        if (i < length) store(to + i, quotient(i, load(from + i, length - i)), length - i);
      };
      if (table) {
        for_each_vector([=](int64_t i, Vector<R> v)
                            JAXGRAD_INLINE { return v / (load(table + i) * common); });
      } else {
        for_each_vector([divide = Divisor<R>(common)](int64_t, Vector<R> v)
                            JAXGRAD_INLINE { return divide(v); });
      }
      from += length;
      to += length;
      j = next;
    }
  }

 private:
  // The first row after `j` that may have another factor.
  int64_t next_change(int64_t j) const {
    if (cut_ == 4) return plan_.channels;
    const Windows& w = plan_.axes[2];
    if (w.adaptive() || w.divisor(j) != w.window) return j + 1;
    return (w.pad_low + w.size + (w.count_padding ? w.pad_high : 0) - w.window) / w.stride + 1;
  }

  struct Lanes {
    R lanes[kLanes<R>];
  };

  const Pooling& plan_;
  const int cut_;
  int64_t row_;
  std::vector<Lanes> table_;
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
