// What a back end is asked to do. A plan is checked, canonical and never empty, and it is plain
// data, so that it can be a CUDA kernel's argument. Sizes and strides count elements of the plan's
// `dtype`, or bytes where it has none. Buffers are aligned to their elements and do not overlap.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "xla_ffi/plan/band.h"
#include "xla_ffi/plan/dtype.h"
#include "xla_ffi/plan/walk.h"
#include "xla_ffi/plan/windows.h"

namespace jaxgrad {

// Working memory, aligned to 16 bytes. Unless a plan says otherwise it may be of any size, zero
// included: a kernel that is given less than it would like takes a slower way.
struct Scratch {
  void* data;
  int64_t bytes;
};

// result[i] = source[origin + offset(i)], byte by byte. Axis 0 always has stride 1, except that it
// is left out when the items that stay in one piece are single bytes.
struct CopyPlan {
  Walk<1> walk;
  const std::byte* source;
  int64_t origin;
  std::byte* result;
};
struct ExpandPlan : CopyPlan {};   // Some strides are zero.
struct ReversePlan : CopyPlan {};  // Some strides are negative.

// result[offset(i)] = (the sum of source[i]) / divisor. Complex numbers arrive as pairs of reals.
struct ReducePlan {
  DType dtype;
  Walk<1> walk;
  const void* source;
  void* result;
  double divisor;
  Scratch scratch;
};

// How a product is conjugated. A complex number times a real one arrives as a real product with an
// innermost axis of two components. There `odd_elements` stands in for conjugation: it negates the
// products at odd positions of the dense array.
struct Negate {
  bool first_imag;   // Conjugate the first factor.
  bool second_imag;  // Conjugate the second.
  bool odd_elements;
};

// result[i] = x[offset 0] * y[offset 1].
struct MultiplyPlan {
  DType dtype;
  Walk<2> walk;
  const void* x;
  const void* y;
  void* result;
  Negate negate;
};

// For each term t: result[offset 2t+1] = the sum of dout[i] * factor[offset 2t].
// Usually term 0 is dx with the factor y and term 1 is dy with the factor x, so that one term's
// result has the other's factor's strides. Under vmap the four are independent.
struct MultiplyGradPlan {
  struct Term {
    const void* factor;
    void* result;
    Negate negate;  // dout is the first factor.
  };
  static constexpr int factor_of(int term) { return 2 * term; }
  static constexpr int result_of(int term) { return 2 * term + 1; }

  DType dtype;
  Walk<4> walk;  // The strides of an absent term are zero.
  const void* dout;
  int term_count;  // One or two.
  Term terms[2];
  Scratch scratch;
};

// Relates a compact array (batch, outer, segments, inner) to an expanded one (batch, outer, rows,
// inner) through counts (batch, segments). Segment s covers the next count(b, s) rows. Rows past
// `rows` are dropped, and the last segment takes all that remain, whatever its count.
struct Ragged {
  int64_t batch, outer, segments, rows, inner;
  const void* counts;
  bool wide_counts;  // int64, not int32.

  JAXGRAD_HOST_DEVICE int64_t count(int64_t b, int64_t segment) const {
    return clamp(raw_count(b, segment));
  }
  JAXGRAD_HOST_DEVICE int64_t raw_count(int64_t b, int64_t segment) const {
    const int64_t at = b * segments + segment;
    return wide_counts ? static_cast<const int64_t*>(counts)[at]
                       : static_cast<const int32_t*>(counts)[at];
  }
  JAXGRAD_HOST_DEVICE int64_t clamp(int64_t raw) const {
    return raw < 0 ? 0 : raw > rows ? rows : raw;
  }
};
struct RaggedExpandPlan : Ragged {
  const std::byte* source;
  std::byte* result;
  Scratch scratch;
};
struct SegmentSumPlan : Ragged {  // Complex numbers arrive as pairs of reals.
  DType dtype;
  const void* source;
  void* result;
  Scratch scratch;
};

// Edge e leads from row from[e] of x (batch, sources, inner) to row to[e] of y (batch, segments,
// inner). Each batch has `count` edges. A row is `groups` runs of `width`, and an edge has a weight
// for each run. Edges and rows are numbered through all batches, and there are under 2^31 of each.
struct Edges {
  // What is read where `from` names no row. Where `to` names none, y reads as zero.
  enum Outside : uint8_t { kZero, kNearest, kNaN };

  DType dtype;
  int64_t batch, count, sources, segments, groups, width;
  const int32_t *from, *to;
  bool gathers;  // Otherwise there is no `from`, and edge e leads from row e.
  Outside outside;

  JAXGRAD_HOST_DEVICE int64_t inner() const { return groups * width; }

