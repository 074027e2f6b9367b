// The XLA FFI handlers, written once for every back end. A back end is a type with
//
//   using Context = ...;  // What it asks XLA for: a thread pool, a stream.
//   static constexpr bool kCommandBuffers = ...;
//   static void run(const Plan&, const Call&, the decoded Context);  // Throws if it fails.
//   static std::string strategy(const Plan&);  // How `run` would go about it.
//   static void load(int device);  // Optional: readies a device, before a program starts on it.
#pragma once

#include <array>
#include <exception>
#include <string>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"
#include "xla_ffi/binding/describe.h"
#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad {

namespace ffi = xla::ffi;

inline Array to_array(const ffi::AnyBuffer& buffer) {
  const auto dims = buffer.dimensions();
  const auto as = [&](DType dtype, int item_bytes) {
    return Array{dtype, item_bytes, {dims.begin(), dims.size()}, buffer.untyped_data()};
  };
  switch (buffer.element_type()) {
    case ffi::DataType::F16:
      return as(DType::kF16, 2);
    case ffi::DataType::BF16:
      return as(DType::kBF16, 2);
    case ffi::DataType::F32:
      return as(DType::kF32, 4);
    case ffi::DataType::F64:
      return as(DType::kF64, 8);
    case ffi::DataType::C64:
      return as(DType::kC64, 8);
    case ffi::DataType::C128:
      return as(DType::kC128, 16);
    case ffi::DataType::S32:
      return as(DType::kS32, 4);
    case ffi::DataType::S64:
      return as(DType::kS64, 8);
    case ffi::DataType::U64:
      return as(DType::kOther, 8);
    case ffi::DataType::U32:
      return as(DType::kOther, 4);
    case ffi::DataType::S16:
    case ffi::DataType::U16:
      return as(DType::kOther, 2);
    case ffi::DataType::PRED:
    case ffi::DataType::S8:
    case ffi::DataType::U8:
    case ffi::DataType::F8E5M2:
    case ffi::DataType::F8E4M3:
    case ffi::DataType::F8E4M3FN:
    case ffi::DataType::F8E4M3B11FNUZ:
    case ffi::DataType::F8E5M2FNUZ:
    case ffi::DataType::F8E4M3FNUZ:
    case ffi::DataType::F8E3M4:
    case ffi::DataType::F8E8M0FNU:
      return as(DType::kOther, 1);
    default:
      return as(DType::kOther, 0);
  }
}

inline Attributes decode_attributes(const Kernel& kernel, const ffi::Dictionary& given) {
  Attributes attributes;
  attributes.integers.reserve(kernel.attributes.size());
  for (const std::string_view name : kernel.attributes) {
    auto value = given.get<ffi::Span<const int64_t>>(name);
    require(value.has_value(), "the attribute ", name, " must be an array of int64");
    attributes.integers.emplace_back(value->begin(), value->size());
  }
  for (const std::string_view name : kernel.reals) {
    auto value = given.get<double>(name);
    require(value.has_value(), "the attribute ", name, " must be a float64");
    attributes.reals.push_back(*value);
  }
  const size_t count = kernel.attributes.size() + kernel.reals.size();
  require(given.size() == count, "expected ", count, " attributes, got ", given.size());
  return attributes;
}

// Runs `body`, and gives what it throws as an error that names the kernel.
template <typename Body>
ffi::Error guarded(std::string_view name, Body&& body) {
  const auto error = [&](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, "jaxgrad_" + std::string(name) + ": " + what);
  };
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& e) {
    return error(ffi::ErrorCode::kInvalidArgument, e.what());
  } catch (const std::exception& e) {
    return error(ffi::ErrorCode::kInternal, e.what());
  }
}

