#include "xla_ffi/cpu/conv/transforms.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// Lines of numbers along one axis, and their values at the points.
struct Transform::Pass {
  struct Step {
    int64_t line, points;
  };
  struct Loop {
    int64_t count;
    Step step;
  };
  Floats *line, *points;
  Step along;
  Loop outer, inner;
  int64_t width;
};

namespace {

// The points are 0, pairs of opposite sign, and infinity. With these pairs the error is under half
// of that with the usual 1 and 2, and all their powers are exact in float32.
template <int kPoints>
constexpr std::array<float, 2> kPairs = {kPoints == 6 ? 11.0f / 16 : 1, kPoints == 6 ? 1.5f : 0};

constexpr float power(float base, int exponent) {
  return exponent ? base * power(base, exponent - 1) : 1;
}

// The reciprocal of a point's distances from the others. The filter carries it, being the smallest.
template <int kPoints>
constexpr float weight(int point) {
  const double a = power(kPairs<kPoints>[0], 2), b = power(kPairs<kPoints>[1], 2);
  if (point == kPoints - 1) return 1;
  if (kPoints == 4) return point ? 0.5 : -1;
  return 1 / (point == 0 ? a * b : point <= 2 ? 2 * a * (a - b) : 2 * b * (b - a));
}

// A polynomial's values at the points, and the transpose of that.
template <int kPoints, int kLength, bool kWeighted>
struct Polynomial {
  static constexpr int kLine = kLength;
  static constexpr float factor(int point, int exponent) {
    const float base = point ? kPairs<kPoints>[(point - 1) / 2] : 0;
    return power(base, exponent) * (kWeighted ? weight<kPoints>(point) : 1);
  }

  JAXGRAD_INLINE static void to_points(const Floats* line, Floats* at) {
    constexpr float kAtZero = factor(0, 0);
    at[0] = line[0] * kAtZero;
    unrolled<kPoints / 2 - 1>([&](auto pair) JAXGRAD_INLINE {
      constexpr int kPoint = 2 * pair + 1;
      Floats halves[2];  // The even powers and the odd ones.
      unrolled<kLength>([&](auto j) JAXGRAD_INLINE {
        constexpr float kFactor = factor(kPoint, j);
        halves[j % 2] = j < 2 ? line[j] * kFactor : halves[j % 2] + line[j] * kFactor;
      });
      at[kPoint] = halves[0] + halves[1], at[kPoint + 1] = halves[0] - halves[1];
    });
    at[kPoints - 1] = line[kLength - 1];
  }

  JAXGRAD_INLINE static void from_points(const Floats* at, Floats* line) {
    unrolled<kPoints / 2 - 1>([&](auto pair) JAXGRAD_INLINE {
      constexpr int kPoint = 2 * pair + 1;
      const Floats halves[] = {at[kPoint] + at[kPoint + 1], at[kPoint] - at[kPoint + 1]};
      unrolled<kLength>([&](auto j) JAXGRAD_INLINE {
        constexpr float kFactor = factor(kPoint, j);
        line[j] = pair ? line[j] + halves[j % 2] * kFactor : halves[j % 2] * kFactor;
      });
    });
    constexpr float kAtZero = factor(0, 0);
    line[0] += at[0] * kAtZero;
    line[kLength - 1] += at[kPoints - 1];
  }
};

// Each point's row is the polynomial that is zero at all the other finite points.
template <int kPoints>
struct Window {
  static constexpr int kLine = kPoints;