  // The row that `id` names among the `rows` of batch b, or -1.
  JAXGRAD_HOST_DEVICE static int32_t row_of(int32_t b, int32_t id, int32_t rows) {
    return static_cast<uint32_t>(id) < static_cast<uint32_t>(rows) ? b * rows + id : -1;
  }
  JAXGRAD_HOST_DEVICE int32_t source_row(int32_t b, int32_t id) const {
    const auto rows = static_cast<int32_t>(sources);
    return row_of(b, outside != kNearest ? id : id < 0 ? 0 : id < rows ? id : rows - 1, rows);
  }
  JAXGRAD_HOST_DEVICE int32_t segment(int32_t b, int32_t id) const {
    return row_of(b, id, static_cast<int32_t>(segments));
  }
};
// A row of y is the sum of its edges' rows of x. Complex numbers arrive as pairs of reals.
struct EdgeSumPlan : Edges {
  const void *x, *weights;  // Without weights, they are all 1.
  void* y;
  Scratch scratch;  // At least `least_scratch()`, unless the edges need not be grouped.

  int64_t least_scratch() const { return batch * (20 * count + 8 * segments + 256); }
};
// Row e of x is edge e's row of y. `width` counts bytes.
struct EdgeTakePlan : Edges {
  const std::byte* y;
  std::byte* x;
};
// Each weight is the dot product of the runs that it would join.
struct EdgeDotsPlan : Edges {
  const void *x, *y;
  void* weights;
};

// A run of axes, innermost first, along some of which index k is paired with -k modulo the size.
struct MirroredAxes {
  int rank = 0;
  struct {
    int64_t size;
    bool negated;
  } axes[kMaxRank];
  int64_t size = 1;  // The product of the axes' sizes.

  // The flat index paired with `index`.
  template <typename Index>
  JAXGRAD_HOST_DEVICE Index partner(Index index) const {
    Index result = 0, stride = 1;
    for (int i = 0; i < rank; ++i) {
      const Index n = static_cast<Index>(axes[i].size), k = index % n;
      result += (axes[i].negated && k ? n - k : k) * stride;
      index /= n;
      stride *= n;
    }
    return result;
  }
};

// Relates a half spectrum (outer, half, inner, item) to a full one (outer, full, inner, item):
//   full[o, k, i] = half[o, k, i]                                   for k < half
//   full[o, k, i] = conj(half[partner(o), full - k, partner(i)])    otherwise.
// `inner.size` is 1 unless a transformed axis lies inside the halved one.
struct Hermitian {
  MirroredAxes outer, inner;
  int64_t half, full, item;
};
struct MirrorPlan : Hermitian {
  int conjugate_bytes;  // The size of a complex element, or 0 for no conjugation.
  const std::byte* source;
  std::byte* result;
};
struct FoldPlan : Hermitian {  // The transpose. Complex numbers arrive as pairs of reals.
  DType dtype;
  bool conjugate;
  const void* source;
  void* result;
};

// Relates a map (batch, axes[0..2].size, channels) to its means (batch, axes[0..2].count,
// channels). Axes that pool nothing come first. Complex numbers arrive as twice the channels.
struct Pooling {
  DType dtype;
  int64_t batch, channels;
  Windows axes[3];
  double divisor;  // What every sum is divided by; if 0, the product of the axes' divisors.
  const void* source;
  void* result;
};
struct PoolPlan : Pooling {
  Scratch scratch;
};
struct PoolGradPlan : Pooling {};

// Relates a map to the maxima of its windows, in the shapes of `Pooling`. An index counts the
// positions of one map, row by row, and is -1 where a maximum is padding. Indices are int64 beside
// float64, and otherwise int32.
struct MaxPooling {
  DType dtype;
  int64_t batch, channels;
  DilatedWindows axes[3];
  const void* source;
  void* result;
};
struct MaxPoolPlan : MaxPooling {
  void* indices;  // Null if they are not wanted.
  // A window is read row by row. PyTorch moves on to a greater element or a NaN, and skips padding.
  // XLA moves on unless the one that it has is at least as great, and pads with -infinity.
  bool as_xla;
};
struct MaxPoolGradPlan : MaxPooling {
  const void* indices;
};

// Multiplies an array (batch, three axes, channels) by a band along some of the three, which always
// include the last. Complex numbers arrive as twice the channels.
struct ResizePlan {
  static constexpr int kRank = 5, kLast = 3, kChannels = 4;
  DType dtype;
  Band axes[kRank];
  const void* source;
  void* result;
};

// One axis of a convolution. Tap k of output o reads the element at
// (o * stride + k * dilation - pad_low) / spacing, if there is one.
struct Taps {
  int64_t size = 1, count = 1, taps = 1;
  int64_t stride = 1, dilation = 1, spacing = 1, pad_low = 0;
};

// Relates three arrays. With `channels_last`, and otherwise with the channels ahead of the axes:
//   x       (examples, axes' sizes, groups * inputs)
//   y       (examples, axes' counts, groups * outputs)
//   filter  (sets, axes' taps, inputs, groups * outputs), or (sets, groups * outputs, inputs, taps)
//   bias    (sets, groups * outputs), or null
struct Convolution {
  DType dtype;
  // Together these walk the examples: those with a filter of their own, and those that share one.
  Walk<1> sets, sharers;
  Taps axes[3];
  int64_t groups, inputs, outputs;
  bool channels_last;
  bool flipped;  // The filter is stored in reverse along every axis.
  bool swapped;  // Its inputs and outputs have changed places. There is one group.
  bool direct;   // Each result must be the sum of its own products.
  void *x, *y, *filter, *bias;
};
struct ConvPlan : Convolution {  // Writes y: the sums, plus the bias, plus the residual.
  void* residual;                // Like y, or null.
  bool rectifies;                // Whether negative results then become zero.
};
struct ConvFilterGradPlan : Convolution {  // Writes the filter, and as the bias the sums of y.
  Scratch scratch;
};

// An array of float32, bfloat16 or float16, which a kernel computes with in float32. As a mask, it
// has booleans and the dtype kOther.
struct Typed {
  DType dtype = DType::kOther;
  void* data = nullptr;
  bool present = false;
};

// y = activation((x - mean) / sqrt(variance + epsilon) * scale + bias + residual), over x as
// (sets, rows, groups, members, run). The scale and the bias vary along groups and members. The
// statistics are taken over the members, and as `over` says. All four are float32.
struct Normalization {
  enum class Over {
    kMembersAndRuns,  // And the rows: batch norm and group norm.
    kMembers,         // With a run of 1, or else with one row: layer norm.
  };
  enum class Activation { kNone, kRelu, kSilu };

