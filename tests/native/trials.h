// Random calls of each kernel, with the results that they should give, worked out naively.
#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "tests/native/tensor.h"

namespace jaxgrad::fuzz {

struct Trial {
  std::string kernel;
  std::vector<Tensor> operands, results;
  std::vector<Shape> attributes;
  std::vector<double> reals;
  bool has_scratch = false;
  int64_t least_scratch = 0;
  // For a kernel that only moves: the operand's element for each of the result's. Otherwise,
  // values.
  std::vector<int64_t> sources;
  std::vector<std::vector<Number>> values;
  double slack = 0;  // For terms that are rounded before they are added, in units of epsilon.
};

class Trials {
 public:
  explicit Trials(uint64_t seed) : random_(seed) {
    // Most are small. One in 64 is large enough for threads, boxes and tiles.
    budget_ = below(64) == 0 ? 400000 : below(8) == 0 ? 20000 : 1500;
  }

  static constexpr int kKinds = 19;
  Trial make(int kind) {
    switch (kind) {
      case 0:
        return expand(false);
      case 1:
        return expand(true);
      case 2:
        return reverse();
      case 3:
        return multiply();
      case 4:
        return multiply_grad();
      case 5:
        return ragged(false);
      case 6:
        return ragged(true);
      case 7:
        return hermitian(false);
      case 8:
        return hermitian(true);
      case 9:
        return pool(false);
      case 10:
        return pool(true);
      case 11:
        return max_pool(false);
      case 12:
        return max_pool(true);
      case 13:
        return conv(false);
      case 14:
        return conv(true);
      case 15:
        return edges("edge_sum_v1");
      case 16:
        return edges("edge_take_v1");
      case 17:
        return edges("edge_dots_v1");
      default:
        return resize();
    }
  }

  int64_t below(int64_t n) { return static_cast<int64_t>(random_() % n); }

 protected:
  Type inexact() {
    constexpr Type kTypes[] = {{DType::kF16, 2}, {DType::kBF16, 2}, {DType::kF32, 4},
                               {DType::kF64, 8}, {DType::kC64, 8},  {DType::kC128, 16}};
    return kTypes[below(6)];
  }
  Type real() { return inexact().real(); }
  Type movable() { return {DType::kOther, 1 << below(5)}; }

  // Axes are tiny, about a vector, or as long as the budget allows.
  Shape shape(int64_t rank) {
    Shape sizes;
    for (int64_t room = budget_; static_cast<int64_t>(sizes.size()) < rank; room /= sizes.back()) {
      const int64_t kind = static_cast<int64_t>(sizes.size()) + 1 == rank ? 3 : below(4);
      sizes.push_back(1 + below(std::min(room, kind < 2 ? 4 : kind == 2 ? 70 : room)));
    }
    std::shuffle(sizes.begin(), sizes.end(), random_);
    return sizes;
  }

  Shape broadcastable(Shape sizes) {
    for (int64_t& size : sizes) size = below(2) ? size : 1;
    return sizes;
  }

  Tensor input(Type type, const Shape& sizes) { return Tensor(type, sizes).filled(random_); }

  // For each element of `full`, the flat index in `other` whose coordinates are `map(axis, i)`.
  template <typename Map>
  static std::vector<int64_t> indices(const Shape& full, const Shape& other, Map map) {
    std::vector<int64_t> flat{0};
    for (size_t axis = 0; axis < full.size(); ++axis) {
      std::vector<int64_t> longer;
      for (int64_t outer : flat) {
        for (int64_t i = 0; i < full[axis]; ++i)
          longer.push_back(outer * other[axis] + map(axis, i));
      }
      flat = std::move(longer);
    }
    return flat;
  }
  static std::vector<int64_t> broadcast(const Shape& full, const Shape& small) {
    return indices(full, small, [&](size_t axis, int64_t i) { return small[axis] == 1 ? 0 : i; });
  }

  // A kernel that gives result[i] = operand[sources[i]], or with `sums` its transpose.
  Trial gather(std::string kernel, Type type, const Shape& small, const Shape& full,
               std::vector<int64_t> sources, bool sums) {
    Trial trial;
    trial.kernel = std::move(kernel);
    trial.operands.push_back(input(type, sums ? full : small));
    trial.results.emplace_back(type, sums ? small : full);
    if (!sums) {
      trial.sources = std::move(sources);
      return trial;
    }
    auto& values = trial.values.emplace_back(size_of(small));
    for (size_t i = 0; i < sources.size(); ++i) values[sources[i]] += trial.operands[0][i];
    return trial;
  }

