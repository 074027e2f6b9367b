// Minimal filtering (Winograd; Lavin and Gray, 2016). Along one axis, m results of r taps are a
// product of polynomials, which n = m + r - 1 multiplications give: one at each of n points.
//
// At the points, x, the filter and y each become n numbers, and any one of the three is the product
// of the other two. So a filter's gradient takes the same transforms as the convolution.
#pragma once

#include "xla_ffi/cpu/loops/stage.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// F(results, taps) along one axis. It has 1, 4 or 6 points.
struct Filtering {
  int results = 1, taps = 1;
  int points() const { return results + taps - 1; }
};
inline constexpr Filtering kFilterings[] = {{1, 1}, {4, 3}, {2, 3}, {3, 4}, {2, 5}};

enum class Role { kX, kFilter, kY };

// Tiles that lie side by side in a stage, one deep. Distances count vectors.
struct Strip {
  Floats* stage;  // With room for as many slices as the first axis has points.
  Triple extent;
  int64_t pitch;
  int64_t rows, columns;
  int64_t width;  // The vectors of a position that take part.
};

// Where the same tiles lie once they are transformed.
struct Points {
  Floats* data;
  int64_t point_pitch, tile_pitch;
};

// The transform of one of the three arrays.
class Transform {
 public:
  // A filter may be staged in reverse along every axis.
  Transform(const std::array<Filtering, 3>& axes, Role role, bool flipped = false);

  // `room` holds a row of the strip for each point of the second axis.
  void to_points(const Strip& strip, const Points& points, Floats* room) const;
  // The transpose of that. There is none for x.
  void from_points(const Strip& strip, const Points& points, Floats* room) const;

  struct Pass;
  struct Axis {
    int points, length, step;  // Of a line, and between tiles.
    void (*to_points)(const Pass&);
    void (*from_points)(const Pass&);
    bool flipped = false;
  };

 private:
  template <bool kToPoints>
  void apply(const Strip& strip, const Points& points, Floats* room) const;

  Axis axes_[3];
};

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
