// jaxgrad._cuda: the CUDA back end, on XLA's stream.
#include <deque>

#include "cuda/common/backend.h"
#include "xla_ffi/binding/module.h"

namespace jaxgrad {
namespace {

struct CudaBackend {
  using Context = ffi::PlatformStream<cuda::Stream>;
  // The launchers neither allocate nor wait, so XLA may record them in a CUDA graph.
  static constexpr bool kCommandBuffers = true;

  static void run(const Plan& plan, const Call&, cuda::Stream stream) { cuda::run(plan, stream); }
  static std::string strategy(const Plan& plan) { return cuda::strategy(plan); }
  static void load(int device) { cuda::load_kernels(device); }
};

// Runs a kernel without XLA, for compute-sanitizer. `memory` has the host address and the bytes of
// each operand, and then of each result.
void run_alone(const std::string& name, const std::vector<ArraySpec>& operands,
               const std::vector<ArraySpec>& results, const AttributeMap& attributes,
               const std::vector<std::tuple<uintptr_t, int64_t>>& memory) {
  std::vector<Array> in = to_arrays(operands), out = to_arrays(results);
  std::deque<cuda::DeviceCopy> copies;
  for (std::vector<Array>* arrays : {&in, &out}) {
    for (Array& array : *arrays) {
      const auto [address, bytes] = memory.at(copies.size());
      array.data = copies.emplace_back(reinterpret_cast<void*>(address), bytes).data();
    }
  }
  const Kernel& kernel = kernel_named(name);
  const auto [integers, reals] = attributes_for(kernel, attributes);
  cuda::run(kernel.plan({in, out, integers, reals}).value(), nullptr);
  for (size_t i = in.size(); i < copies.size(); ++i) copies[i].copy_back();
}

}  // namespace
}  // namespace jaxgrad

NB_MODULE(_cuda, module) {
  jaxgrad::define_module<jaxgrad::CudaBackend>(module);
  module.def("architectures", jaxgrad::cuda::architectures);
  module.def("toolkit_version", jaxgrad::cuda::toolkit_version);
  module.def("driver_version", jaxgrad::cuda::driver_version);
  module.def("visible_architectures", jaxgrad::cuda::visible_architectures);
  module.def("kernel_count", jaxgrad::cuda::kernel_count);
  module.def("load_kernels", jaxgrad::cuda::load_kernels);
  module.def("run_alone", jaxgrad::run_alone);
}
