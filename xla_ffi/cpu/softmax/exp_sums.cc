// The sums behind softmax and cross-entropy, in one pass over memory, and their gradient.
#include "xla_ffi/cpu/loops/lines.h"
#include "xla_ffi/cpu/runtime/kernels.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// A piece of a row is read twice, for its maximum and then for its sums, so it fits in L1.
constexpr int64_t kPiece = 2048;
// Each lane adds so few terms in float32 that narrow vectors are as accurate as wide ones.
constexpr int64_t kBlock = 32 * kLanes<float>;
// An exponential takes about as long as moving this much.
constexpr int64_t kBytesPerExp = 8;

float shift_for(float maximum) { return std::isfinite(maximum) ? maximum : 0; }

// It passes over NaNs.
float maximum_of(const float* x, int64_t width) {
  Floats even = splat(-kInfinity), odd = even;
  for_vectors(0, width, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
    odd = std::exchange(even, greater(only(get(x + i, lanes), lanes, -kInfinity), odd));
  });
  return greatest_lane(greater(even, odd));
}

struct RowSums {
  float maximum = -kInfinity;
  double exponentials = 0, labelled = 0, labels = 0;

  void raise_to(float found) {
    if (!(found > maximum)) return;
    const double step = double{shift_for(maximum)} - shift_for(found);
    if (exponentials != 0) exponentials *= std::exp(step);
    labelled += labels * step;
    maximum = found;
  }

  template <bool kHasLabels>
  void add(const float* x, const float* given, int64_t width) {
    const float shift = shift_for(maximum);
    for (int64_t at = 0; at < width; at += kBlock) {
      Floats powers{}, products{}, weights{};
      for_vectors(at, std::min(at + kBlock, width), [&](int64_t i, auto lanes) JAXGRAD_INLINE {
        prefetch_at(x, width, i);
        const Floats shifted = get(x + i, lanes) - shift;
        powers += only(exp(shifted), lanes);
        if constexpr (kHasLabels) {
          prefetch_at(given, width, i);
          const Floats label = get(given + i, lanes);
          products += only(label * shifted, lanes), weights += label;
        }
      });
      exponentials += sum_of_lanes(powers);
      if constexpr (kHasLabels) labelled += sum_of_lanes(products), labels += sum_of_lanes(weights);
    }
  }
};

// Null unless they are like x.
const float* dense_labels(const Exponentials& plan, const Extent& piece, float* buffer) {
  return plan.labels.dtype == DType::kS32 ? nullptr : read_lines(plan.labels, piece, buffer).data;
}

// Negative unless the labels are classes.
int64_t class_of(const Exponentials& plan, int64_t row) {
  return plan.labels.dtype == DType::kS32 ? static_cast<const int32_t*>(plan.labels.data)[row] : -1;
}

void sum_row(const ExpSumsPlan& plan, int64_t row, float* buffer) {
  RowSums sums;
  for (int64_t at = 0; at < plan.width; at += kPiece) {
    const Extent piece{row * plan.width + at, 1, std::min(kPiece, plan.width - at), 0};
    const float *x = read_lines(plan.x, piece, buffer).data,
                *labels = dense_labels(plan, piece, buffer + kPiece);
    sums.raise_to(maximum_of(x, piece.width));
    labels ? sums.add<true>(x, labels, piece.width) : sums.add<false>(x, labels, piece.width);
  }
  if (const int64_t chosen = class_of(plan, row); 0 <= chosen && chosen < plan.width) {
    const float logit = *read_lines(plan.x, {row * plan.width + chosen, 1, 1, 0}, buffer).data;
    sums.labelled = logit - shift_for(sums.maximum), sums.labels = 1;
  }
  if (std::isnan(sums.exponentials)) sums.maximum = std::numeric_limits<float>::quiet_NaN();
  plan.maxima[row] = sums.maximum, plan.sums[row] = static_cast<float>(sums.exponentials);
  if (!plan.labels.present) return;
  plan.labelled[row] = static_cast<float>(sums.labelled);
  plan.label_sums[row] = static_cast<float>(sums.labels);
}

void gradient_of(const ExpSumsGradPlan& plan, int64_t row, int64_t at, float* buffer,
                 LineWriter& writer) {
  const Extent piece{row * plan.width + at, 1, std::min(kPiece, plan.width - at), 0};
  const float *x = read_lines(plan.x, piece, buffer).data,
              *labels = dense_labels(plan, piece, buffer + kPiece);
  const Lines lines = lines_for(plan.dx, piece, buffer + 2 * kPiece);
  const float shift = shift_for(plan.maxima[row]), factor = plan.sums[row],
              weight = plan.labels.present ? plan.labelled[row] : 0;
  const int64_t place = class_of(plan, row) - at;
  writer.write(lines.data, piece.width, [=](int64_t i, auto lanes) JAXGRAD_INLINE {
    prefetch_at(x, kPrefetchBytes / 4, i);
    Floats v = exp(get(x + i, lanes) - shift) * factor;
    if (labels) v += get(labels + i, lanes) * weight;
    if (static_cast<uint64_t>(place - i) < kLanes<float>) [[unlikely]]
      v = lane_numbers<float>() == static_cast<int32_t>(place - i) ? v + weight : v;
    return v;
  });
  write_back(lines, plan.dx, piece);
}

}  // namespace

void run(const ExpSumsPlan& plan, const Threads& threads) {
  const int64_t work = plan.rows * plan.width * kBytesPerExp;
  parallel_for(threads, plan.rows, work, [&](int64_t begin, int64_t end) {
    float* buffer = Arena().take(2 * kPiece);
    for (int64_t row = begin; row < end; ++row) sum_row(plan, row, buffer);
  });
}

void run(const ExpSumsGradPlan& plan, const Threads& threads) {
  const int64_t size = plan.rows * plan.width, pieces = ceil_div(plan.width, kPiece);
  const bool bypass = bypasses(plan.dx, size, 8 * size);
  parallel_for(threads, plan.rows * pieces, size * kBytesPerExp, [&](int64_t begin, int64_t end) {
    float* buffer = Arena().take(3 * kPiece);
    LineWriter writer(bypass, static_cast<float*>(plan.dx.data), plan.width);
    for (int64_t i = begin; i < end; ++i)
      gradient_of(plan, i / pieces, i % pieces * kPiece, buffer, writer);
  });
}

const char* strategy(const Exponentials&) { return "pieces of rows"; }

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
