// Planners for attention and its gradient. All arrays have one rank, with their tokens along one
// axis, and with features or keys along the last.
#include <vector>

#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad {
namespace {

constexpr int64_t kMostTokens = INT32_MAX / 2;  // A query's place plus a window is an int32.

class Shapes {
 public:
  Shapes(const Array& q, const Array& k, const Array& v, int64_t axis) : q_(q), axis_(axis) {
    require(0 <= axis && axis < q.rank() - 1, "axis must come before the last of ", q.dims,
            ", got ", axis);
    require(k.rank() == q.rank() && v.rank() == q.rank(), "q, k and v must have one rank");
    for (const bool is_shared : {true, false}) {
      for (int a = q.rank() - 2; a >= 0; --a) {
        if (a != axis && q.dims[a] != 1 && (k.dims[a] == 1 && v.dims[a] == 1) == is_shared)
          batch.push_back(a);
      }
      if (is_shared) shared = batch.size();
    }
    require(batch.size() <= Attention::kMostAxes, "the kernel takes at most ", Attention::kMostAxes,
            " axes of examples and heads");
  }

  std::vector<int64_t> with(int64_t tokens, int64_t last) const {
    std::vector<int64_t> dims(q_.dims.begin(), q_.dims.end());
    dims[axis_] = tokens, dims.back() = last;
    return dims;
  }

  // An array that broadcasts to that shape.
  Attention::Strided strided(const Array& array, const Typed& type, int64_t tokens, int64_t last,
                             std::string_view name) const {
    const std::vector<int64_t> dims = with(tokens, last);
    require_broadcasts(array, {array.dtype, 0, dims, nullptr}, name);
    const auto stride = [&](int a) {
      return array.dims[a] == 1 ? 0 : array.size(a + 1, array.rank());
    };
    Attention::Strided found{type, {}, stride(axis_), stride(array.rank() - 1)};
    for (size_t i = 0; i < batch.size(); ++i) found.batch[i] = stride(batch[i]);
    return found;
  }

  std::vector<int> batch;
  size_t shared;

 private:
  const Array& q_;
  int axis_;
};

// `inputs` are the operands of the forward pass. Gives whether there is any query.
bool describe(Attention& plan, const Call& call, std::span<const Array> inputs, const Array& out,
              const Array& statistics, const Shapes& shapes) {
  const Array &q = inputs[0], &k = inputs[1], &v = inputs[2];
  const int64_t axis = call.attributes[0][0];
  plan.rank = static_cast<int>(shapes.batch.size());
  plan.heads = plan.sharers = 1;
  for (size_t i = 0; i < shapes.batch.size(); ++i)
    (i < shapes.shared ? plan.sharers : plan.heads) *= plan.batch[i] = q.dims[shapes.batch[i]];
  plan.queries = q.dims[axis], plan.keys = k.dims[axis];
  plan.depth = q.dims.back(), plan.value_depth = v.dims.back();
  require(k.dims.back() == plan.depth && v.dims[axis] == plan.keys, "q ", q.dims, ", k ", k.dims,
          " and v ", v.dims, " do not fit together");
  require(std::max(plan.depth, plan.value_depth) <= plan.kMostDepth, "the kernel takes at most ",
          plan.kMostDepth, " features in a head");
  require(std::max(plan.queries, plan.keys) <= kMostTokens, "there must be under 2^30 tokens");

  const Ints window = call.attributes[1];
  require(window.size() == 2, "window must hold two numbers, got ", window);
  plan.before = std::clamp(window[0], -kMostTokens, kMostTokens);
  plan.after = std::clamp(window[1], -kMostTokens, kMostTokens);
  plan.scale = static_cast<float>(call.reals[0]), plan.fill = static_cast<float>(call.reals[1]);
  plan.boost = static_cast<float>(call.reals[2]);

  const auto numbers = [&](const Array& array, int64_t tokens, int64_t last,
                           std::string_view name) {
    return shapes.strided(array, typed(array, array.dims, name), tokens, last, name);
  };
  const auto booleans = [&](const Array& array) {
    require(array.dtype == DType::kOther && array.item_bytes == 1, "a mask must be boolean");
    return shapes.strided(array, {array.dtype, array.data, true}, plan.queries, plan.keys,
                          "a mask");
  };
  plan.q = numbers(q, plan.queries, plan.depth, "q");
  plan.k = numbers(k, plan.keys, plan.depth, "k");
  plan.v = numbers(v, plan.keys, plan.value_depth, "v");
  require_shape(out, shapes.with(plan.queries, plan.value_depth), "the result");
  plan.out = numbers(out, plan.queries, plan.value_depth, "the result");
  floats(statistics, shapes.with(plan.queries, 2), "the statistics");
  plan.statistics = numbers(statistics, plan.queries, 2, "the statistics");

  const bool has_bias = flag(scalar(call.attributes[2], "bias"), "bias"),
             has_keep = flag(scalar(call.attributes[3], "keep"), "keep");
  const size_t least = 3 + has_bias + has_keep;
  require(least <= inputs.size() && inputs.size() <= least + plan.kMostMasks, "expected ", least,
          " inputs and up to ", plan.kMostMasks, " masks, got ", inputs.size());
  if (has_bias) plan.bias = numbers(inputs[3], plan.queries, plan.keys, "the bias");
  if (has_keep) plan.keep = booleans(inputs[least - 1]);
  for (size_t i = least; i < inputs.size(); ++i) plan.masks[i - least] = booleans(inputs[i]);

  const auto is_empty = [](const Array& array) { return array.size() == 0; };
  if (std::ranges::all_of(call.results, is_empty)) return false;
  require(std::ranges::none_of(inputs, is_empty), "an operand is empty but a result is not");
  return true;
}

Shapes shapes_of(const Call& call, size_t first) {
  const Array* inputs = &call.operands[first];
  return {inputs[0], inputs[1], inputs[2], scalar(call.attributes[0], "axis")};
}

}  // namespace

std::optional<Plan> plan_attention(const Call& call) {
  require_arity(call, std::max<size_t>(call.operands.size(), 3), 2);
  AttentionPlan plan{};
  if (!describe(plan, call, call.operands, call.results[0], call.results[1], shapes_of(call, 0)))
    return {};
  return plan;
}

std::optional<Plan> plan_attention_grad(const Call& call) {
  require_arity(call, std::max<size_t>(call.operands.size(), 6), call.results.size() == 4 ? 4 : 3);
  const auto inputs = call.operands.subspan(3);
  const Shapes shapes = shapes_of(call, 3);
  AttentionGradPlan plan{};
  const bool has_work = describe(plan, call, inputs, call.operands[1], call.operands[2], shapes);
  for (const int a : shapes.batch) {
    require(inputs[1].dims[a] == inputs[2].dims[a], "k ", inputs[1].dims, " and v ", inputs[2].dims,
            " must have the same heads");
  }
  plan.dout = typed(call.operands[0], call.operands[1].dims, "the cotangent");
  plan.dq = floats(call.results[0], inputs[0].dims, "dq");
  plan.dk = floats(call.results[1], inputs[1].dims, "dk");
  plan.dv = floats(call.results[2], inputs[2].dims, "dv");
  if (call.results.size() == 4) {
    const Array& dscores = call.results[3];
    float* data = floats(dscores, shapes.with(plan.queries, plan.keys), "the bias's gradient");
    plan.dscores = shapes.strided(dscores, {DType::kF32, data, true}, plan.queries, plan.keys,
                                  "the bias's gradient");
  }
  if (!has_work) return {};
  return plan;
}

}  // namespace jaxgrad
