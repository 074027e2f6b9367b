#include "xla_ffi/cpu/loops/stage.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// The part of a region that lies in the map, counted from the region's corner.
struct Inside {
  Triple begin, end;

  Inside(const Triple& size, const Region& region) {
    for (int a = 0; a < 3; ++a) {
      begin[a] = std::clamp<int64_t>(-region.begin[a], 0, region.extent[a]);
      end[a] = std::clamp(size[a] - region.begin[a], begin[a], region.extent[a]);
    }
  }
  bool has_row(int64_t d, int64_t h) const {
    return begin[0] <= d && d < end[0] && begin[1] <= h && h < end[1] && begin[2] < end[2];
  }
};

int64_t position(const Triple& size, const Triple& corner, int64_t d, int64_t h, int64_t w) {
  return ((corner[0] + d) * size[1] + corner[1] + h) * size[2] + corner[2] + w;
}

template <typename R>
void pad(const Inside& inside, const Triple& extent, Vector<R>* stage, const Triple& pitches,
         int64_t width, double padding) {
  const Vector<R> value = static_cast<R>(padding) - Vector<R>{};
  for (int64_t d = 0; d < extent[0]; ++d) {
    for (int64_t h = 0; h < extent[1]; ++h) {
      Vector<R>* row = stage + d * pitches[0] + h * pitches[1];
      const auto fill = [&](int64_t begin, int64_t end) {
        for (int64_t w = begin; w < end; ++w) {
          for (int64_t v = 0; v < width; ++v) row[w * pitches[2] + v] = value;
        }
      };
      const bool has_row = inside.has_row(d, h);
      fill(0, has_row ? inside.begin[2] : extent[2]);
      if (has_row) fill(inside.end[2], extent[2]);
    }
  }
}

// Channels lie side by side. `remaining` counts the positions from here to the map's end.
template <bool kLoads, typename T>
void move_adjacent(T* row, int64_t stride, int64_t length, int64_t channels, Reals<T>* stage,
                   int64_t pitch, int64_t remaining = 0) {
  const int64_t whole = channels / kLanes<T>, rest = channels % kLanes<T>;
  // Never past the map: a page that is not mapped costs a walk of the page tables each time.
  const int64_t ahead = kPrefetchBytes / std::max<int64_t>(channels * sizeof(T), kCacheLineBytes);
  for (int64_t w = 0; w < length; ++w, row += stride, stage += pitch) {
    const int64_t distance = w + ahead < remaining ? ahead * stride : 0;
    for (int64_t v = 0; v < whole; ++v) {
      prefetch_at(row, distance, v * kLanes<T>);
      if constexpr (kLoads) {
        stage[v] = load(row + v * kLanes<T>);
      } else {
        store(row + v * kLanes<T>, stage[v]);
      }
    }
    if (!rest) continue;
    if constexpr (kLoads) {
      stage[whole] = load(row + whole * kLanes<T>, rest);
    } else {
      // Where the positions lie end to end, the next covers the excess of a whole vector.
      const bool covered = stride == channels && (length - 1 - w) * stride + rest >= kLanes<T>;
      store(row + whole * kLanes<T>, stage[whole], covered ? kLanes<T> : rest);
    }
  }
}

// Neither channels nor positions do.
template <bool kLoads, typename T>
void move_apart(T* row, int64_t stride, int64_t length, const Channels& channels, Reals<T>* stage,
                int64_t pitch) {
  // A position's channels go through a row of their own, which is read only once it has settled.
  constexpr int kBatch = 8, kRoom = kMaxWidth * kLanes<T>;
  T packed[kBatch * kRoom];
  for (int64_t w = 0; w < length; w += kBatch) {
    const int64_t batch = std::min<int64_t>(kBatch, length - w);
    if (!kLoads)
      move_adjacent<false>(packed, kRoom, batch, channels.count, stage + w * pitch, pitch);
    for (int64_t i = 0; i < batch; ++i) {
      T *at = row + (w + i) * stride, *own = packed + i * kRoom;
#pragma GCC unroll 4
      for (int64_t c = 0; c < channels.count; ++c) {
        (kLoads ? own[c] : at[c * channels.stride]) = kLoads ? at[c * channels.stride] : own[c];
      }
    }
    if (kLoads) move_adjacent<true>(packed, kRoom, batch, channels.count, stage + w * pitch, pitch);
  }
}

// Where the positions of a run go in a stage whose rows may be longer than the map's.
struct Cursor {
  int64_t pitch, row_length, row_skip, column = 0, at = 0;

  JAXGRAD_INLINE int64_t next() {
    const int64_t now = at;
    at += pitch;
    if (++column == row_length) column = 0, at += row_skip;
    return now;
  }

  // Passes so many positions, if they are evenly spaced.
  JAXGRAD_INLINE bool skip(int64_t count) {
    if (row_skip && column + count > row_length) return false;
    at += count * pitch;
    if ((column += count) == row_length) column = 0, at += row_skip;
    return true;
  }

  void go_to(int64_t position) {
    const int64_t rows = row_skip ? position / row_length : 0;
    column = position - rows * row_length, at = position * pitch + rows * row_skip;
  }
};

