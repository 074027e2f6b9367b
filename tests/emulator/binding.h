// What the Python modules of the emulator and of the machine-code interpreter share. Each offers
// what jaxgrad._cuda does, for the CPU platform, and a way to call the kernels without XLA, on
// buffers of the test's own choosing.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda/common/backend.h"
#include "tests/emulator/device.h"
#include "tests/emulator/planted.h"
#include "xla_ffi/binding/describe.h"
#include "xla_ffi/binding/handlers.h"

namespace jaxgrad::emulator {

namespace py = pybind11;

inline std::vector<Buffer> buffers_of(const Plan& plan, const Call& call) {
  const bool has_scratch = std::visit([](const auto& p) { return requires { p.scratch; }; }, plan);
  std::vector<Buffer> buffers;
  for (const Array& array : call.operands) {
    buffers.push_back({static_cast<std::byte*>(array.data), array.bytes(), Buffer::kOperand});
  }
  for (const Array& array : call.results) {
    buffers.push_back({static_cast<std::byte*>(array.data), array.bytes(), Buffer::kResult});
  }
  if (has_scratch) buffers.back().role = Buffer::kScratch;
  return buffers;
}

template <void (*kRun)(const Plan&, std::span<const Buffer>)>
struct HostBackend {
  using Context = ffi::ThreadPool;  // Unused, but a handler has a context.
  static constexpr bool kCommandBuffers = false;

  static void run(const Plan& plan, const Call& call, ffi::ThreadPool&) {
    kRun(plan, buffers_of(plan, call));
  }
  static std::string strategy(const Plan& plan) { return cuda::strategy(plan); }
};

template <auto kRun>
void define_backend(py::module_& module) {
  module.attr("FFI_VERSION") = py::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("strategy", describe<HostBackend<kRun>>);
  module.def("handlers", [] {
    py::dict kernels;
    const auto all = Handlers<HostBackend<kRun>>::all();
    for (size_t k = 0; k < kKernels.size(); ++k) {
      kernels[py::str(kKernels[k].name)] = py::dict(
          py::arg("instantiate") = py::capsule(reinterpret_cast<void*>(all[k].instantiate)),
          py::arg("execute") = py::capsule(reinterpret_cast<void*>(all[k].execute)));
    }
    return kernels;
  });
}

// NumPy arrays as the planners see them.
class Arrays {
 public:
  explicit Arrays(const std::vector<py::array>& given) {
    for (const py::array& array : given) {
      require(array.flags() & py::array::c_style, "arrays must be contiguous");
      specs_.emplace_back(py::str(array.dtype()), array.itemsize(),
                          std::vector<int64_t>(array.shape(), array.shape() + array.ndim()));
    }
    arrays_ = to_arrays(specs_);
    for (size_t i = 0; i < given.size(); ++i) arrays_[i].data = const_cast<void*>(given[i].data());
  }
  operator std::span<const Array>() const { return arrays_; }

 private:
  std::vector<ArraySpec> specs_;
  std::vector<Array> arrays_;
};

struct Planned {
  Planned(const std::string& name, const std::vector<py::array>& operands,
          const std::vector<py::array>& results, const AttributeMap& attributes) {
    const Arrays in(operands), out(results);
    const Kernel& kernel = kernel_named(name);
    const Attributes values = attributes_for(kernel, attributes);
    const Call call{in, out, values.integers, values.reals};
    require_apart(in, out);
    plan = kernel.plan(call).value();
    buffers = buffers_of(plan, call);
  }
  Plan plan;
  std::vector<Buffer> buffers;
};

struct Planted {
  Planted(const std::string& fault, const py::array_t<float>& source, py::array_t<float>& result)
      : buffers{{reinterpret_cast<std::byte*>(const_cast<float*>(source.data())), source.nbytes(),
                 Buffer::kOperand},
                {reinterpret_cast<std::byte*>(result.mutable_data()), result.nbytes(),
                 Buffer::kResult}},
        enqueue([&] {
          cuda::reverse_with_fault(fault, source.data(), result.mutable_data(), source.shape(0));
        }) {}
  Buffer buffers[2];
  std::function<void()> enqueue;
};

}  // namespace jaxgrad::emulator
