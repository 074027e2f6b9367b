// Cuts a convolution into pieces that fit the workspace: y into tiles and blocks of channels, and
// each of their sums into slices of x's channels and regions of the filter.
#pragma once

#include "xla_ffi/cpu/conv/arrays.h"
#include "xla_ffi/cpu/loops/products.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// The room for each stage.
inline constexpr int64_t kXBytes = 224 << 10, kYBytes = 128 << 10, kFilterBytes = 112 << 10;

// What a vector's lanes hold.
enum class Lanes {
  kOutputs,  // The output channels of one group: for dense convolutions.
  kGroups,   // One channel of each of several groups: for depthwise ones.
  kTiles,    // Tiles of one channel: where there are too few channels for either.
};

Lanes choose_lanes(const Convolution& conv);

// Tiles of y of one extent, which are computed together. There are several with kTiles, and
// with kOutputs where they are small maps.
struct Bundle {
  static constexpr int kMostTiles = 32;

  int count;
  Triple extent;
  struct {
    int64_t example;
    Triple begin;
  } tiles[kMostTiles];
};

// The channels of a block of y, and of a slice of x that goes into it.
struct Slice {
  int width, x_width;
  int64_t first_y, y_stride, count;
  int64_t first_x, x_stride, x_count;
  int64_t input, depth;  // The filter's inputs that it covers.
};

class Schedule {
 public:
  // It tries to have `wanted` bundles and blocks in all.
  Schedule(const Convolution& conv, int64_t wanted);

  const Convolution& conv;
  const Lanes lanes;
  const int vector_lanes;

  int64_t bundles() const { return ends_[7]; }  // Of each set.
  int64_t blocks() const { return blocks_; }
  int64_t slices() const { return ceil_div(conv.inputs, depth_); }
  Cover filter_regions() const;

  Bundle bundle(int64_t set, int64_t index) const;
  Slice slice(int64_t block, int64_t index) const;

  // What all of it costs, as bytes of memory that take as long to move.
  int64_t cost() const;

 private:
  Triple tiles_of_kind(int kind) const;

  int64_t channels_, depth_, blocks_;  // The channels of a block, and the inputs of a slice.
  Triple tile_, taps_;
  int per_bundle_ = 1;
  // A tile's kind has a bit for each axis along which it is cut short. Bundles are ordered by kind.
  int64_t ends_[8];
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
