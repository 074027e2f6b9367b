// Whether this build suits the machine, asked before any kernel is trusted to it.
#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/backend.h"

namespace jaxgrad::cuda {

std::vector<int> architectures() {
  std::vector<int> capabilities{__CUDA_ARCH_LIST__};
  for (int& capability : capabilities) capability /= 10;
  return capabilities;
}

std::string why_unusable() {
  int devices = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&devices)) return cudaGetErrorString(error);

  // A newer GPU compiles the PTX of an older one.
  const int oldest = std::ranges::min(architectures());
  for (int device = 0; device < devices; ++device) {
    int major = 0, minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
    if (10 * major + minor >= oldest) return "";
  }
  return "the kernels were built for sm_" + std::to_string(oldest) + ", and every GPU is older";
}

}  // namespace jaxgrad::cuda
