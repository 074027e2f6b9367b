// Sums of products over an innermost axis of a few elements, such as an image's channels.
//
// Adding a step's lanes gives only a few sums. Writing the products out and pooling them gives a
// vector.
#pragma once

#include "xla_ffi/cpu/loops/axis_pass.h"
#include "xla_ffi/cpu/loops/terms/line.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

template <typename T>
class BlockSums {
  using R = Real<T>;

 public:
  static bool suits(const Steps& steps, const Axes& result) {
    return steps.axis == 1 && steps.block <= kMaxBlock && result.stride[0] == 0 &&
           result.stride[1] == 1 && result.size[1] >= kMinBlocks;
  }

  BlockSums(const Steps& steps, const Axes& result)
      : block_(steps.block),
        pass_(Ranges::elements({result.size[1] * block_, result.size[1], block_, block_}), 1,
              kBatch, result.elements() / result.size[1]) {}

  // Sums `blocks` blocks of two factors that are both in place.
  [[gnu::noinline]] void run(const FactorReader<T> a, int64_t a_at, const FactorReader<T> b,
                             int64_t b_at, int64_t blocks, T* to) const {
    constexpr int64_t kAhead = kPrefetchBytes / sizeof(T), kLine = kCacheLineBytes / sizeof(T);
    alignas(kCacheLineBytes) R products[kBatch * kMaxBlock + kLanes<T>];
    Lookahead none{reinterpret_cast<uintptr_t>(products), 0};
    for (int64_t done = 0; done < blocks; done += kBatch) {
      const int64_t count = std::min(kBatch, blocks - done), length = count * block_;
      const int64_t from = done * block_;
      const T *const x = a.data + a_at + from, *const y = b.data + b_at + from;
      int64_t i = 0;
      for (; i + kLine <= length; i += kLine) {
        prefetch_at(x, i + kAhead);
        prefetch_at(y, i + kAhead);
#pragma GCC unroll 8
        for (int j = 0; j < kLine; j += kLanes<T>)
          store(products + i + j, load(x + i + j) * load(y + i + j));
      }
      for (; i < length; i += kLanes<T>)
        store(products + i, a.source.load(a_at + from + i) * b.source.load(b_at + from + i));
      pass_.run(products, length, to + done, {1, {0, length}, {0, count}}, one_, none, false);
    }
  }

 private:
  // Longer blocks fill a vector well enough by themselves.
  static constexpr int64_t kMaxBlock = kLanes<T> - 1;
  static constexpr int64_t kMinBlocks = 128;  // Enough to hide the start of a pass.
  static constexpr int64_t kBatch = 256;      // The products of so many stay in the L1 cache.

  const int64_t block_;
  const AxisPass<R> pass_;
  const Divisor<R> one_{1};
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
