// Convolutions of any kind, with one product for each tap.
#pragma once

#include "xla_ffi/cpu/runtime/threads.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

void run_directly(const ConvPlan& plan, const Threads& threads);
void run_directly(const ConvFilterGradPlan& plan, const Threads& threads);

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
