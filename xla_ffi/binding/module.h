// What every back end's Python module offers. jaxgrad/_native/backends.py is the other side.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "xla_ffi/binding/describe.h"
#include "xla_ffi/binding/handlers.h"

namespace jaxgrad {

namespace nb = nanobind;

template <typename Backend>
void define_module(nb::module_& module) {
  module.attr("FFI_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("strategy", describe<Backend>);
  module.def("handlers", [] {
    nb::dict kernels;
    const auto handlers = Handlers<Backend>::all();
    for (size_t k = 0; k < kKernels.size(); ++k) {
      nb::dict stages;
      stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(handlers[k].instantiate));
      if (handlers[k].initialize)
        stages["initialize"] = nb::capsule(reinterpret_cast<void*>(handlers[k].initialize));
      stages["execute"] = nb::capsule(reinterpret_cast<void*>(handlers[k].execute));
      kernels[std::string(kKernels[k].name).c_str()] = stages;
    }
    return kernels;
  });
}

}  // namespace jaxgrad