  Walk<1> sets;  // The follower is the scale.
  int64_t rows, groups, members, run;
  Over over;
  bool centres;  // If not, the mean is zero, and the variance is the mean square.
  float epsilon;
  Activation activation;
  Typed x;
  const float *scale, *bias;
  float *mean, *variance;

  // A thread holds a few lines of members, or a few numbers for each member.
  static constexpr int64_t kMostInLine = 1 << 16, kMostMembers = 1 << 12;
  bool has_lines() const { return over == Over::kMembers && run == 1; }
};
struct NormPlan : Normalization {
  Typed residual, y;
};
struct NormGradPlan : Normalization {  // Reads the statistics, and adds `addend` to dx.
  Typed dy, addend, dx;
  float *dscale, *dbias;
};

// For each row, sums of exp(x - shift) and of labels * (x - shift). The shift is the row's maximum,
// or zero if that is not finite. The arrays with one number for each row are float32.
struct Exponentials {
  int64_t rows, width;
  Typed x;
  Typed labels;  // Like x, or int32 with one class for each row.
  float *maxima, *sums, *labelled;
};
struct ExpSumsPlan : Exponentials {
  float* label_sums;
};
struct ExpSumsGradPlan : Exponentials {  // `sums` and `labelled` hold their cotangents.
  Typed dx;
};

// out = (softmax(masks ? scale * q . k + bias : fill) * (keep ? boost : 0)) . v, for each pair of a
// head and a sharer. The sharers of a head have the same keys and values.
struct Attention {
  static constexpr int kMostAxes = 8, kMostMasks = 3;
  static constexpr int64_t kMostDepth = 1024;  // So that a few tiles fit in a thread's workspace.
  struct Strided : Typed {
    int64_t batch[kMostAxes], token, last;  // Strides, which are 0 where it is broadcast.
  };

  int rank;
  int64_t batch[kMostAxes];  // The innermost first: the sharers' axes, and then the heads'.
  int64_t heads, sharers, queries, keys, depth, value_depth;
  int64_t before, after;  // Query t is also masked outside keys [t - before, t + after].
  float scale, fill, boost;
  Strided q, k, v, bias, keep, masks[kMostMasks], out;
  Strided statistics;  // For each query, its greatest score and the sum of its exponentials.
};
struct AttentionPlan : Attention {};
struct AttentionGradPlan : Attention {  // The results are float32, with the strides of q, k and v.
  Typed dout;
  float *dq, *dk, *dv;
  Strided dscores;  // The gradient of a bias that has every axis, if it is wanted.
};

// y = a . b + bias + residual, for each of a batch. a is (rows, terms) and b is (terms, columns),
// unless they are stored transposed. The bias is one row.
struct ProductPlan {
  int64_t batch, rows, columns, terms;
  bool a_is_transposed, b_is_transposed;
  bool rectifies;  // Whether negative results then become zero.
  Typed a, b, bias, residual, y;
};

// Reads every byte of the sources and writes every byte of the results, with unspecified values.
// This is the memory limit that the other kernels are measured against.
struct LimitPlan {
  static constexpr int kMaxBuffers = 4;
  struct Buffer {
    std::byte* data;
    int64_t bytes;  // Zero if unused.
  };
  Buffer sources[kMaxBuffers], results[kMaxBuffers];
};

using Plan =
    std::variant<ExpandPlan, ReducePlan, ReversePlan, MultiplyPlan, MultiplyGradPlan,
                 RaggedExpandPlan, SegmentSumPlan, MirrorPlan, FoldPlan, PoolPlan, PoolGradPlan,
                 MaxPoolPlan, MaxPoolGradPlan, ConvPlan, ConvFilterGradPlan, LimitPlan, EdgeSumPlan,
                 EdgeTakePlan, EdgeDotsPlan, ResizePlan, NormPlan, NormGradPlan, ExpSumsPlan,
                 ExpSumsGradPlan, AttentionPlan, AttentionGradPlan, ProductPlan>;

}  // namespace jaxgrad
