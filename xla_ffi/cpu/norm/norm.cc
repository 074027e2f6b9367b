// Routes a normalization, and adds up its weights' gradients.
#include "xla_ffi/cpu/norm/tiles.h"
#include "xla_ffi/cpu/runtime/kernels.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace norm {

// After the parts' sums come their totals.
WeightGradients::WeightGradients(const NormGradPlan& plan, int64_t parts)
    : plan_(plan),
      parts_(parts),
      channels_(plan.groups * plan.members),
      sums_(new double[(plan.sets.size() * parts + plan.sets.size_of(0)) * 2 * channels_]) {}

void WeightGradients::write() const {
  const int64_t sets = plan_.sets.size(), width = 2 * channels_;
  double* const totals = of_bias(sets, 0);
  std::memset(totals, 0, plan_.sets.size_of(0) * width * sizeof(double));
  for (int64_t i = 0; i < sets * parts_; ++i) {
    const double* from = sums_ + i * width;
    double* to = totals + 2 * weights_of(plan_, i / parts_);
    int64_t c = 0;
    for (; c + kLanes<double> <= width; c += kLanes<double>)
      store(to + c, load(to + c) + load(from + c));
    for (; c < width; ++c) to[c] += from[c];
  }
  for (int64_t at = 0; at < plan_.sets.size_of(0) * channels_; at += channels_) {
    for (int64_t c = 0; c < channels_; ++c) {
      plan_.dbias[at + c] = static_cast<float>(totals[2 * at + c]);
      plan_.dscale[at + c] = static_cast<float>(totals[2 * at + channels_ + c]);
    }
  }
}

}  // namespace norm

void run(const NormPlan& plan, const Threads& threads) {
  if (plan.over == Normalization::Over::kMembers) return norm::run_on_members(plan, threads);
  norm::run_on_channels(plan, threads);
}

void run(const NormGradPlan& plan, const Threads& threads) {
  if (plan.over == Normalization::Over::kMembers) return norm::run_on_members(plan, threads);
  norm::run_on_channels(plan, threads);
}

const char* strategy(const Normalization& plan) {
  if (plan.over == Normalization::Over::kMembers)
    return plan.run == 1 ? "along lines" : "across lines";
  return plan.run == 1 ? "channels last" : "channels first";
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
