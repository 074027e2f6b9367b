// A custom call as the planners see it, free of XLA's types, and the list of kernels.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>

#include "xla_ffi/plan/dtype.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad {

using Ints = std::span<const int64_t>;

// A dense row-major buffer.
struct Array {
  DType dtype;
  int item_bytes;  // 0 for types that are packed several to a byte.
  Ints dims;
  void* data;

  int rank() const { return static_cast<int>(dims.size()); }
  // The number of elements in axes [begin, end).
  int64_t size(int begin, int end) const {
    int64_t size = 1;
    for (int i = begin; i < end; ++i) size *= dims[i];
    return size;
  }
  int64_t size() const { return size(0, rank()); }
  int64_t bytes() const { return size() * item_bytes; }
};

struct Call {
  std::span<const Array> operands, results;
  std::span<const Ints> attributes;    // In the order of `Kernel::attributes`.
  std::span<const double> reals = {};  // In the order of `Kernel::reals`.
};

// A planner checks a call and throws std::invalid_argument if it is wrong. It reads the buffers'
// own dimensions, which a partitioner may have changed, and gives no plan if the results are empty.
using Planner = std::optional<Plan>(const Call&);

Planner plan_expand;            // x -> y, of one rank, each axis of x being y's or 1.
Planner plan_reduce;            // y -> x, scratch.
Planner plan_reverse;           // x -> y.
Planner plan_multiply;          // x, y -> product.
Planner plan_multiply_grad;     // dout, one or two factors -> a result for each factor, scratch.
Planner plan_ragged_expand;     // x, counts -> y, scratch.
Planner plan_segment_sum;       // y, counts -> x, scratch.
Planner plan_edge_sum;          // x, to, perhaps from, and then perhaps weights -> y, scratch.
Planner plan_edge_take;         // y, to -> x.
Planner plan_edge_dots;         // x, to, from, y -> weights.
Planner plan_resize;            // x, and for each axis its runs and its weights -> y.
Planner plan_mirror;            // half -> full.
Planner plan_fold;              // full -> half.
Planner plan_pool;              // x -> means, scratch.
Planner plan_pool_grad;         // the means' cotangent -> dx.
Planner plan_max_pool;          // x -> maxima, and perhaps their indices.
Planner plan_max_pool_grad;     // the maxima's cotangent, indices -> dx.
Planner plan_conv;              // x, filter, perhaps a bias, perhaps a residual -> y.
Planner plan_conv_filter_grad;  // x, y -> filter, perhaps a bias, scratch.
Planner plan_norm;              // x, scale, bias, perhaps a residual -> y, mean, variance.
Planner plan_norm_grad;  // dy, mean, variance, x, scale, bias, perhaps an addend -> 3 gradients.
Planner plan_exp_sums;   // x, perhaps labels -> sums, perhaps those with and of labels, maxima.
Planner plan_exp_sums_grad;   // One or two cotangents, maxima, x, with two the labels -> dx.
Planner plan_attention;       // q, k, v, perhaps a bias, perhaps keep, masks -> out, statistics.
Planner plan_attention_grad;  // dout, out, statistics, the same -> dq, dk, dv, perhaps dscores.
Planner plan_product;         // a, b, perhaps a bias, perhaps a residual -> y.
Planner plan_limit;           // anything -> anything.

// Exported programs embed a target's name, operands and attributes. Never change an entry: add one
// with the next version, and keep the old one.
struct Kernel {
  std::string_view name;  // The custom-call target, less its "jaxgrad_" prefix.
  Planner* plan;
  std::span<const std::string_view> attributes;  // Each is an array of int64.
  std::span<const std::string_view> reals = {};  // Attributes that are each one float64.
};

inline constexpr std::string_view kRaggedAttributes[] = {"axis"}, kReverseAttributes[] = {"axes"},
                                  kMultiplyAttributes[] = {"conjugate"},
                                  kMultiplyGradAttributes[] = {"conjugate_dout",
                                                               "conjugate_factor"},
                                  kHermitianAttributes[] = {"axes", "conjugate"};
