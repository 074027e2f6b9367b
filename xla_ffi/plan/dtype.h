// The element types that kernels compute in, and the switch from a run-time type to a template.
#pragma once

#include <cstdint>

// Marks plan code that CUDA kernels also call.
#ifdef __CUDACC__
#define JAXGRAD_HOST_DEVICE __host__ __device__
#else
#define JAXGRAD_HOST_DEVICE
#endif

namespace jaxgrad {

// kOther is any other type of whole bytes: it can be moved, but not added or multiplied.
enum class DType : uint8_t { kF16, kBF16, kF32, kF64, kC64, kC128, kS32, kS64, kOther };

// Storage types. Each back end brings its own conversions and arithmetic.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
template <typename Real>
struct Complex {
  Real re, im;
};

constexpr bool is_inexact(DType dtype) { return dtype <= DType::kC128; }
constexpr bool is_complex(DType dtype) { return dtype == DType::kC64 || dtype == DType::kC128; }

// The type of one component, and how many components an element has.
constexpr DType real_type(DType dtype) {
  return dtype == DType::kC64 ? DType::kF32 : dtype == DType::kC128 ? DType::kF64 : dtype;
}
constexpr int components(DType dtype) { return is_complex(dtype) ? 2 : 1; }

constexpr int real_bytes(DType dtype) {
  return dtype == DType::kF64 ? 8 : dtype == DType::kF32 ? 4 : 2;
}

// Calls `f(T{})` with the storage type T of a real floating-point `dtype`.
template <typename F>
auto visit_real(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kF16:
      return f(Float16{});
    case DType::kBF16:
      return f(BFloat16{});
    case DType::kF64:
      return f(double{});
    default:
      return f(float{});
  }
}

// As `visit_real`, with the complex types too.
template <typename F>
auto visit_inexact(DType dtype, F&& f) {
  if (dtype == DType::kC64) return f(Complex<float>{});
  if (dtype == DType::kC128) return f(Complex<double>{});
  return visit_real(dtype, f);
}

}  // namespace jaxgrad
