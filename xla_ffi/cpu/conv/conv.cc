// Chooses between direct sums and minimal filtering, from the shapes and then from the values.
#include "xla_ffi/cpu/conv/direct.h"
#include "xla_ffi/cpu/conv/schedule.h"
#include "xla_ffi/cpu/conv/winograd.h"
#include "xla_ffi/cpu/runtime/kernels.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// An array of the call.
struct Elements {
  DType dtype;
  const void* data;
  int64_t size;
};

Elements elements(const Convolution& conv, const void* data, int64_t Taps::* extent, int64_t each) {
  const int64_t positions = for_axes([&](int a) { return conv.axes[a].*extent; }).volume();
  return {conv.dtype, data, conv.sets.size() * conv.groups * positions * each};
}

Elements filter_of(const Convolution& conv) {
  return elements(conv, conv.filter, &Taps::taps, conv.inputs * conv.outputs);
}

// Whether `fails` is false in every lane. It stops soon after the first where it is not.
template <typename F>
bool none_of(const Elements& array, const F& fails) {
  bool holds = true;
  visit_real(array.dtype, [&]<typename T>(T) {
    constexpr int64_t kRun = 64 * kLanes<T>;
    const Source<T> source(array.data, array.size);
    for (int64_t begin = 0; holds && begin < array.size; begin += kRun) {
      Bits<Real<T>> found{};
      for (int64_t i = begin; i < std::min(begin + kRun, array.size); i += kLanes<T>)
        found |= fails(source.load(i));
      for (int i = 0; i < kLanes<T>; ++i) holds &= !found[i];
    }
  });
  return holds;
}

bool is_finite(const Elements& array) {
  return none_of(array, [](auto v) { return v - v != 0; });
}

// Whether all are multiples of 2^-8, as in masks, counts and stencils. Direct sums of such numbers
// are exact, and programs rely on that.
bool is_whole(const Elements& array) {
  return none_of(array, [](auto v) {
    constexpr float kRounder = 0x1p15f;  // From here on, all floats are such multiples.
    v = v < 0 ? -v : v;
    return (v < kRounder) & (v + kRounder - kRounder != v);
  });
}

// Those of the factors that must be whole for the sums to be exact. Going forward x is not asked,
// so that one example's bits do not depend on whether the others are whole.
bool may_be_exact(const ConvPlan& plan) { return is_whole(filter_of(plan)); }
bool may_be_exact(const ConvFilterGradPlan& plan) {
  const int64_t examples = plan.sharers.size();
  return is_whole(elements(plan, plan.x, &Taps::size, examples * plan.inputs)) &&
         is_whole(elements(plan, plan.y, &Taps::count, examples * plan.outputs));
}

template <typename P>
std::optional<Tiling> tiling_of(const P& plan) {
  if (plan.direct || plan.dtype == DType::kF64 || choose_lanes(plan) != Lanes::kOutputs) return {};
  return Tiling::of(plan, std::is_same_v<P, ConvFilterGradPlan>);
}

template <typename P>
void run_either_way(const P& plan, const Threads& threads) {
  const std::optional<Tiling> tiling = tiling_of(plan);
  if (!tiling || may_be_exact(plan) || !run_by_points(plan, *tiling, threads))
    run_directly(plan, threads);
}

// The same gradient with x and y in each other's place, if x's channels fill the lanes far better.
std::optional<ConvFilterGradPlan> turned(ConvFilterGradPlan plan) {
  const bool gains = 2 * plan.outputs <= std::min<int64_t>(plan.inputs, kLanes<float>);
  if (!gains || plan.groups > 1 || plan.bias) return {};
  std::swap(plan.x, plan.y), std::swap(plan.inputs, plan.outputs);
  plan.flipped = !plan.flipped, plan.swapped = !plan.swapped;
  for (Taps& axis : plan.axes) {
    std::swap(axis.size, axis.count), std::swap(axis.stride, axis.spacing);
    axis.pad_low = (axis.taps - 1) * axis.dilation - axis.pad_low;
  }
  if (choose_lanes(plan) != Lanes::kOutputs) return {};
  return plan;
}

template <typename P>
const char* way_of(const P& plan) {
  constexpr const char* kNames[] = {"lanes of outputs", "lanes of groups", "lanes of tiles"};
  return tiling_of(plan) ? "minimal filtering" : kNames[static_cast<int>(choose_lanes(plan))];
}

}  // namespace

void run(const ConvPlan& plan, const Threads& threads) { run_either_way(plan, threads); }

void run(const ConvFilterGradPlan& plan, const Threads& threads) {
  if (const auto other = turned(plan)) {
    // That pads y, and its zeros would carry a NaN of x to weights that do not depend on it.
    run_either_way(*other, threads);
    if (is_finite(filter_of(plan))) return;
  }
  run_either_way(plan, threads);
}

const char* strategy(const ConvPlan& plan) { return way_of(plan); }
const char* strategy(const ConvFilterGradPlan& plan) { return way_of(turned(plan).value_or(plan)); }

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