constexpr int64_t kRunAheadBytes = 4 * kCacheLineBytes;

// Each lane has a run of `length` elements. Lanes past `lanes` must repeat the last run.
template <bool kLoads, typename T>
[[gnu::noinline]] void move_runs(T* const (&runs)[kLanes<T>], int64_t lanes, int64_t length,
                                 Reals<T>* stage, Cursor cursor,
                                 int64_t ahead = kRunAheadBytes / sizeof(T)) {
  constexpr int kSide = kLanes<T>;
  Reals<T> square[kSide];
  if (length < kSide) {
    unrolled<kSide>([&](auto k) JAXGRAD_INLINE {
      prefetch_at(runs[k], ahead);
      square[k] = kLoads ? load(runs[k], length) : k < length ? stage[cursor.next()] : Reals<T>{};
    });
    transpose<Real<T>>(square);
    return unrolled<kSide>([&](auto k) JAXGRAD_INLINE {
      if (kLoads && k < length) stage[cursor.next()] = square[k];
      if (!kLoads && k < lanes) store(runs[k], square[k], length);
    });
  }
  int64_t even[kSide], uneven[kSide];
  for (int k = 0; k < kSide; ++k) even[k] = k * cursor.pitch * kVectorBytes;
  for (int64_t i = 0; i < length; i += kSide) {
    // The last square overlaps the one before.
    if (i + kSide > length) cursor.go_to(i = length - kSide);
    std::byte* const first = reinterpret_cast<std::byte*>(stage + cursor.at);
    const int64_t* places = even;
    if (!cursor.skip(kSide)) {
      const int64_t origin = cursor.at;
      for (int64_t& place : uneven) place = (cursor.next() - origin) * kVectorBytes;
      places = uneven;
    }
    const auto staged = [&](int k) JAXGRAD_INLINE {
      return reinterpret_cast<Reals<T>*>(first + places[k]);
    };
    unrolled<kSide>([&](auto k) JAXGRAD_INLINE {
      prefetch_at(runs[k], ahead + i);
      square[k] = kLoads ? load(runs[k] + i) : *staged(k);
    });
    transpose<Real<T>>(square);
    unrolled<kSide>([&](auto turn) JAXGRAD_INLINE {
      constexpr int k = kSide - 1 - turn;  // So that a lane overwrites those that repeat its run.
      if constexpr (kLoads) {
        *staged(k) = square[k];
      } else {
        store(runs[k] + i, square[k]);
      }
    });
  }
}

template <bool kLoads, typename T>
void move_channels(const Maps& maps, const Channels& channels, const Region& region,
                   Reals<T>* stage, const Triple& pitches, double padding) {
  const Inside inside(maps.size, region);
  const Triple& extent = region.extent;
  const int64_t width = ceil_div(channels.count, kLanes<T>), pitch = pitches[2],
                length = inside.end[2] - inside.begin[2];
  const bool is_inside = length == extent[2] && inside.end[1] - inside.begin[1] == extent[1] &&
                         inside.end[0] - inside.begin[0] == extent[0];
  if (kLoads && !is_inside) pad<Real<T>>(inside, extent, stage, pitches, width, padding);
  if (length == 0) return;

  const bool adjacent = channels.stride == 1 || channels.count == 1;
  const bool transposes = !adjacent && maps.position_stride == 1;
  // Whole rows follow each other in memory, and so do whole slices.
  const int64_t height = inside.end[1] - inside.begin[1];
  const bool joins = length == maps.size[2] && (transposes || length * pitch == pitches[1]);
  const int64_t rows = joins ? height : 1;
  const int64_t slices = joins && height == maps.size[1] && height * pitches[1] == pitches[0]
                             ? inside.end[0] - inside.begin[0]
                             : 1;
  const int64_t run = slices * rows * length;
  // Small maps end before a prefetch along them would help, and the next maps are wanted next.
  const int64_t ahead = channels.stride * int64_t{sizeof(T)} <= 4 * kPrefetchBytes
                            ? channels.count * channels.stride
                            : kRunAheadBytes / sizeof(T);
  for (int64_t d = inside.begin[0]; d < inside.end[0]; d += slices) {
    for (int64_t h = inside.begin[1]; h < inside.end[1]; h += rows) {
      const int64_t first = position(maps.size, region.begin, d, h, inside.begin[2]);
      T* row = static_cast<T*>(maps.data) + channels.offset + first * maps.position_stride;
      Reals<T>* to = stage + d * pitches[0] + h * pitches[1] + inside.begin[2] * pitch;
      if (adjacent) {
        move_adjacent<kLoads>(row, maps.position_stride, run, channels.count, to, pitch,
                              maps.size.volume() - first);
      } else if (!transposes) {
        move_apart<kLoads>(row, maps.position_stride, run, channels, to, pitch);
      } else {
        for (int64_t v = 0, c = 0; v < width; ++v, c += kLanes<T>) {
          T* runs[kLanes<T>];
          for (int k = 0; k < kLanes<T>; ++k)
            runs[k] = row + std::min(c + k, channels.count - 1) * channels.stride;
          move_runs<kLoads, T>(runs, channels.count - c, run, to + v,
                               {pitch, length, pitches[1] - length * pitch}, ahead);
        }
      }
    }
  }
}

