// jaxgrad._cpu: the CPU back end, on XLA's thread pool.
#include "xla_ffi/binding/module.h"
#include "xla_ffi/cpu/runtime/backend.h"
#include "xla_ffi/cpu/runtime/memory.h"
#include "xla_ffi/cpu/runtime/recycling.h"

namespace jaxgrad {
namespace {

class XlaThreads final : public cpu::Threads {
 public:
  explicit XlaThreads(ffi::ThreadPool& pool) : pool_(pool) {}
  int64_t count() const override { return pool_.num_threads(); }
  void schedule(std::function<void()> task) const override { pool_.Schedule(std::move(task)); }

 private:
  ffi::ThreadPool& pool_;
};

struct CpuBackend {
  using Context = ffi::ThreadPool;
  static constexpr bool kCommandBuffers = false;

  static void run(const Plan& plan, const Call& call, ffi::ThreadPool& pool) {
    for (const Array& result : call.results) cpu::prefer_huge_pages(result.data, result.bytes());
    cpu::run(plan, XlaThreads(pool));
  }
  static std::string strategy(const Plan& plan) { return cpu::strategy(plan); }
};

}  // namespace
}  // namespace jaxgrad

NB_MODULE(_cpu, module) {
  if (jaxgrad::cpu::instruction_sets().empty()) {
    throw std::runtime_error(
        "jaxgrad's kernels were built for a newer processor than this one. Build them again here, "
        "or with JAXGRAD_CPU_BUILDS=all.");
  }
  jaxgrad::define_module<jaxgrad::CpuBackend>(module);
  module.def("instruction_sets", jaxgrad::cpu::instruction_sets);
  module.def("instruction_set", jaxgrad::cpu::instruction_set);
  module.def("use_instruction_set", jaxgrad::cpu::use_instruction_set);
  module.def("multiply_adds", jaxgrad::cpu::multiply_adds,
             nanobind::call_guard<nanobind::gil_scoped_release>());
  module.def("bypass_bytes", jaxgrad::cpu::bypass_bytes);
  module.def("set_bypass_bytes", jaxgrad::cpu::set_bypass_bytes);
  module.def("recycle_buffers", jaxgrad::cpu::recycle_buffers);
  module.def("recycled_bytes", jaxgrad::cpu::recycled_bytes);
  module.def("redirected_imports", jaxgrad::cpu::redirected_imports);
}
