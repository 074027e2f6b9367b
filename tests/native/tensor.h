// Arrays with guard bytes, holding small integers so that every sum and product is exact.
#pragma once

#include <bit>
#include <cmath>
#include <complex>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "xla_ffi/plan/call.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace jaxgrad::fuzz {

using Shape = std::vector<int64_t>;
using Number = std::complex<double>;
using Random = std::mt19937_64;

inline int64_t size_of(const Shape& shape) {
  int64_t size = 1;
  for (int64_t n : shape) size *= n;
  return size;
}

struct Type {
  DType dtype;
  int bytes;

  Type real() const { return {real_type(dtype), bytes / components(dtype)}; }
  // Twice the relative error of one rounding.
  double epsilon() const {
    const DType type = real_type(dtype);
    if (!is_inexact(type)) return 0;
    return std::ldexp(1, type == DType::kBF16  ? -7
                         : type == DType::kF16 ? -10
                         : type == DType::kF32 ? -23
                                               : -52);
  }
};

class Tensor {
 public:
  // Whether new tensors start a cache line, as XLA's buffers do.
  static inline bool start_lines = false;

  // It starts out as NaNs. Unless it starts a line, it is aligned to its components and no further.
  Tensor(Type type, Shape shape, int alignment = 0)
      : type(type),
        shape(std::move(shape)),
        bytes_(size_of(this->shape) * type.bytes),
        storage_(kLineBytes + bytes_ + 2 * kGuardBytes, kPoison),
        lead_(kGuardBytes + (start_lines
                                 ? -reinterpret_cast<uintptr_t>(storage_.data()) % kLineBytes
                             : alignment ? alignment
                                         : type.real().bytes)) {
    ASAN_POISON_MEMORY_REGION(storage_.data(), lead_);
    ASAN_POISON_MEMORY_REGION(data() + bytes_, storage_.size() - lead_ - bytes_);
  }
  Tensor(Tensor&&) = default;
  ~Tensor() { ASAN_UNPOISON_MEMORY_REGION(storage_.data(), storage_.size()); }

  const Type type;
  const Shape shape;

  int64_t size() const { return bytes_ / type.bytes; }
  uint8_t* data() const { return const_cast<uint8_t*>(storage_.data()) + lead_; }
  Array array() const { return {type.dtype, type.bytes, shape, data()}; }
  std::vector<uint8_t> contents() const { return {data(), data() + bytes_}; }
  void poison() { std::memset(data(), kPoison, bytes_); }

  // Masked stores are out of the sanitizer's sight, so the guards are read as well.
  __attribute__((no_sanitize("address"))) bool guards_intact() const {
    const volatile uint8_t* start = data();
    for (int64_t i = 1; i <= kGuardBytes; ++i) {
      if (start[-i] != kPoison || start[bytes_ + i - 1] != kPoison) return false;
    }
    return true;
  }

  // Integers from -4 to 4, or any bytes but the poison for a type that is only moved.
  Tensor&& filled(Random& random) && {
    const int64_t count = is_inexact(type.dtype) ? size() * components(type.dtype) : bytes_;
    for (int64_t i = 0, bits = 0; i < count; ++i, bits >>= 8) {
      if (i % 7 == 0) bits = static_cast<int64_t>(random() >> 8);
      is_inexact(type.dtype) ? set_component(i, (bits & 255) % 9 - 4)
                             : void(data()[i] = bits & 127);
    }
    return std::move(*this);
  }

  // By a power of two that keeps its real elements normal.
  void scale(float factor) {
    for (int64_t i = 0; i < size(); ++i) set_component(i, component(i) * factor);
  }

  Number operator[](int64_t i) const {
    return is_complex(type.dtype) ? Number(component(2 * i), component(2 * i + 1)) : component(i);
  }

  template <typename T>
  void set(int64_t i, T value) {
    std::memcpy(data() + i * sizeof(T), &value, sizeof(T));
  }

 private:
  static constexpr int64_t kGuardBytes = 128;
  static constexpr uint8_t kPoison = 0xff;

  template <typename T>
  T get(int64_t i) const {
    T value;
    std::memcpy(&value, data() + i * sizeof(T), sizeof(T));
    return value;
  }

  double component(int64_t i) const {
    switch (real_type(type.dtype)) {
      case DType::kF64:
        return get<double>(i);
      case DType::kF32:
        return get<float>(i);
      case DType::kS32:
        return get<int32_t>(i);
      case DType::kS64:
        return get<int64_t>(i);
      case DType::kBF16:
        return std::bit_cast<float>(uint32_t{get<uint16_t>(i)} << 16);
      default:
        const int bits = get<uint16_t>(i), exponent = bits >> 10 & 31, fraction = bits & 1023;
        const double size = exponent == 31 ? NAN
                                           : std::ldexp(fraction + (exponent ? 1024 : 0),
                                                        std::max(exponent, 1) - 25);
        return bits >> 15 ? -size : size;
    }
  }

  void set_component(int64_t i, float small) {
    const auto bits = std::bit_cast<uint32_t>(small);
    switch (real_type(type.dtype)) {
      case DType::kF64:
        return set<double>(i, small);
      case DType::kF32:
        return set(i, bits);
      case DType::kBF16:
        return set<uint16_t>(i, bits >> 16);
      default:
        return set<uint16_t>(
            i, small ? (bits >> 16 & 0x8000) | ((bits >> 13) - (112 << 10)) % 0x8000 : 0);
    }
  }

  static constexpr int64_t kLineBytes = 64;

  const int64_t bytes_;
  std::vector<uint8_t> storage_;
  const int64_t lead_;
};

}  // namespace jaxgrad::fuzz
