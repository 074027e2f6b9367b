// The loops of normalization over one tile of lines. The statistics have a number for each line or
// one for each column, and so do the weights. The four combinations are:
//
//                          weights by line             weights by column
//   statistics by line     channels first              layer norm
//   statistics by column   layer norm across an axis   channels last
#pragma once

#include "xla_ffi/cpu/loops/lines.h"
#include "xla_ffi/cpu/simd/transpose.h"

namespace jaxgrad::cpu::JAXGRAD_ISA::norm {

using Activation = Normalization::Activation;

// With d = x - mean:  y = d * rstd * scale + bias,  dx = dy * rstd * scale + d * slope + offset.
struct Coefficients {
  float *mean, *rstd, *slope, *offset;
  const float *scale, *bias;

  static Coefficients in(Arena& arena, int64_t count) {
    return {arena.take(count), arena.take(count), arena.take(count), arena.take(count), {}, {}};
  }
  Coefficients from(int64_t i) const {
    return {mean + i, rstd + i, slope + i, offset + i, scale + i, bias + i};
  }

  void set_statistics(int64_t i, float centre, float variance, float epsilon) const {
    mean[i] = centre, rstd[i] = 1 / std::sqrt(variance + epsilon);
  }
  // From the means of dy * scale and of dy * scale * d.
  void set_gradient(int64_t i, double plain, double with_d, bool centres) const {
    const double r = rstd[i];
    slope[i] = static_cast<float>(-with_d * r * r * r);
    offset[i] = centres ? static_cast<float>(-plain * r) : 0;
  }
};

// Two sums for each line or for each column. Those down a column are kept in float for a few rows.
class Sums {
 public:
  Sums(Arena& arena, int64_t count)
      : first(arena.take<double>(padded(count))),
        second(arena.take<double>(padded(count))),
        recent{arena.take(padded(count)), arena.take(padded(count))} {}

  void clear(int64_t count, bool by_column) {
    columns_ = by_column ? padded(count) : 0, rows_ = 0;
    for (double* sums : {first, second}) std::memset(sums, 0, padded(count) * sizeof(double));
    if (!by_column) return;
    for (float* sums : recent) std::memset(sums, 0, columns_ * sizeof(float));
  }
  void added(int64_t rows) {
    if ((rows_ += rows) >= kMostRows) settle();
  }
  // Moves the recent sums into `first` and `second`.
  void settle();

  double *first, *second;
  float* recent[2];

 private:
  static constexpr int64_t kMostRows = 64;
  int64_t columns_ = 0, rows_ = 0;
};

// The sums of x - shift and of its square give the mean and the variance. Any shift would do, but
// one that is far from the mean, beside the deviation, costs accuracy.
struct Moments {
  double mean, variance;
  bool is_accurate;

  Moments(float shift, double first, double second, double inverse_count) {
    const double bias = first * inverse_count;
    mean = shift + bias, variance = second * inverse_count - bias * bias;
    is_accurate = bias * bias <= variance && variance < kInfinity;
    if (variance < 0) variance = 0;
  }
  float as_shift() const { return std::isfinite(mean) ? static_cast<float>(mean) : 0; }
};

// What a loop reads and writes. `other` is the residual or the addend, if there is one.
struct Tile {
  int64_t rows, width;
  Lines x, dy, other, result;
  int64_t ahead;  // The distance to the elements that the next tile will read.
  Activation activation;
  bool bypass;
};

// Each thread's buffers for the dtypes that are not float32.
class Tiles {
 public:
  Tiles(Arena& arena, int64_t size)
      : buffers_{arena.take(size), arena.take(size), arena.take(size), arena.take(size)} {}

  Tile inputs(const NormPlan& plan, const Extent& at) const { return with_x(plan, at); }
  Tile inputs(const NormGradPlan& plan, const Extent& at) const {
    Tile tile = with_x(plan, at);
    tile.dy = read_lines(plan.dy, at, buffers_[1]);
    return tile;
  }
  void add_result(Tile& tile, const Typed& other, const Typed& result, const Extent& at) const {
    tile.other = read_lines(other, at, buffers_[2]);
    tile.result = lines_for(result, at, buffers_[3]);
  }

 private:
  Tile with_x(const Normalization& plan, const Extent& at) const {
    const Lines x = read_lines(plan.x, at, buffers_[0]);
    return {at.rows, at.width, x, {}, {}, {}, at.rows * at.pitch, plan.activation, false};
  }
  float* buffers_[4];
};

// Sums by line go to entry `first` and those after it.
template <bool kStatisticsByLine, bool kWeightsByLine>
struct Loops {
  // Adds up x - mean and its square.
  static void add_moments(const Tile& tile, const float* mean, Sums& sums, int64_t first);
  static void normalize(const Tile& tile, const Coefficients& c);
  // Adds up dy and dy * d for the weights, and the same times the scale for the statistics. Where
  // those run across each other, the weights' second sum has the factor rstd. Where they run alike,
  // there are only the weights' sums.
  static void add_gradients(const Tile& tile, const Coefficients& c, Sums& of_weights,
                            Sums& of_statistics, int64_t first);
  static void gradient(const Tile& tile, const Coefficients& c);
};

inline int64_t size_of(const Normalization& plan) {
  return plan.sets.size() * plan.rows * plan.groups * plan.members * plan.run;
}
inline int64_t traffic_of(const NormPlan& plan) {
  return size_of(plan) * (item_bytes(plan.x) + item_bytes(plan.residual) + item_bytes(plan.y));
}
inline int64_t traffic_of(const NormGradPlan& plan) {
  return size_of(plan) *
         (item_bytes(plan.x) + item_bytes(plan.dy) + item_bytes(plan.addend) + item_bytes(plan.dx));
}

// Where a set's weights begin.
inline int64_t weights_of(const Normalization& plan, int64_t set) {
  int64_t index = 0;
  for (int a = 0; a < plan.sets.rank; set /= plan.sets.axes[a++].size)
    index += set % plan.sets.axes[a].size * plan.sets.axes[a].stride[0];
  return index * plan.groups * plan.members;
}

// The weights' gradients, as each part of each set adds to them. The parts depend on the shape
// alone, so the sums do not depend on the threads.
class WeightGradients {
 public:
  WeightGradients(const NormGradPlan& plan, int64_t parts);
  ~WeightGradients() { delete[] sums_; }
  WeightGradients(const WeightGradients&) = delete;

  double* of_bias(int64_t set, int64_t part) const {
    return sums_ + (set * parts_ + part) * 2 * channels_;
  }
  double* of_scale(int64_t set, int64_t part) const { return of_bias(set, part) + channels_; }
  void write() const;

 private:
  const NormGradPlan& plan_;
  int64_t parts_, channels_;
  double* sums_;
};

// The two ways through an array: for layer norm, and for statistics that span runs and rows.
void run_on_members(const NormPlan& plan, const Threads& threads);
void run_on_members(const NormGradPlan& plan, const Threads& threads);
void run_on_channels(const NormPlan& plan, const Threads& threads);
void run_on_channels(const NormGradPlan& plan, const Threads& threads);

}  // namespace jaxgrad::cpu::JAXGRAD_ISA::norm
