#include "xla_ffi/cpu/loops/lines.h"

#include "xla_ffi/cpu/simd/transpose.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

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

using JAXGRAD_ISA::get;
Floats get(const uint8_t* from, AllLanes) { return from_booleans(load_raw<kLanes<float>>(from)); }
Floats get(const uint8_t* from, int64_t lanes) {
  return from_booleans(load_bytes<kLanes<float>>(from, lanes));
}

}  // namespace

void widen(const Typed& from, const Extent& extent, const Lines& to, float factor) {
  const auto copy = [extent, to, factor](const auto* data) {
    for (int64_t row = 0; row < extent.rows; ++row) {
      const auto* source = data + extent.offset + row * extent.pitch;
      float* line = to[row];
      for_vectors(0, extent.width, [&](int64_t i, auto lanes) JAXGRAD_INLINE {
        store(line + i, get(source + i, lanes) * factor);
      });
    }
  };
  if (from.dtype == DType::kOther) return copy(static_cast<const uint8_t*>(from.data));
  visit_typed(from, copy);
}

void turn(const Lines& from, int64_t rows, int64_t width, const Lines& to) {
  for (int64_t row = 0; row < rows; row += kLanes<float>) {
    for (int64_t column = 0; column < width; column += kLanes<float>) {
      Floats square[kLanes<float>];
      unrolled<kLanes<float>>([&](auto i) JAXGRAD_INLINE {
        square[i] = load(from[std::min<int64_t>(row + i, rows - 1)] + column);
      });
      transpose<float>(square);
      unrolled<kLanes<float>>([&](auto i)
                                  JAXGRAD_INLINE { store(to[column + i] + row, square[i]); });
    }
  }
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
