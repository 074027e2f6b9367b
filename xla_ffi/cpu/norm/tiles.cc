#include "xla_ffi/cpu/norm/tiles.h"

namespace jaxgrad::cpu::JAXGRAD_ISA::norm {
namespace {

// A line's sums move to double after so many elements.
constexpr int64_t kMostInFloat = 64 * kLanes<float>;

// One line's view of a coefficient.
template <bool kByLine>
struct Coefficient {
  JAXGRAD_INLINE Coefficient(const float* all, int64_t row)
      : all(all), own(kByLine ? all[row] : 0) {}
  JAXGRAD_INLINE Floats operator()(int64_t i, auto lanes) const {
    if constexpr (kByLine) return splat(own);
    return get(all + i, lanes);
  }
  const float* all;
  float own;
};

struct Terms {
  Floats along[2], down[2];
};

// `terms(row, i, lanes)` gives a vector's. Lines go in groups, which share the loads and stores of
// the columns' sums.
template <bool kAlong, bool kDown, typename F>
JAXGRAD_INLINE inline void add_up(const Tile& tile, Sums& along, int64_t first, Sums& down,
                                  const F& terms) {
  float* const recent[] = {down.recent[0], down.recent[1]};
  const auto add = [&]<int kRows>(std::integral_constant<int, kRows>, int64_t row) JAXGRAD_INLINE {
    for (int64_t at = 0; at < tile.width; at += kMostInFloat) {
      Floats lines[2][kRows] = {};
      const int64_t end = std::min(at + kMostInFloat, tile.width);
      for_vectors(at, end, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
        Floats columns[2];
        unrolled<kRows>([&](auto r) JAXGRAD_INLINE {
          const Terms found = terms(row + r, i, lanes);
          unrolled<2>([&](auto k) JAXGRAD_INLINE {
            if constexpr (kAlong) lines[k][r] += only(found.along[k], lanes);
            if constexpr (kDown) columns[k] = r == 0 ? found.down[k] : columns[k] + found.down[k];
          });
        });
        if constexpr (kDown) {
          store(recent[0] + i, load(recent[0] + i) + columns[0]);
          store(recent[1] + i, load(recent[1] + i) + columns[1]);
        }
      });
      if constexpr (kAlong) {
        unrolled<kRows>([&](auto r) JAXGRAD_INLINE {
          along.first[first + row + r] += sum_of_lanes(lines[0][r]);
          along.second[first + row + r] += sum_of_lanes(lines[1][r]);
        });
      }
    }
    if constexpr (kDown) down.added(kRows);
  };
  constexpr int kGroup = kVectorBytes == 32 && kAlong && kDown ? 2 : 4;  // AVX2 has few registers.
  int64_t row = 0;
  if constexpr (kTuned) {
    for (; row + kGroup <= tile.rows; row += kGroup)
      add(std::integral_constant<int, kGroup>{}, row);
  }
  for (; row < tile.rows; ++row) add(std::integral_constant<int, 1>{}, row);
}

// Both passes must round alike, so that they agree on where a ReLU is open.
JAXGRAD_INLINE inline Floats affine(Floats d, Floats rstd, Floats scale, Floats bias) {
  return d * rstd * scale + bias;
}

JAXGRAD_INLINE inline Floats activated(Activation activation, Floats z) {
  if (activation == Activation::kNone) return z;
  return activation == Activation::kRelu ? greater(Floats{}, z) : z * logistic(z);
}

JAXGRAD_INLINE inline Floats through(Activation activation, Floats z, Floats dy) {
  if (activation == Activation::kRelu) return z > 0 ? dy : Floats{};
  const Floats s = logistic(z);
  return dy * (s + z * s * (1 - s));
}

// Calls `f` with whether there is an activation, as a constant.
template <typename F>
JAXGRAD_INLINE inline void visit_activation(Activation activation, const F& f) {
  activation == Activation::kNone ? f(std::false_type{}) : f(std::true_type{});
}

}  // namespace

void Sums::settle() {
  using Half = Vector<float, kVectorBytes / 2>;
  double* const totals[] = {first, second};
  for (int k = 0; k < 2 && rows_; ++k) {
    for (int64_t i = 0; i < columns_; i += kLanes<double>) {
      const auto half = as<Half>(load_raw<sizeof(Half)>(recent[k] + i));
      store(totals[k] + i, load(totals[k] + i) + __builtin_convertvector(half, Vector<double>));
      store_raw(recent[k] + i, Half{});
    }
  }
  rows_ = 0;
}

