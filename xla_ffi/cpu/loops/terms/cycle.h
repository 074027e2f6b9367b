// Products where `b` is broadcast within a block, such as an image times its channels' gains.
//
// A cycle is the fewest blocks that are whole vectors of the dense array. Each of those vectors has
// a shuffle of its own for `b`, so no lane idles, whatever the size of a block.
#pragma once

#include <numeric>

#include "xla_ffi/cpu/loops/terms/line.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

template <typename T, Product kProduct>
class Cycle {
  using L = Line<T, kProduct, Motion::kAny>;
  using Reader = FactorReader<T>;
  // Bfloat16 is shuffled as it is stored, two vectors' worth at a time and each from a load of its
  // own.
  static constexpr bool kStored = std::is_same_v<T, BFloat16>;
  using StoredPicker = std::conditional_t<kVectorBytes == 64, Shuffle<2>, Spread>;
  using Picker = std::conditional_t<kStored, StoredPicker, Shuffle<4>>;
  static constexpr int kLaneBytes = kStored ? sizeof(T) : sizeof(Real<T>);

 public:
  static constexpr int kStep = L::kStoreLanes;
  using Factors = std::conditional_t<kStored, Raw<kVectorBytes>, Reals<T>>;

  Cycle(const Steps& steps, const Axes& b)
      : blocks(kStep / std::gcd<int64_t>(steps.block, kStep)),
        vectors(blocks * steps.block / kStep),
        suits(b.size[steps.axis] >= blocks) {
    for (int i = 0; suits && i < vectors; ++i) {
      offsets_[i] = kStored ? i * kStep / steps.block * b.stride[steps.axis] : 0;
      pickers_[i] = Picker(kLaneBytes, [&](int lane) {
        const int64_t from = steps.offset(b, i * kStep + lane) - offsets_[i];
        suits &= from < Picker::kBytes / kLaneBytes;
        return from;
      });
    }
  }

  // Calls `f(i, factors)` for each vector of the cycle that starts `at` in `b`.
  template <typename F>
  JAXGRAD_INLINE void for_each(const Reader& b, int64_t at, F f) const {
    const int64_t count = vectors;
    if constexpr (kStored) {
      const RawSource<Picker::kBytes> source(b.data, b.size * kLaneBytes);
      for (int64_t i = 0; i < count; ++i)
        f(i, pickers_[i].pick(source.load((at + offsets_[i]) * kLaneBytes)));
    } else {
      const Reals<T> all = b.source.load(at);
      for (int64_t i = 0; i < count; ++i) f(i, flip_signs<Real<T>>(pickers_[i].pick(all), b.signs));
    }
  }

  // One vector of products, ready to store.
  JAXGRAD_INLINE static auto times(const Reader& a, const T* from, Factors factors) {
    if constexpr (kStored) {
      const auto [a_even, a_odd] = load_even_and_odd(from);
      const auto [b_even, b_odd] = decode_even_and_odd(factors);
      return encode_even_and_odd(a_even * b_even, a_odd * b_odd);
    } else {
      return encode<T>(L::product(a, load(from), factors));
    }
  }

  const int64_t blocks, vectors;
  bool suits;

 private:
  int64_t offsets_[kLanes<T>];
  Picker pickers_[kLanes<T>];
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
