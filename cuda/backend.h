// The CUDA back end as its callers see it. This header needs no CUDA toolkit.
#pragma once

#include <string>
#include <vector>

#include "xla_ffi/plan/plans.h"

struct CUstream_st;

namespace jaxgrad::cuda {

using Stream = CUstream_st*;  // cudaStream_t.

// Enqueues the plan's kernels, without allocating or waiting. Throws if a launch is refused.
void run(const Plan& plan, Stream stream);

// The kernels that `run` would launch, in order, joined by " + ". It needs no device.
std::string strategy(const Plan& plan);

// Why this build cannot run on the visible GPUs, or "" if it can. It creates no CUDA context.
std::string why_unusable();

// The compute capabilities that were compiled for, such as 90.
std::vector<int> architectures();

}  // namespace jaxgrad::cuda