template <bool kS, bool kW>
void Loops<kS, kW>::add_moments(const Tile& given, const float* mean, Sums& sums, int64_t first) {
  const Tile tile = given;
  add_up<kS, !kS>(tile, sums, first, sums, [&](int64_t row, int64_t i, auto lanes) JAXGRAD_INLINE {
    prefetch_at(tile.x[row], tile.ahead, i);
    const Floats d = get(tile.x[row] + i, lanes) - Coefficient<kS>(mean, row)(i, lanes);
    return Terms{{d, d * d}, {d, d * d}};
  });
}

template <bool kS, bool kW>
void Loops<kS, kW>::normalize(const Tile& given, const Coefficients& c) {
  const Tile tile = given;
  LineWriter writer(tile.bypass, tile.result.data, tile.result.pitch);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const Coefficient<kS> mean(c.mean, row), rstd(c.rstd, row);
    const Coefficient<kW> scale(c.scale, row), bias(c.bias, row);
    const float *x = tile.x[row], *residual = tile.other[row];
    writer.write(tile.result[row], tile.width, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
      if constexpr (kS == kW) prefetch_at(x, tile.ahead, i);
      Floats z = affine(get(x + i, lanes) - mean(i, lanes), rstd(i, lanes), scale(i, lanes),
                        bias(i, lanes));
      if (residual) z += get(residual + i, lanes);
      return activated(tile.activation, z);
    });
  }
}

template <bool kS, bool kW>
void Loops<kS, kW>::add_gradients(const Tile& given, const Coefficients& coefficients,
                                  Sums& of_weights, Sums& of_statistics, int64_t first) {
  const Tile tile = given;
  const Coefficients c = coefficients;
  Sums &along = kW ? of_weights : of_statistics, &down = kW ? of_statistics : of_weights;
  visit_activation(tile.activation, [&](auto is_activated) JAXGRAD_INLINE {
    const auto terms = [&](int64_t row, int64_t i, auto lanes) JAXGRAD_INLINE {
      prefetch_at(tile.x[row], tile.ahead, i);
      if constexpr (kS == kW) prefetch_at(tile.dy[row], tile.ahead, i);
      const Floats d = get(tile.x[row] + i, lanes) - Coefficient<kS>(c.mean, row)(i, lanes),
                   rstd = Coefficient<kS>(c.rstd, row)(i, lanes),
                   scale = Coefficient<kW>(c.scale, row)(i, lanes);
      Floats g = get(tile.dy[row] + i, lanes);
      if constexpr (is_activated) {
        const Floats bias = Coefficient<kW>(c.bias, row)(i, lanes);
        g = through(tile.activation, affine(d, rstd, scale, bias), g);
      }
      const Floats gd = g * d;
      if constexpr (kS == kW) return Terms{{g, gd}, {g, gd}};
      if constexpr (kS) return Terms{{g * scale, gd * scale}, {g, gd * rstd}};
      return Terms{{g, gd * rstd}, {g * scale, gd * scale}};
    };
    add_up<kS || kW, !kS || !kW>(tile, along, first, down, terms);
  });
}

template <bool kS, bool kW>
void Loops<kS, kW>::gradient(const Tile& given, const Coefficients& c) {
  const Tile tile = given;
  LineWriter writer(tile.bypass, tile.result.data, tile.result.pitch);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const Coefficient<kS> mean(c.mean, row), rstd(c.rstd, row), slope(c.slope, row),
        offset(c.offset, row);
    const Coefficient<kW> scale(c.scale, row), bias(c.bias, row);
    const float *x = tile.x[row], *dy = tile.dy[row], *addend = tile.other[row];
    writer.write(tile.result[row], tile.width, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
      if constexpr (kS == kW) prefetch_at(x, tile.ahead, i);
      prefetch_at(dy, tile.ahead, i);
      const Floats d = get(x + i, lanes) - mean(i, lanes), r = rstd(i, lanes), w = scale(i, lanes);
      Floats g = get(dy + i, lanes);
      if (tile.activation != Activation::kNone)
        g = through(tile.activation, affine(d, r, w, bias(i, lanes)), g);
      const Floats v = g * (r * w) + (d * slope(i, lanes) + offset(i, lanes));
      return addend ? v + get(addend + i, lanes) : v;
    });
  }
}

template struct Loops<false, false>;
template struct Loops<false, true>;
template struct Loops<true, false>;
template struct Loops<true, true>;

}  // namespace jaxgrad::cpu::JAXGRAD_ISA::norm