  JAXGRAD_INLINE static void to_points(const Floats* x, Floats* at) {
    if constexpr (kPoints == 4) {
      at[0] = x[2] - x[0], at[1] = x[2] + x[1], at[2] = x[2] - x[1], at[3] = x[3] - x[1];
    } else {
      constexpr float a = kPairs<6>[0], b = kPairs<6>[1], aa = a * a, bb = b * b;
      const Floats even_a = x[4] - bb * x[2], odd_a = x[3] - bb * x[1];
      const Floats even_b = x[4] - aa * x[2], odd_b = x[3] - aa * x[1];
      at[0] = even_a - aa * (x[2] - bb * x[0]);
      at[1] = even_a + a * odd_a, at[2] = even_a - a * odd_a;
      at[3] = even_b + b * odd_b, at[4] = even_b - b * odd_b;
      at[5] = x[5] - bb * x[3] - aa * odd_a;
    }
  }
};

struct Copy {
  static constexpr int kLine = 1;
  JAXGRAD_INLINE static void to_points(const Floats* line, Floats* at) { *at = *line; }
  JAXGRAD_INLINE static void from_points(const Floats* at, Floats* line) { *line = *at; }
};

// A line may be transformed in place.
template <typename Map, int kPoints, bool kToPoints>
void run_pass(const Transform::Pass& given) {
  const Transform::Pass pass = given;
  for (int64_t i = 0; i < pass.outer.count; ++i) {
    Floats* line = pass.line + i * pass.outer.step.line;
    Floats* points = pass.points + i * pass.outer.step.points;
    for (int64_t j = 0, v = 0; j < pass.inner.count;) {
      Floats numbers[Map::kLine], values[kPoints];
      if constexpr (kToPoints) {
        unrolled<Map::kLine>([&](auto k)
                                 JAXGRAD_INLINE { numbers[k] = line[k * pass.along.line]; });
        Map::to_points(numbers, values);
        unrolled<kPoints>([&](auto k)
                              JAXGRAD_INLINE { points[k * pass.along.points] = values[k]; });
      } else {
        unrolled<kPoints>([&](auto k)
                              JAXGRAD_INLINE { values[k] = points[k * pass.along.points]; });
        Map::from_points(values, numbers);
        unrolled<Map::kLine>([&](auto k)
                                 JAXGRAD_INLINE { line[k * pass.along.line] = numbers[k]; });
      }
      ++line, ++points;
      if (++v < pass.width) continue;
      line += pass.inner.step.line - v, points += pass.inner.step.points - v;
      ++j, v = 0;
    }
  }
}

template <typename Map, int kPoints>
Transform::Axis both_ways(int step) {
  return {kPoints, Map::kLine, step, run_pass<Map, kPoints, true>, run_pass<Map, kPoints, false>};
}

Transform::Axis axis_for(const Filtering& filtering, Role role) {
  Transform::Axis axis = both_ways<Copy, 1>(1);
  unrolled<std::size(kFilterings) - 1>([&](auto i) {
    constexpr int kResults = kFilterings[i + 1].results, kTaps = kFilterings[i + 1].taps;
    constexpr int kPoints = kResults + kTaps - 1;
    if (filtering.results != kResults || filtering.taps != kTaps) return;
    if (role == Role::kX)
      axis = {kPoints, kPoints, kResults, run_pass<Window<kPoints>, kPoints, true>, {}};
    if (role == Role::kY) axis = both_ways<Polynomial<kPoints, kResults, false>, kPoints>(kResults);
    if (role == Role::kFilter) axis = both_ways<Polynomial<kPoints, kTaps, true>, kPoints>(0);
  });
  return axis;
}

}  // namespace

Transform::Transform(const std::array<Filtering, 3>& axes, Role role, bool flipped) {
  for (int a = 0; a < 3; ++a) axes_[a] = axis_for(axes[a], role), axes_[a].flipped = flipped;
}

template <bool kToPoints>
void Transform::apply(const Strip& strip, const Points& points, Floats* room) const {
  const auto& [depth, height, across] = axes_;
  const auto run = [](const Axis& axis, Pass pass) {
    if (axis.flipped)
      pass.line += (axis.length - 1) * pass.along.line, pass.along.line = -pass.along.line;
    (kToPoints ? axis.to_points : axis.from_points)(pass);
  };
  const int64_t pitch = strip.pitch, width = strip.width, length = strip.extent[2];
  const int64_t row = length * pitch, slice = strip.extent[1] * row;
  const Pass::Loop once{1, {}}, positions{strip.extent[1] * length, {pitch, pitch}};
  const Pass deep{strip.stage, strip.stage, {slice, slice}, once, positions, width};

  if (kToPoints && depth.points > 1) run(depth, deep);
  for (int d = 0; d < depth.points; ++d) {
    for (int64_t h = 0; h < strip.rows; ++h) {
      Floats* line = strip.stage + d * slice + h * height.step * row;
      const Pass down{line, room, {row, length * width}, once, {length, {pitch, width}}, width};
      const bool goes_down = height.points > 1;
      const int64_t apart = goes_down ? width : pitch;
      const Pass along{goes_down ? room : line,
                       points.data + d * height.points * across.points * points.point_pitch +
                           h * strip.columns * points.tile_pitch,
                       {apart, points.point_pitch},
                       {height.points, {length * width, across.points * points.point_pitch}},
                       {strip.columns, {across.step * apart, points.tile_pitch}},
                       width};
      if (kToPoints && goes_down) run(height, down);
      run(across, along);
      if (!kToPoints && goes_down) run(height, down);
    }
  }
  if (!kToPoints && depth.points > 1) run(depth, deep);
}

void Transform::to_points(const Strip& strip, const Points& points, Floats* room) const {
  apply<true>(strip, points, room);
}

void Transform::from_points(const Strip& strip, const Points& points, Floats* room) const {
  apply<false>(strip, points, room);
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
