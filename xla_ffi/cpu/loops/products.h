// The one inner loop of convolution, attention and matrix products:
//
//   sums[row] += x[row + term] * factors[term], over all terms.
//
// In a convolution, rows are positions, terms are taps and the factors are the filter. For the
// filter's gradient, rows are taps, terms are positions and the factors are y.
#pragma once

#include "xla_ffi/cpu/loops/prefetcher.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

// Offsets in elements: one into x, and one into the sums or the factors.
struct Link {
  int32_t x, other;
};

// Links at equal distances.
struct Progression {
  int64_t count;
  Link step;
};

// All sums of a first link and one of each progression, the outermost first.
struct Lattice {
  Link first;
  Progression along[4];
};

// What x has for each term.
enum class Operand {
  kVectors,  // A vector for each of a sum's.
  kNumber,   // One number for all of them.
  kPair,     // Two bfloat16 in place of that, as each lane of the factors has.
};

// Whether the processor gains from taking this dtype in pairs.
bool multiplies_pairs(DType dtype);

// Gives each float of a stage the bfloat16 of itself and of the float `distance` further on. Two
// terms that far apart are then one.
void pair_up(float* stage, int64_t size, int64_t distance);

template <typename R>
struct Products {
  const R *x, *factors;
  R* sums;
  Lattice rows, terms;
  int width;  // The vectors of each sum and of each factor.
  Operand operand;
  bool starts;   // Whether the sums hold nothing yet.
  Link* tables;  // Room for a link for each row and each term.
  Prefetcher* ahead;
};

template <typename R>
void add_products(const Products<R>& products);

// The same for a number of plain matrices. Pitches count vectors.
struct Matrices {
  struct Side {
    int64_t count, x_step;
  };
  static constexpr int64_t kMostRows = 256;

  int64_t count;
  const Floats *x, *factors;
  Floats* sums;
  int64_t x_pitch, factor_pitch, sum_pitch;
  Side rows, terms;
  int width;
  bool starts;
  Prefetcher* ahead;
};

void add_products(const Matrices& matrices);

// The same for one matrix of any width. Steps count floats, and the sums are aligned.
struct MatrixProduct {
  const float *x, *factors;
  float* sums;
  Progression rows, terms;  // At most `Matrices::kMostRows` rows, and at least one term.
  int64_t width;
  bool starts;
  Prefetcher* ahead;
  Operand operand = Operand::kNumber;
};

void add_products(const MatrixProduct& product);

// This many multiply-adds take about as long as moving a byte.
inline constexpr int64_t kProductsPerByte = 4;

#if defined(__AVX512BW__) || defined(__aarch64__)
inline constexpr int kRegistersForSums = 27;
#else
inline constexpr int kRegistersForSums = 12;
#endif
// The vectors in a row of sums, such that six rows fit in the registers.
inline constexpr int kPanelWidth = kRegistersForSums / 6;

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