  Trial expand(bool sums) {
    const Shape full = shape(below(7)), small = broadcastable(full);
    Trial trial = gather(sums ? "reduce_v1" : "expand_v1", sums ? inexact() : movable(), small,
                         full, broadcast(full, small), sums);
    trial.has_scratch = sums;
    return trial;
  }

  Trial reverse() {
    const Shape sizes = shape(below(7));
    Shape axes;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (below(2)) axes.push_back(axis);
    }
    const auto flipped = [&](size_t axis, int64_t i) {
      return std::ranges::count(axes, axis) ? sizes[axis] - 1 - i : i;
    };
    Trial trial =
        gather("reverse_v1", movable(), sizes, sizes, indices(sizes, sizes, flipped), false);
    trial.attributes = {axes};
    return trial;
  }

  static Number conjugated(Number z, int64_t wanted) { return wanted ? std::conj(z) : z; }

  Trial multiply() {
    const Type type = inexact();
    const Shape full = shape(below(6)), flags{below(2), below(2)};
    const int64_t real = below(4);
    Trial trial;
    trial.kernel = "multiply_v1";
    trial.attributes = {flags};
    for (int k = 0; k < 2; ++k)
      trial.operands.push_back(
          input(real == k ? type.real() : type, below(3) ? broadcastable(full) : full));
    trial.results.emplace_back(type, full);
    const Tensor &x = trial.operands[0], &y = trial.operands[1];
    const auto in_x = broadcast(full, x.shape), in_y = broadcast(full, y.shape);
    auto& values = trial.values.emplace_back();
    for (size_t i = 0; i < in_x.size(); ++i)
      values.push_back(conjugated(x[in_x[i]], flags[0]) * conjugated(y[in_y[i]], flags[1]));
    return trial;
  }

  Trial multiply_grad() {
    const Type type = inexact();
    const Shape full = shape(below(6));
    const bool mixed = below(3) == 0;
    Trial trial;
    trial.kernel = "multiply_grad_v1";
    trial.has_scratch = true;
    trial.attributes.resize(2);
    trial.operands.push_back(input(type, full));
    for (int64_t term = 0, terms = 1 + below(2); term < terms; ++term) {
      const bool real_factor = mixed && below(2);
      trial.operands.push_back(
          input(real_factor ? type.real() : type, below(3) ? broadcastable(full) : full));
      const Tensor &dout = trial.operands[0], &factor = trial.operands.back();
      const Tensor& result = trial.results.emplace_back(mixed && !real_factor ? type.real() : type,
                                                        below(3) ? broadcastable(full) : full);
      for (Shape& flags : trial.attributes) flags.push_back(below(2));
      const auto in_factor = broadcast(full, factor.shape),
                 in_result = broadcast(full, result.shape);
      auto& values = trial.values.emplace_back(result.size());
      for (size_t i = 0; i < in_factor.size(); ++i) {
        const Number product = conjugated(dout[i], trial.attributes[0][term]) *
                               conjugated(factor[in_factor[i]], trial.attributes[1][term]);
        values[in_result[i]] += is_complex(result.type.dtype) ? product : product.real();
      }
    }
    return trial;
  }

