// The CPU back end as its callers see it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "xla_ffi/cpu/runtime/threads.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu {

void run(const Plan& plan, const Threads& threads);
std::string strategy(const Plan& plan);

// Does nothing but independent multiply-adds in float32, to measure their peak. Gives their number.
int64_t multiply_adds(int64_t rounds);

// The builds of the kernels that this processor can run, from the plainest to the fastest. If
// there is none, nothing else here may be called.
std::vector<std::string> instruction_sets();
// The build in use: at first the fastest.
std::string instruction_set();
void use_instruction_set(const std::string& name);

}  // namespace jaxgrad::cpu
