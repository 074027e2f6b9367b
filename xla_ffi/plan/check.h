// The checks that the planners share. Each throws std::invalid_argument.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "xla_ffi/plan/call.h"

namespace jaxgrad {

inline std::string to_text(std::string_view text) { return std::string(text); }
inline std::string to_text(int64_t number) { return std::to_string(number); }
inline std::string to_text(Ints numbers) {
  std::string text;
  for (int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "(" + text + ")";
}

// The message is put together only on failure.
template <typename... Parts>
void require(bool holds, const Parts&... message) {
  if (!holds) [[unlikely]] {
    throw std::invalid_argument((to_text(message) + ...));
  }
}

inline void require_arity(const Call& call, size_t operands, size_t results) {
  require(call.operands.size() == operands && call.results.size() == results, "expected ", operands,
          " operands and ", results, " results, got ", call.operands.size(), " and ",
          call.results.size());
}

// No kernel works in place: its threads would read what others have overwritten.
inline void require_apart(std::span<const Array> operands, std::span<const Array> results) {
  const auto overlap = [](const Array& a, const Array& b) {
    const auto first = reinterpret_cast<uintptr_t>(a.data),
               second = reinterpret_cast<uintptr_t>(b.data);
    return std::max(first, second) < std::min(first + a.bytes(), second + b.bytes());
  };
  for (size_t i = 0; i < results.size(); ++i) {
    for (size_t j = 0; j < operands.size(); ++j)
      require(!overlap(results[i], operands[j]), "result ", i, " must not alias operand ", j);
    for (size_t j = 0; j < i; ++j)
      require(!overlap(results[i], results[j]), "result ", i, " must not alias result ", j);
  }
}

inline void require_real(const Array& array, std::string_view name) {
  require(is_inexact(array.dtype) && !is_complex(array.dtype), name,
          " must be float16, bfloat16, float32 or float64");
}

// An operand and a result of one rank, in one dtype of whole bytes.
inline void require_alike(const Array& operand, const Array& result) {
  require(operand.item_bytes > 0, "the operand's dtype must be of whole bytes");
  require(operand.dtype == result.dtype && operand.item_bytes == result.item_bytes,
          "the operand and the result must have the same dtype");
  require(operand.rank() == result.rank(), "the operand ", operand.dims, " and the result ",
          result.dims, " must have the same rank");
}

inline void require_inexact(const Array& array, std::string_view name) {
  require(is_inexact(array.dtype), name,
          " must be float16, bfloat16, float32, float64, complex64 or complex128");
}

inline void require_shape(const Array& array, Ints dims, std::string_view name) {
  require(std::ranges::equal(array.dims, dims), name, " must have the shape ", dims, ", got ",
          array.dims);
}

inline Typed typed(const Array& array, Ints dims, std::string_view name) {
  require(array.dtype <= DType::kF32, name, " must be float16, bfloat16 or float32");
  require_shape(array, dims, name);
  return {array.dtype, array.data, true};
}

inline float* floats(const Array& array, Ints dims, std::string_view name) {
  require(array.dtype == DType::kF32, name, " must be float32");
  require_shape(array, dims, name);
  return static_cast<float*>(array.data);
}

// The shapes may differ only in axes [begin, end).
inline void require_same_outside(const Array& operand, const Array& result, int begin, int end) {
  for (int i = 0; i < operand.rank(); ++i) {
    require(operand.dims[i] == result.dims[i] || (begin <= i && i < end), "the operand ",
            operand.dims, " and the result ", result.dims, " must agree on axis ", i);
  }
}

inline void require_broadcasts(const Array& small, const Array& full, std::string_view name) {
  bool fits = small.rank() == full.rank();
  for (int i = 0; fits && i < full.rank(); ++i) {
    fits = small.dims[i] == 1 || small.dims[i] == full.dims[i];
  }
  require(fits, name, " ", small.dims, " must have the rank of ", full.dims,
          " and broadcast to it");
}

// Whether there is anything to write.
inline bool has_work(const Array& operand, const Array& result) {
  if (result.size() == 0) return false;
  require(operand.size() > 0, "the operand ", operand.dims, " is empty but the result ",
          result.dims, " is not");
  return true;
}

inline int64_t scalar(Ints attribute, std::string_view name) {
  require(attribute.size() == 1, name, " must hold one number, got ", attribute);
  return attribute[0];
}

inline bool flag(int64_t value, std::string_view name) {
  require(value == 0 || value == 1, name, " must be 0 or 1, got ", value);
  return value;
}

inline void require_axes(Ints axes, int rank, std::string_view name) {
  for (int64_t axis : axes) {
    require(0 <= axis && axis < rank && std::count(axes.begin(), axes.end(), axis) == 1, name,
            " must be distinct and in [0, ", rank, "), got ", axes);
  }
}

inline bool contains(Ints axes, int64_t axis) {
  return std::find(axes.begin(), axes.end(), axis) != axes.end();
}

// The last result, which must be bytes.
inline Scratch scratch_of(const Call& call) {
  const Array& scratch = call.results.back();
  require(scratch.item_bytes == 1, "the scratch result must be uint8");
  const bool aligned = reinterpret_cast<uintptr_t>(scratch.data) % 16 == 0;
  return {scratch.data, aligned ? scratch.bytes() : 0};
}

}  // namespace jaxgrad