  Trial ragged(bool sums) {
    const Shape full = shape(4);  // Batch, outer, rows, inner.
    const int64_t rows = full[2], segments = 1 + below(below(2) ? 2 * rows : rows / 16 + 3);
    const bool wide = below(2), hostile = below(4) == 0;
    Tensor counts({wide ? DType::kS64 : DType::kS32, wide ? 8 : 4}, {full[0], segments});
    std::vector<int64_t> sources;
    for (int64_t b = 0; b < full[0]; ++b) {
      Shape segment_of;
      for (int64_t s = 0; s < segments; ++s) {
        int64_t count = below(20) == 0 ? below(rows + 1) / 2 : below(2 * rows / segments + 2);
        if (hostile && below(8) == 0) count = static_cast<int64_t>(random_()) >> (wide ? 0 : 32);
        wide ? counts.set<int64_t>(b * segments + s, count)
             : counts.set<int32_t>(b * segments + s, count);
        while (count-- > 0 && std::ssize(segment_of) < rows) segment_of.push_back(s);
      }
      segment_of.resize(rows, segments - 1);
      for (int64_t slab = b * full[1]; slab < (b + 1) * full[1]; ++slab) {
        for (int64_t i = 0; i < rows * full[3]; ++i)
          sources.push_back((slab * segments + segment_of[i / full[3]]) * full[3] + i % full[3]);
      }
    }
    Trial trial = gather(sums ? "segment_sum_v1" : "ragged_expand_v1", sums ? inexact() : movable(),
                         {full[0], full[1], segments, full[3]}, full, std::move(sources), sums);
    trial.operands.push_back(std::move(counts));
    trial.attributes = {{2}};
    trial.has_scratch = true;
    return trial;
  }

  Trial edges(std::string kernel) {
    const bool sums = kernel == "edge_sum_v1", dots = kernel == "edge_dots_v1";
    const bool gathers = dots || (sums && below(3)), weighs = dots || (gathers && below(3));
    const Shape full = shape(4);  // Batch, edges, groups, width.
    const int64_t batch = full[0], count = full[1], width = full[3], inner = full[2] * width;
    const auto some_rows = [&] { return 1 + below(below(2) ? 2 * count : count / 16 + 3); };
    const int64_t segments = some_rows(), sources = gathers ? some_rows() : count;
    const auto ids = [&](int64_t rows) {
      Tensor made({DType::kS32, 4}, {batch, count});
      const int64_t kind = below(4);  // Sorted, crowded, hostile or plain.
      for (int64_t e = 0; e < made.size(); ++e) {
        made.set<int32_t>(e, kind == 0                    ? e % count * rows / count
                             : kind == 1 && below(9)      ? rows / 2
                             : kind == 2 && below(8) == 0 ? random_()
                                                          : below(rows));
      }
      return made;
    };
    const Type type = real();
    Tensor to = ids(segments), from = ids(sources), w = input(type, {batch, count, full[2]}),
           x = input(type, {batch, sources, full[2], width}),
           y = input(type, {batch, segments, full[2], width});
    const int64_t nearest = below(2);
    std::vector<Number> values(sums ? y.size() : dots ? w.size() : x.size());
    for (int64_t e = 0; e < batch * count; ++e) {
      int64_t in = gathers ? from[e].real() : e % count, out = to[e].real();
      if (nearest) in = std::clamp<int64_t>(in, 0, sources - 1);
      if (in < 0 || in >= sources || out < 0 || out >= segments) continue;
      in += e / count * sources, out += e / count * segments;
      for (int64_t i = 0; i < inner; ++i) {
        const int64_t in_x = in * inner + i, in_y = out * inner + i, in_w = e * full[2] + i / width;
        if (sums) values[in_y] += x[in_x] * (weighs ? w[in_w] : 1);
        if (dots) values[in_w] += x[in_x] * y[in_y];
        if (!sums && !dots) values[in_x] = y[in_y];
      }
    }
    Trial trial{std::move(kernel), {}, {}, {}, {}, sums, 0, {}, {std::move(values)}};
    trial.least_scratch = sums * batch * (20 * count + 8 * segments + 256);
    trial.operands.push_back(std::move(sums || dots ? x : y));
    trial.operands.push_back(std::move(to));
    if (gathers) trial.operands.push_back(std::move(from));
    if (weighs) trial.operands.push_back(std::move(dots ? y : w));
    trial.results.push_back(std::move(sums ? y : dots ? w : x));
    if (sums || dots) trial.attributes = {{nearest}};
    return trial;
  }