inline constexpr std::string_view kPoolAttributes[] = {
    "axis", "window", "stride", "pad_low", "pad_high", "count_padding", "divisor"};
inline constexpr std::string_view kMaxPoolAttributes[] = {"axis",    "window",   "stride",
                                                          "pad_low", "dilation", "as_xla"};
// A convolution has all of these, its filter's gradient the first nine, and version 1 of each
// seven.
inline constexpr std::string_view kConvAttributes[] = {
    "stride",  "dilation", "spacing", "pad_low", "groups",   "channels_last",
    "flipped", "swapped",  "direct",  "bias",    "residual", "rectifies"};
inline constexpr std::string_view kEdgeAttributes[] = {"outside"},
                                  kResizeAttributes[] = {"axes", "before", "after"};

inline constexpr std::string_view kNormAttributes[] = {"axes", "centres", "activation"},
                                  kNormReals[] = {"epsilon"};
inline constexpr std::string_view kAttentionAttributes[] = {"axis", "window", "bias", "keep"},
                                  kAttentionReals[] = {"scale", "fill", "boost"};
inline constexpr std::string_view kProductAttributes[] = {"a_is_transposed", "b_is_transposed",
                                                          "bias", "residual", "rectifies"};

inline constexpr std::array kKernels = {
    Kernel{"expand_v1", plan_expand, {}},
    Kernel{"reduce_v1", plan_reduce, {}},
    Kernel{"reverse_v1", plan_reverse, kReverseAttributes},
    Kernel{"multiply_v1", plan_multiply, kMultiplyAttributes},
    Kernel{"multiply_grad_v1", plan_multiply_grad, kMultiplyGradAttributes},
    Kernel{"ragged_expand_v1", plan_ragged_expand, kRaggedAttributes},
    Kernel{"segment_sum_v1", plan_segment_sum, kRaggedAttributes},
    Kernel{"mirror_v1", plan_mirror, kHermitianAttributes},
    Kernel{"fold_v1", plan_fold, kHermitianAttributes},
    Kernel{"pool_v1", plan_pool, kPoolAttributes},
    Kernel{"pool_grad_v1", plan_pool_grad, kPoolAttributes},
    Kernel{"max_pool_v1", plan_max_pool, kMaxPoolAttributes},
    Kernel{"max_pool_grad_v1", plan_max_pool_grad, kMaxPoolAttributes},
    Kernel{"conv_v1", plan_conv, {kConvAttributes, 7}},
    Kernel{"conv_filter_grad_v1", plan_conv_filter_grad, {kConvAttributes, 7}},
    Kernel{"conv_v2", plan_conv, kConvAttributes},
    Kernel{"conv_filter_grad_v2", plan_conv_filter_grad, {kConvAttributes, 9}},
    Kernel{"edge_sum_v1", plan_edge_sum, kEdgeAttributes},
    Kernel{"edge_take_v1", plan_edge_take, {}},
    Kernel{"edge_dots_v1", plan_edge_dots, kEdgeAttributes},
    Kernel{"resize_v1", plan_resize, kResizeAttributes},
    Kernel{"norm_v1", plan_norm, kNormAttributes, kNormReals},
    Kernel{"norm_grad_v1", plan_norm_grad, kNormAttributes, kNormReals},
    Kernel{"exp_sums_v1", plan_exp_sums, {}},
    Kernel{"exp_sums_grad_v1", plan_exp_sums_grad, {}},
    Kernel{"attention_v1", plan_attention, kAttentionAttributes, kAttentionReals},
    Kernel{"attention_grad_v1", plan_attention_grad, kAttentionAttributes, kAttentionReals},
    Kernel{"product_v1", plan_product, kProductAttributes},
    Kernel{"limit_v1", plan_limit, {}},
};

}  // namespace jaxgrad