// The FFI's own code allocates too, and so does the making of an error. XLA must see no exception.
template <typename Body>
XLA_FFI_Error* without_throwing(XLA_FFI_CallFrame* frame, Body body) noexcept {
  try {
    return body();
  } catch (...) {
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                   "jaxgrad: out of memory", XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
}

template <typename Backend, const auto& kList = kKernels>
class Handlers {
 public:
  struct Stages {
    XLA_FFI_Handler* instantiate;  // Checks the attributes while the program is compiled.
    XLA_FFI_Handler* initialize;   // Null for a back end that has nothing to load.
    XLA_FFI_Handler* execute;
  };

  // The handlers of each entry of kList.
  static std::array<Stages, kList.size()> all() {
    return []<size_t... K>(std::index_sequence<K...>) {
      return std::array{Stages{instantiate<K>, kLoads ? initialize : nullptr, execute<K>}...};
    }(std::make_index_sequence<kList.size()>());
  }

 private:
  static constexpr bool kLoads = requires { Backend::load(0); };
  using Context = typename ffi::CtxDecoding<typename Backend::Context>::Type;

  static void run(const Kernel& kernel, Context& context, ffi::RemainingArgs args,
                  ffi::RemainingRets rets, const ffi::Dictionary& attributes) {
    std::vector<Array> arrays(args.size() + rets.size());
    const std::span operands(arrays.data(), args.size()),
        results = std::span(arrays).last(rets.size());
    for (size_t i = 0; i < args.size(); ++i) {
      auto buffer = args.get<ffi::AnyBuffer>(i);
      require(buffer.has_value(), "operand ", i, " must be an array");
      operands[i] = to_array(*buffer);
    }
    for (size_t i = 0; i < rets.size(); ++i) {
      auto buffer = rets.get<ffi::AnyBuffer>(i);
      require(buffer.has_value(), "result ", i, " must be an array");
      results[i] = to_array(**buffer);
    }
    require_apart(operands, results);
    const Attributes values = decode_attributes(kernel, attributes);
    const Call call{operands, results, values.integers, values.reals};
    if (const auto plan = kernel.plan(call)) Backend::run(*plan, call, context);
  }

  // The handlers are built by functions that all kernels share, since each use of the FFI's
  // templates costs about a second of compilation.
  static ffi::Ffi* bind_instantiate(const Kernel& kernel) {
    return with_traits(ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs(),
                       [&kernel](ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary given) {
                         return guarded(kernel.name, [&] { decode_attributes(kernel, given); });
                       });
  }

  static ffi::Ffi* bind_execute(const Kernel& kernel) {
    return with_traits(
        ffi::Ffi::Bind().Ctx<typename Backend::Context>().RemainingArgs().RemainingRets().Attrs(),
        [&kernel](Context context, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary given) {
          return guarded(kernel.name, [&] { run(kernel, context, args, rets, given); });
        });
  }

  template <typename Binding, typename F>
  static ffi::Ffi* with_traits(Binding binding, F f) {
    if constexpr (Backend::kCommandBuffers) {
      return binding.To(f, {ffi::Traits::kCmdBufferCompatible}).release();
    } else {
      return binding.To(f).release();
    }
  }

  template <size_t K>
  static XLA_FFI_Error* instantiate(XLA_FFI_CallFrame* frame) {
    return without_throwing(frame, [=] {
      static const ffi::Ffi* handler = bind_instantiate(kList[K]);
      return handler->Call(frame);
    });
  }

  static XLA_FFI_Error* initialize([[maybe_unused]] XLA_FFI_CallFrame* frame) {
    if constexpr (kLoads) {
      return without_throwing(frame, [=] {
        static const ffi::Ffi* handler = with_traits(
            ffi::Ffi::BindInitialize()
                .Ctx<ffi::DeviceOrdinal>()
                .RemainingArgs()
                .RemainingRets()
                .Attrs(),
            [](int32_t device, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
              return guarded("load", [&] { Backend::load(device); });
            });
        return handler->Call(frame);
      });
    }
    return nullptr;
  }

  template <size_t K>
  static XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
    return without_throwing(frame, [=] {
      static const ffi::Ffi* handler = bind_execute(kList[K]);
      return handler->Call(frame);
    });
  }
};

}  // namespace jaxgrad