  // Runs have any length, and lie near the diagonal.
  Trial resize() {
    const int64_t rank = 1 + below(3);
    Shape sizes = shape(rank + 2), axes, margins;
    if (below(2)) sizes[0] *= std::exchange(sizes.back(), 1);
    const Type type = inexact();
    Trial trial;
    trial.kernel = "resize_v1";
    trial.operands.push_back(input(type, sizes));
    std::vector<Number> values;
    for (int64_t i = 0; i < size_of(sizes); ++i) values.push_back(trial.operands[0][i]);
    for (int64_t axis = 1; axis <= rank; ++axis) {
      if (axis == 2 && rank == 3 && below(4) == 0) continue;
      const int64_t size = sizes[axis], count = 1 + below(below(2) ? size : 2 * size);
      const int64_t taps = 1 + below(rank < 3 && below(8) == 0 ? 40 : 5);
      const int64_t inner = size_of(Shape(sizes.begin() + axis + 1, sizes.end()));
      const bool is_double = real_type(type.dtype) == DType::kF64;
      Tensor runs({DType::kS32, 4}, {count, 2}),
          weights = input(is_double ? Type{DType::kF64, 8} : Type{DType::kF32, 4}, {count, taps});
      std::vector<Number> next(values.size() / size * count);
      for (int64_t j = 0; j < count; ++j) {
        const int64_t begin = std::max<int64_t>(j * size / count - below(taps), 0);
        const int64_t length = std::min(below(4) ? taps : below(taps + 1), size - begin);
        runs.set<int32_t>(2 * j, begin), runs.set<int32_t>(2 * j + 1, length);
        for_each({std::ssize(values) / size / inner, length, inner}, [&](int64_t, const Shape& at) {
          next[(at[0] * count + j) * inner + at[2]] +=
              values[(at[0] * size + begin + at[1]) * inner + at[2]] * weights[j * taps + at[1]];
        });
      }
      values = std::move(next), sizes[axis] = count;
      axes.push_back(axis), margins.push_back(std::min(taps, size));
      trial.operands.push_back(std::move(runs));
      trial.operands.push_back(std::move(weights));
    }
    trial.results.emplace_back(type, sizes);
    trial.attributes = {axes, margins, margins};
    trial.values = {std::move(values)};
    return trial;
  }

  Trial hermitian(bool sums) {
    const Shape full = shape(1 + below(5));
    Shape axes;
    for (size_t axis = 0; axis < full.size(); ++axis) axes.push_back(axis);
    std::shuffle(axes.begin(), axes.end(), random_);
    axes.resize(1 + below(axes.size()));
    if (below(2)) std::ranges::sort(axes);
    const size_t last = axes.back();
    Shape half = full;
    half[last] = full[last] / 2 + 1;

    const auto own = indices(full, half, [](size_t, int64_t i) { return i; });
    const auto partner = indices(full, half, [&](size_t axis, int64_t i) {
      return std::ranges::count(axes, axis) ? (full[axis] - i) % full[axis] : i;
    });
    const auto mirrored = indices(full, Shape(full.size(), 1), [&](size_t axis, int64_t i) {
      return axis == last && i >= half[last];
    });
    std::vector<int64_t> sources;
    for (size_t i = 0; i < own.size(); ++i) sources.push_back(mirrored[i] ? partner[i] : own[i]);

    const bool moved = !sums && below(3) == 0;
    const int64_t conjugate = below(2);
    Trial trial = gather(sums ? "fold_v1" : "mirror_v1", moved ? movable() : inexact(), half, full,
                         sources, sums);
    trial.attributes = {axes, {conjugate}};
    if (moved) return trial;
    trial.sources.clear();
    trial.values = {std::vector<Number>(trial.results[0].size())};
    for (int64_t i = 0; i < std::ssize(sources); ++i) {
      trial.values[0][sums ? sources[i] : i] +=
          conjugated(trial.operands[0][sums ? i : sources[i]], conjugate && mirrored[i]);
    }
    return trial;
  }

