// A stage holds a tile of a map in the workspace: widened, padded, and with a few whole vectors for
// each position. Whatever the layout and the dtype, a loop over windows then needs no checks.
#pragma once

#include <array>
#include <span>

#include "xla_ffi/cpu/simd/transpose.h"
#include "xla_ffi/plan/walk.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// One number for each of three axes, the outermost first.
struct Triple {
  int64_t at[3];
  int64_t& operator[](int axis) { return at[axis]; }
  int64_t operator[](int axis) const { return at[axis]; }
  int64_t volume() const { return at[0] * at[1] * at[2]; }
};

template <typename F>
Triple for_axes(const F& f) {
  return {f(0), f(1), f(2)};
}

// Positions of a map. They may lie outside it.
struct Region {
  Triple begin, extent;
};

// The regions of at most `tile` positions that cover `size`, row by row.
class Cover {
 public:
  Cover(const Triple& size, const Triple& tile)
      : size_(size),
        tile_(tile),
        pieces_(for_axes([&](int a) { return ceil_div(size[a], tile[a]); })) {}
  int64_t count() const { return pieces_.volume(); }
  Region operator[](int64_t i) const {
    Region region;
    for (int a = 2; a >= 0; i /= pieces_[a--]) {
      region.begin[a] = i % pieces_[a] * tile_[a];
      region.extent[a] = std::min(tile_[a], size_[a] - region.begin[a]);
    }
    return region;
  }

 private:
  Triple size_, tile_, pieces_;
};

// Maps that lie in one array. Strides count elements.
struct Maps {
  DType dtype;
  void* data;
  Triple size;
  int64_t position_stride;
};

// Maps at equal distances, one for each lane.
struct Channels {
  int64_t offset, stride, count;
};

// The most vectors that a position has, so that a loop can keep them in registers.
inline constexpr int kMaxWidth = 4;

template <typename F>
JAXGRAD_INLINE inline void visit_width(int width, const F& f) {
  unrolled<kMaxWidth>([&]<int I>(std::integral_constant<int, I>) JAXGRAD_INLINE {
    if (width == I + 1) f(std::integral_constant<int, I + 1>{});
  });
}

// The pitches of a stage that has its positions in order, `pitch` vectors apart.
inline Triple pitches_of(const Triple& extent, int64_t pitch) {
  return {extent[1] * extent[2] * pitch, extent[2] * pitch, pitch};
}

// A step along an axis of the region is that axis's pitch in the stage, in vectors. Lanes past the
// last channel hold a channel or zero, and positions outside the map hold `padding`.
void load_stage(const Maps& maps, const Channels& channels, const Region& region, void* stage,
                const Triple& pitches, double padding = 0);
void store_stage(const Maps& maps, const Channels& channels, const Region& region, void* stage,
                 const Triple& pitches);

inline void load_stage(const Maps& maps, const Channels& channels, const Region& region,
                       void* stage, int64_t pitch, double padding = 0) {
  load_stage(maps, channels, region, stage, pitches_of(region.extent, pitch), padding);
}
inline void store_stage(const Maps& maps, const Channels& channels, const Region& region,
                        void* stage, int64_t pitch) {
  store_stage(maps, channels, region, stage, pitches_of(region.extent, pitch));
}

// Where channels are too few to fill a vector, each lane has a tile of its own, and each channel a
// vector. All `position_stride` channels are moved. The padding is zero.
struct LaneTile {
  int64_t offset;
  Triple begin;
};
void load_stage(const Maps& maps, std::span<const LaneTile> tiles, const Triple& extent,
                void* stage);
void store_stage(const Maps& maps, std::span<const LaneTile> tiles, const Triple& extent,
                 void* stage);

// How large a tile of results may be.
struct TileLimits {
  Triple count;  // Of all results.
  // Along each axis, n results read about `n * step + halo` positions.
  double step[3], halo[3];
  Triple multiple;  // What an extent should be a multiple of, if it is not the whole.
  int64_t most_read, most_results;
  int64_t position_bytes;  // What one position adds to a run of memory, or 0 if runs do not grow.
  int64_t wanted_tiles;    // To keep threads and lanes busy.
};

// The tile that reads the least again, in the longest runs. One result may exceed `most_read`.
Triple choose_tile(const TileLimits& limits);

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
