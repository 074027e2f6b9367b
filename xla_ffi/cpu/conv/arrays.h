// How the arrays of a convolution move to and from stages, for direct sums and minimal filtering.
#pragma once

#include "xla_ffi/cpu/loops/prefetcher.h"
#include "xla_ffi/cpu/runtime/threads.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// The place in the batch of an example that uses a set's filter.
int64_t example_of(const Convolution& conv, int64_t set, int64_t sharer);

// x, or an array of the shape of y.
class Batch {
 public:
  static Batch of_x(const Convolution& conv);
  static Batch like_y(const Convolution& conv, void* data);

  // `channels` counts whole channels. A position has `width` vectors in the stage.
  void load(int64_t example, const Channels& channels, const Region& region, void* stage,
            int64_t width) const {
    load_stage(maps, placed(example, channels), region, stage, width);
  }
  void store(int64_t example, const Channels& channels, const Region& region, void* stage,
             int64_t width) const {
    store_stage(maps, placed(example, channels), region, stage, width);
  }
  void prefetch(int64_t example, const Channels& channels, const Region& region,
                Prefetcher& ahead) const {
    ahead.add(maps, placed(example, channels), region);
  }
  Channels placed(int64_t example, const Channels& channels) const {
    return {example * per_example + channels.offset * per_channel, channels.stride * per_channel,
            channels.count};
  }

  Maps maps;
  int64_t per_example, per_channel;
};

// A filter and its bias: the call's own, or a part of their gradients.
struct Weights {
  DType dtype;
  void *filter, *bias;

  static Weights of(const Convolution& conv) { return {conv.dtype, conv.filter, conv.bias}; }
};

// A piece of a filter. Its stage has `width` vectors for each input of each tap, as they are
// stored.
struct FilterPiece {
  int64_t set;
  Region taps;
  int64_t input, depth;
  Channels outputs;
  int64_t width;
};

template <bool kLoads>
void move_filter(const Convolution& conv, const Weights& weights, const FilterPiece& piece,
                 void* stage);
void prefetch_filter(const Convolution& conv, const Weights& weights, const FilterPiece& piece,
                     Prefetcher& ahead);
template <bool kLoads>
void move_bias(const Convolution& conv, const Weights& weights, int64_t set,
               const Channels& outputs, void* stage);

// Adds a bias and a residual to the sums in a stage, unless they are null, and may rectify them.
template <typename R>
void finish(Vector<R>* sums, int64_t positions, int64_t width, const Vector<R>* bias,
            const Vector<R>* residual, bool rectifies) {
  if (!bias && !residual && !rectifies) return;
  for (int64_t i = 0; i < positions * width; i += width) {
    for (int64_t v = 0; v < width; ++v) {
      Vector<R> y = sums[i + v];
      if (bias) y += bias[v];
      if (residual) y += residual[i + v];
      sums[i + v] = rectifies ? (y <= 0 ? Vector<R>{} : y) : y;  // A NaN stays.
    }
  }
}

// Adds up the positions of a stage, for a bias's gradient.
template <typename R>
void add_positions(const Vector<R>* stage, int64_t positions, int64_t width, Total<R>* sums) {
  for (int64_t v = 0; v < width; ++v) {
    Vector<R> sum{};
    for (int64_t i = 0; i < positions; ++i) sum += stage[i * width + v];
    sums[v].add(sum);
  }
}

// The gradients are summed over the batch in parts, as far as the scratch holds those.
class Parts {
 public:
  Parts(const ConvFilterGradPlan& plan, int64_t wanted);

  int64_t count() const { return count_; }
  Weights operator[](int64_t part) const;
  void add_up(const Threads& threads) const;

 private:
  const ConvFilterGradPlan& plan_;
  int64_t filter_size_, bias_size_, item_bytes_, count_;
};

// A gradient is cut into about so many tasks, whatever the threads, since that orders its sums.
inline constexpr int64_t kGradientTasks = 32;

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