  Trial pool(bool transposed) {
    const int64_t pooled = 1 + below(3), count_padding = below(2),
                  divisor = below(4) ? 0 : 1 + below(9);
    Shape map = shape(pooled + 2);
    if (below(2)) std::swap(map.back(), *std::ranges::min_element(map));
    Shape means = map;
    Trial trial;
    trial.kernel = transposed ? "pool_grad_v1" : "pool_v1";
    trial.has_scratch = !transposed;
    trial.attributes = {{1}, {}, {}, {}, {}, {count_padding}, {divisor}};

    struct Window {
      int64_t begin, end, divisor;
    };
    std::vector<std::vector<Window>> windows(pooled);
    for (int64_t axis = 0; axis < pooled; ++axis) {
      const int64_t n = map[1 + axis], kind = below(8);
      int64_t window = 0, stride = 1, low = 0, high = 0;
      if (kind == 0) {
        const int64_t m = 1 + below(below(2) ? n + n / 2 + 1 : 8);
        for (int64_t o = 0; o < m; ++o) {
          const int64_t begin = o * n / m, end = ceil_div((o + 1) * n, m);
          windows[axis].push_back({begin, end, end - begin});
        }
      } else {
        window = kind == 1 ? 1 : kind == 2 ? n : 1 + below(kind == 3 ? n + 2 : 5);
        stride = kind == 1 ? 1 : std::max(below(3) ? 1 + below(3) : window + below(2), window / 8);
        if (kind == 4) window = stride = n % 2 == 0 ? 2 : 3;  // Side by side, where that fits.
        if (kind > 2 && kind != 4 && below(2)) low = below(window), high = below(window);
        // flax allows windows that lie wholly in the padding, where a mean of no elements is NaN.
        if (kind == 7 && (count_padding || divisor)) low += below(9), high += below(9);
        if (low + n + high < window) window = n, low = high = 0;
        const int64_t room = low + n + high - window, last = below(3) ? room : room + stride - 1;
        for (int64_t start = -low; start + low <= (start < n ? last : room); start += stride) {
          const int64_t begin = std::clamp<int64_t>(start, 0, n),
                        end = std::clamp<int64_t>(start + window, 0, n);
          windows[axis].push_back(
              {begin, end,
               count_padding ? std::min(start + window, n + high) - start : end - begin});
        }
      }
      means[1 + axis] = std::ssize(windows[axis]);
      for (int k = 0; int64_t value : {window, stride, low, high})
        trial.attributes[++k].push_back(value);
    }

    const Type type = inexact();
    const Tensor& operand = trial.operands.emplace_back(input(type, transposed ? means : map));
    trial.results.emplace_back(type, transposed ? map : means);
    std::vector<Number> values;
    for (int64_t i = 0; i < operand.size(); ++i)
      values.push_back(operand[i] / static_cast<double>(divisor ? divisor : 1));
    Shape sizes = operand.shape;
    trial.slack = 16;
    for (int64_t axis = 1; axis <= pooled; ++axis) {
      const int64_t inner = size_of({sizes.begin() + axis + 1, sizes.end()}),
                    outer = size_of({sizes.begin(), sizes.begin() + axis});
      sizes[axis] = trial.results[0].shape[axis];
      std::vector<Number> next(size_of(sizes));
      for (int64_t slab = 0; slab < outer; ++slab) {
        for (int64_t o = 0; const Window& w : windows[axis - 1]) {
          for (int64_t i = w.begin * inner; i < w.end * inner; ++i) {
            const int64_t in_map = slab * map[axis] * inner + i,
                          in_means = (slab * means[axis] + o) * inner + i % inner;
            next[transposed ? in_map : in_means] += values[transposed ? in_means : in_map] /
                                                    static_cast<double>(divisor ? 1 : w.divisor);
          }
          ++o;
        }
      }
      // An element's terms come to at most 4 times this, in absolute value.
      if (transposed) trial.slack *= std::min<int64_t>(means[axis], 8 + means[axis] / map[axis]);
      values = std::move(next);
    }
    trial.values = {std::move(values)};
    return trial;
  }

  // Calls `f(flat, position)` for each element of an array of these sizes.
  template <typename F>
  static void for_each(const Shape& sizes, F f) {
    Shape at(sizes.size());
    for (int64_t flat = 0, size = size_of(sizes); flat < size; ++flat) {
      f(flat, at);
      for (size_t a = at.size(); a-- > 0 && ++at[a] == sizes[a];) at[a] = 0;
    }
  }