template <bool kLoads, typename T>
void move_tiles(const Maps& maps, std::span<const LaneTile> tiles, const Triple& extent,
                Reals<T>* stage) {
  constexpr int64_t kPiece = 256;
  static constexpr T kZeros[kPiece] = {};
  const int64_t channels = maps.position_stride, length = extent[2] * channels;
  const int64_t row_length = maps.size[2] * channels, lanes = tiles.size();
  for (int64_t d = 0; d < extent[0]; ++d) {
    for (int64_t h = 0; h < extent[1]; ++h, stage += length) {
      // The row is cut wherever a lane enters or leaves its map.
      for (int64_t begin = 0, end; begin < length; begin = end) {
        T* runs[kLanes<T>];
        end = length;
        bool any = false;
        for (int k = 0; k < kLanes<T>; ++k) {
          const auto& [offset, corner] = tiles[std::min<int64_t>(k, lanes - 1)];
          const int64_t w = corner[2] * channels + begin;
          const bool has_row =
              static_cast<uint64_t>(corner[0] + d) < static_cast<uint64_t>(maps.size[0]) &&
              static_cast<uint64_t>(corner[1] + h) < static_cast<uint64_t>(maps.size[1]);
          if (has_row && 0 <= w && w < row_length) {
            runs[k] = static_cast<T*>(maps.data) + offset +
                      position(maps.size, corner, d, h, 0) * channels + begin;
            end = std::min(end, begin + row_length - w);
            any = true;
          } else {  // A tile that is stored never overhangs.
            runs[k] = const_cast<T*>(kZeros);
            end = std::min(end, begin + (has_row && w < 0 ? std::min(-w, kPiece) : kPiece));
          }
        }
        if (any) {
          move_runs<kLoads, T>(runs, lanes, end - begin, stage + begin, {1, 0, 0});
        } else {
          std::memset(stage + begin, 0, (end - begin) * kVectorBytes);
        }
      }
    }
  }
}

}  // namespace

void load_stage(const Maps& maps, const Channels& channels, const Region& region, void* stage,
                const Triple& pitches, double padding) {
  visit_real(maps.dtype, [&]<typename T>(T) {
    move_channels<true, T>(maps, channels, region, static_cast<Reals<T>*>(stage), pitches, padding);
  });
}

void store_stage(const Maps& maps, const Channels& channels, const Region& region, void* stage,
                 const Triple& pitches) {
  visit_real(maps.dtype, [&]<typename T>(T) {
    move_channels<false, T>(maps, channels, region, static_cast<Reals<T>*>(stage), pitches, 0);
  });
}

void load_stage(const Maps& maps, std::span<const LaneTile> tiles, const Triple& extent,
                void* stage) {
  visit_real(maps.dtype, [&]<typename T>(T) {
    move_tiles<true, T>(maps, tiles, extent, static_cast<Reals<T>*>(stage));
  });
}

void store_stage(const Maps& maps, std::span<const LaneTile> tiles, const Triple& extent,
                 void* stage) {
  visit_real(maps.dtype, [&]<typename T>(T) {
    move_tiles<false, T>(maps, tiles, extent, static_cast<Reals<T>*>(stage));
  });
}

Triple choose_tile(const TileLimits& limits) {
  // Starting a run of memory costs about as much as reading this much more of it.
  constexpr double kRunBytes = 256;
  // Below this, a tile is not cut for the sake of having more.
  constexpr int64_t kFewResults = 128;

  const auto read = [&](const Triple& tile) {
    double positions = 1;
    for (int a = 0; a < 3; ++a) positions *= tile[a] * limits.step[a] + limits.halo[a];
    return positions;
  };
  const auto cost = [&](const Triple& tile) {
    const double run = tile[2] * limits.position_bytes;
    return read(tile) / tile.volume() * (run ? 1 + kRunBytes / run : 1);
  };
  for (Triple tile = limits.count;;) {
    const bool fits = read(tile) <= limits.most_read && tile.volume() <= limits.most_results;
    const bool enough =
        tile.volume() < 2 * kFewResults || Cover(limits.count, tile).count() >= limits.wanted_tiles;
    if ((fits && enough) || tile.volume() == 1) return tile;

    // Cuts the axis that costs the least for what it saves.
    Triple best = tile;
    double least = INFINITY;
    for (int a = 0; a < 3; ++a) {
      if (tile[a] == 1) continue;
      const int64_t pieces = ceil_div(limits.count[a], tile[a]), unit = limits.multiple[a];
      Triple cut = tile;
      cut[a] = std::min(ceil_div(limits.count[a], pieces + 1 + pieces / 4), tile[a] - 1);
      if (cut[a] > unit) cut[a] -= cut[a] % unit;
      const double price =
          (cost(cut) / cost(tile) - 1) / (static_cast<double>(tile[a]) / cut[a] - 1);
      if (price < least - 1e-9) best = cut, least = price;
    }
    tile = best;
  }
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
