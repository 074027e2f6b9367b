// A small kernel with a choice of deliberate faults, to show that the emulator catches each.
#pragma once

#include <cstdint>
#include <string>

namespace jaxgrad::cuda {

// Reverses `blocks` runs of 256 floats through shared memory, unless `fault` gets in the way.
void reverse_with_fault(const std::string& fault, const float* source, float* result,
                        int64_t blocks);

}  // namespace jaxgrad::cuda