  Trial max_pool(bool transposed) {
    const int64_t pooled = 1 + below(3), as_xla = below(2);
    Shape map = shape(pooled + 2);
    if (below(2)) std::swap(map.back(), *std::ranges::min_element(map));
    Shape maxima = map;
    Trial trial;
    trial.kernel = transposed ? "max_pool_grad_v1" : "max_pool_v1";
    trial.attributes = {{1}, {}, {}, {}, {}, {as_xla}};

    std::vector<std::vector<Shape>> windows(pooled);  // The elements that each one holds.
    for (int64_t axis = 0; axis < pooled; ++axis) {
      const int64_t n = map[1 + axis], bins = below(8) ? 0 : 1 + below(n + 2);
      const int64_t taps = 1 + below(below(8) ? 4 : n), dilation = bins ? 1 : 1 + below(4) / 3;
      const int64_t span = bins ? 0 : (taps - 1) * dilation + 1;
      const int64_t stride = bins ? 1 : std::max(1 + below(3), taps / 3);
      const int64_t low = bins ? 0 : below(span / 2 + 1);
      const int64_t count = bins ? bins : std::max<int64_t>(n + 2 * low - span, 0) / stride + 1;
      for (int64_t o = 0; o < count; ++o) {
        const int64_t begin = bins ? o * n / bins : o * stride - low,
                      end = bins ? ceil_div((o + 1) * n, bins) : begin + span;
        Shape& held = windows[axis].emplace_back();
        for (int64_t i = begin; i < end; i += dilation) {
          if (0 <= i && i < n) held.push_back(i);
        }
        if (held.empty()) return max_pool(transposed);
      }
      maxima[1 + axis] = count;
      for (int k = 0; int64_t value : {span, stride, low, dilation})
        trial.attributes[++k].push_back(value);
    }

    const Type type = real();
    Tensor x = input(type, map), dout = input(type, maxima);
    Tensor chosen(type.bytes == 8 ? Type{DType::kS64, 8} : Type{DType::kS32, 4}, maxima);
    std::vector<Number> values(dout.size()), indices(dout.size()), dx(x.size());
    for_each(maxima, [&](int64_t o, const Shape& at) {
      Shape extents;
      for (int64_t a = 0; a < pooled; ++a) extents.push_back(windows[a][at[1 + a]].size());
      int64_t index = -1, source = 0;
      for_each(extents, [&](int64_t, const Shape& tap) {
        int64_t position = 0;
        for (int64_t a = 0; a < pooled; ++a)
          position = position * map[1 + a] + windows[a][at[1 + a]][tap[a]];
        const int64_t i = at[0] * (x.size() / map[0]) + position * map.back() + at.back();
        if (index < 0 || x[i].real() > x[source].real()) index = position, source = i;
      });
      values[o] = x[source], indices[o] = index, dx[source] += dout[o];
      type.bytes == 8 ? chosen.set<int64_t>(o, index) : chosen.set<int32_t>(o, index);
    });
    trial.operands.push_back(std::move(transposed ? dout : x));
    trial.results.emplace_back(type, transposed ? map : maxima);
    trial.values = {std::move(transposed ? dx : values)};
    if (transposed) {
      trial.operands.push_back(std::move(chosen));
    } else if (below(2)) {
      trial.results.push_back(std::move(chosen));
      trial.values.push_back(std::move(indices));
    }
    return trial;
  }

