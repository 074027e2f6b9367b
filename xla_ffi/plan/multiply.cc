// Planners for the broadcast product and its gradient.
#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"
#include "xla_ffi/plan/walk_builder.h"

namespace jaxgrad {
namespace {

// `array` takes part in a product as large as `full`, in its dtype or as one component of it.
void require_part_of(const Array& array, const Array& full, std::string_view name) {
  require(array.dtype == full.dtype || array.dtype == real_type(full.dtype), name,
          " must have the product's dtype, or that of its real part");
  require_broadcasts(array, full, name);
}

// With `by_components`, the walk is over reals, and complex arrays gain an axis of two.
template <int N>
Walk<N> product_walk(const Array& full, std::span<const Array* const> parts, bool by_components) {
  WalkBuilder<N> builder;
  const auto add = [&](int64_t size, auto moves) {
    std::array<Direction, N> directions{};
    for (size_t k = 0; k < parts.size(); ++k) directions[k] = forward_if(moves(*parts[k]));
    builder.add(size, directions);
  };
  if (by_components) add(2, [](const Array& part) { return is_complex(part.dtype); });
  for (int i = full.rank() - 1; i >= 0; --i) {
    add(full.dims[i], [i](const Array& part) { return part.dims[i] != 1; });
  }
  return builder.finish(static_cast<int>(parts.size()));
}

}  // namespace

std::optional<Plan> plan_multiply(const Call& call) {
  require_arity(call, 2, 1);
  const Array &x = call.operands[0], &y = call.operands[1], &out = call.results[0];
  const Ints conjugate = call.attributes[0];
  require_inexact(out, "the result");
  require_part_of(x, out, "x");
  require_part_of(y, out, "y");
  require(x.dtype == out.dtype || y.dtype == out.dtype, "x or y must have the result's dtype");
  require(conjugate.size() == 2, "conjugate must hold two flags, got ", conjugate);
  const bool conj_x = flag(conjugate[0], "conjugate") && is_complex(x.dtype);
  const bool conj_y = flag(conjugate[1], "conjugate") && is_complex(y.dtype);
  if (out.size() == 0) return {};

  const bool mixed = x.dtype != y.dtype;
  const Array* parts[] = {&x, &y};
  return MultiplyPlan{
      mixed ? real_type(out.dtype) : out.dtype,
      product_walk<2>(out, parts, mixed),
      x.data,
      y.data,
      out.data,
      mixed ? Negate{false, false, conj_x || conj_y} : Negate{conj_x, conj_y, false}};
}

std::optional<Plan> plan_multiply_grad(const Call& call) {
  const size_t terms = call.operands.size() == 3 ? 2 : 1;
  require_arity(call, terms + 1, terms + 1);
  const Array& dout = call.operands[0];
  const Ints conjugate_dout = call.attributes[0], conjugate_factor = call.attributes[1];
  require_inexact(dout, "dout");
  require(conjugate_dout.size() == terms && conjugate_factor.size() == terms,
          "conjugate_dout and conjugate_factor must each hold a flag for each factor");

  MultiplyGradPlan plan{};
  const Array* parts[4];
  const bool mixed = call.operands[1].dtype != call.results[0].dtype;
  bool any_work = false;
  for (size_t t = 0; t < terms; ++t) {
    const Array &factor = call.operands[t + 1], &result = call.results[t];
    require_part_of(factor, dout, "a factor");
    require_part_of(result, dout, "a result");
    require(factor.dtype == dout.dtype || result.dtype == dout.dtype,
            "a factor or its result must have dout's dtype");
    require((factor.dtype != result.dtype) == mixed,
            "either every factor has its result's dtype, or none has");
    const bool conj_dout = flag(conjugate_dout[t], "conjugate_dout") && is_complex(dout.dtype);
    const bool conj_factor =
        flag(conjugate_factor[t], "conjugate_factor") && is_complex(factor.dtype);
    // A real result is re * re - im * im, and each conjugation turns that sign over.
    const bool odd = is_complex(result.dtype) ? conj_dout : conj_dout == conj_factor;
    plan.terms[t] = {factor.data, result.data,
                     mixed ? Negate{false, false, odd} : Negate{conj_dout, conj_factor, false}};
    parts[2 * t] = &factor;
    parts[2 * t + 1] = &result;
    any_work |= has_work(dout, result);
  }
  plan.scratch = scratch_of(call);
  if (!any_work) return {};
  plan.dtype = mixed ? real_type(dout.dtype) : dout.dtype;
  plan.walk = product_walk<4>(dout, {parts, 2 * terms}, mixed);
  plan.dout = dout.data;
  plan.term_count = static_cast<int>(terms);
  return plan;
}

}  // namespace jaxgrad
