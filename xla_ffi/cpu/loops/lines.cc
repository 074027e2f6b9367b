#include "xla_ffi/cpu/loops/lines.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

template <typename F>
void visit_typed(const Typed& array, const F& f) {
  if (array.dtype == DType::kF16) return f(static_cast<Float16*>(array.data));
  if (array.dtype == DType::kBF16) return f(static_cast<BFloat16*>(array.data));
  f(static_cast<float*>(array.data));
}

using Booleans = Raw<kLanes<float>>;

Floats from_booleans(Booleans bytes) {
#if defined(__AVX512BW__)  // By hand, since GCC 12 widens bytes one by one.
  const auto words = as<Words>(_mm512_maskz_cvtepu8_epi32(0xffff, as<__m128i>(bytes)));
#elif defined(__AVX2__)
  const auto words = as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(as<int64_t>(bytes))));
#else
  const auto words = __builtin_convertvector(bytes, Words);
#endif
  return words != 0 ? splat(1) : Floats{};
}

template <typename T>
Floats read(const T* from, AllLanes) {
  return load(from);
}
template <typename T>
Floats read(const T* from, int64_t lanes) {
  return load(from, lanes);
}
Floats read(const uint8_t* from, AllLanes) { return from_booleans(load_raw<kLanes<float>>(from)); }
Floats read(const uint8_t* from, int64_t lanes) {
  return from_booleans(load_bytes<kLanes<float>>(from, lanes));
}

}  // namespace

void widen(const Typed& from, const Extent& extent, const Lines& to, float factor) {
  const auto copy = [extent, to, factor](const auto* data) {
    for (int64_t row = 0; row < extent.rows; ++row) {
      const auto* source = data + extent.offset + row * extent.pitch;
      float* line = to[row];
      for_vectors(0, extent.width, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
        store(line + i, read(source + i, lanes) * factor);
      });
    }
  };
  if (from.dtype == DType::kOther) return copy(static_cast<const uint8_t*>(from.data));
  visit_typed(from, copy);
}

void narrow(const Lines& from, const Typed& to, const Extent& extent) {
  visit_typed(to, [from, extent]<typename T>(T* data) {
    for (int64_t row = 0; row < extent.rows; ++row) {
      T* line = data + extent.offset + row * extent.pitch;
      for (int64_t i = 0; i < extent.width; i += kLanes<float>) {
        Floats v = load(from[row] + i);
        // Rounding could carry out of a NaN that came from float32, and make it a zero.
        if constexpr (std::is_same_v<T, BFloat16>)
          v = v == v ? v : splat(std::numeric_limits<float>::quiet_NaN());
        store(line + i, v, extent.width - i);
      }
    }
  });
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