  Trial conv(bool for_filter) {
    // The last kind is for minimal filtering, which whole numbers would turn off.
    const int64_t rank = 1 + below(3), last = below(2), flipped = below(2), kind = below(5);
    const bool is_dense = kind == 4;
    const Shape sizes = shape(rank + 2);  // The batch, the axes, and about the channels.
    const int64_t channels = is_dense ? 12 + below(70) : std::min<int64_t>(sizes.back(), 150);
    const int64_t groups = kind == 0 || is_dense ? 1 : kind == 1 ? 1 + below(4) : channels;
    const int64_t inputs = ceil_div(channels, groups),
                  outputs = is_dense ? 12 + below(40) : 1 + below(kind < 2 ? 20 : 2);
    const int64_t swapped = groups == 1 && below(2), has_bias = below(2),
                  has_residual = !for_filter && below(2), rectifies = !for_filter && below(2);
    Trial trial;
    trial.kernel = for_filter ? "conv_filter_grad_v2" : "conv_v2";
    trial.has_scratch = for_filter;
    trial.attributes = {{}, {}, {}, {}, {groups}, {last}, {flipped}, {swapped}, {0}};
    if (!for_filter)
      trial.attributes.insert(trial.attributes.end(), {{has_bias}, {has_residual}, {rectifies}});
    const auto &strides = trial.attributes[0], &dilations = trial.attributes[1],
               &spacings = trial.attributes[2], &lows = trial.attributes[3];
    Shape extents(sizes.begin() + 1, sizes.end() - 1);
    const int64_t batch = is_dense ? 1 + below(3) : sizes[0];
    for (int64_t& n : extents) n = is_dense ? 2 + below(rank == 1 ? 90 : rank == 2 ? 10 : 3) : n;
    Shape counts, taps;
    for (int64_t n : extents) {
      for (int k = 0; k < 3; ++k)
        trial.attributes[k].push_back(is_dense || below(3) ? 1 : 2 + below(2));
      trial.attributes[3].push_back(below(6) - 1);
      taps.push_back(is_dense ? 3 + below(4 - rank) : 1 + below(rank == 1 && kind > 1 ? 40 : 3));
      counts.push_back(
          ceil_div(n * std::min(spacings.back(), rank == 1 ? 3 : strides.back()), strides.back()) +
          below(2));
    }

    const auto laid_out = [&](int64_t batch, Shape axes, int64_t channels) {
      axes.insert(last ? axes.end() : axes.begin(), channels);
      axes.insert(axes.begin(), batch);
      return axes;
    };
    const Type type = real();
    const int64_t sets = below(6) ? 1 : batch, all = groups * outputs;
    Tensor x = input(type, laid_out(batch, extents, groups * inputs)),
           w = input(type, laid_out(sets, taps, all * inputs)),
           y = input(type, laid_out(batch, counts, all)),
           bias = input(type, laid_out(sets, Shape(rank, 1), all)), residual = input(type, y.shape);
    if (is_dense) {
      (for_filter ? x : w).scale(0x1p-10f);
      trial.slack = 8;
    }
    const auto flat = [&](const Tensor& t, int64_t example, int64_t position, int64_t channel) {
      const int64_t each = t.size() / t.shape[0], count = t.shape[last ? rank + 1 : 1];
      return example * each +
             (last ? position * count + channel : channel * (each / count) + position);
    };
    std::vector<Number> values(for_filter ? w.size() : y.size());
    for_each(counts, [&](int64_t o, const Shape& at) {
      for_each(taps, [&](int64_t k, const Shape& tap) {
        int64_t position = 0;
        for (int64_t a = 0; a < rank; ++a) {
          const int64_t i = at[a] * strides[a] + tap[a] * dilations[a] - lows[a];
          if (i < 0 || i % spacings[a] || i / spacings[a] >= extents[a]) return;
          position = position * extents[a] + i / spacings[a];
        }
        for_each({batch, all, inputs}, [&](int64_t, const Shape& term) {
          const int64_t example = term[0], to = term[1], from = term[2];
          const int64_t in_y = flat(y, example, o, to),
                        in_w = flat(w, example % sets, flipped ? size_of(taps) - 1 - k : k,
                                    last != swapped ? from * all + to : to * inputs + from);
          values[for_filter ? in_w : in_y] +=
              x[flat(x, example, position, to / outputs * inputs + from)].real() *
              (for_filter ? y[in_y] : w[in_w]).real();
        });
      });
    });
    std::vector<Number> sums_of_y(bias.size());
    for_each({batch, size_of(counts), all}, [&](int64_t, const Shape& at) {
      const int64_t in_y = flat(y, at[0], at[1], at[2]), in_bias = at[0] % sets * all + at[2];
      sums_of_y[in_bias] += y[in_y];
      if (for_filter) return;
      const double sum = values[in_y].real() + has_bias * bias[in_bias].real() +
                         has_residual * residual[in_y].real();
      values[in_y] = rectifies ? std::max(sum, 0.0) : sum;
    });
    trial.operands.push_back(std::move(x));
    trial.operands.push_back(std::move(for_filter ? y : w));
    trial.results.push_back(std::move(for_filter ? w : y));
    trial.values = {std::move(values), std::move(sums_of_y)};
    if (has_bias) (for_filter ? trial.results : trial.operands).push_back(std::move(bias));
    if (has_residual) trial.operands.push_back(std::move(residual));
    return trial;
  }

  Random random_;
  int64_t budget_;
};

}  // namespace jaxgrad::fuzz
