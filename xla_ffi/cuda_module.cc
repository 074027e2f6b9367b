// jaxgrad._cuda: the CUDA back end, on XLA's stream.
#include "cuda/backend.h"
#include "xla_ffi/module.h"

namespace jaxgrad {
namespace {

struct CudaBackend {
  using Context = ffi::PlatformStream<cuda::Stream>;
  // The launchers neither allocate nor wait, so XLA may record them in a CUDA graph.
  static constexpr bool kCommandBuffers = true;

  static void run(const Plan& plan, const Call&, cuda::Stream stream) { cuda::run(plan, stream); }
  static std::string strategy(const Plan& plan) { return cuda::strategy(plan); }
};

}  // namespace
}  // namespace jaxgrad

NB_MODULE(_cuda, module) {
  jaxgrad::define_module<jaxgrad::CudaBackend>(module);
  module.def("architectures", jaxgrad::cuda::architectures);
  module.def("why_unusable", jaxgrad::cuda::why_unusable);
}
