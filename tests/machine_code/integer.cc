// Instructions on integers, bits and predicates. Each comment has the operands as they are listed.
#include <algorithm>

#include "tests/machine_code/step.h"

namespace jaxgrad::machine_code {
namespace {

using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

const auto plus = [](auto... terms) { return (terms + ...); };

// With .X, the predicate at `i` is a carry in.
Lanes<u32> carry_in(const Step& s, int i) { return s.has("X") ? s.flag(i) : Lanes<u32>{}; }

void set_sum(Step& s, const Lanes<u64>& sums) {
  s.set(0, each_lane([](u64 sum) -> u32 { return sum; }, sums));
  u64 least = 0;
  for (const Operand& carry : s.instruction.carries) {
    least += u64{1} << 32;
    s.set_mask(carry, mask_of(each_lane([=](u64 sum) { return sum >= least; }, sums)));
  }
}

// d, a, b, c
void add(Step& s) {
  set_sum(s,
          each_lane(plus, s.addend(1), s.addend(2), s.addend(3), carry_in(s, 4), carry_in(s, 5)));
}

// d, a, b, c: a * b + c. With .WIDE or .HI, c has 64 bits.
void multiply_add(Step& s) {
  const auto a = s.integer(1), b = s.integer(2), carry = carry_in(s, 4);
  if (!s.has("WIDE") && !s.has("HI"))
    return s.set(0, each_lane([](u32 a, u32 b, u32 c, u32 x) { return a * b + c + x; }, a, b,
                              s.integer(3), carry));
  const auto products = s.has("U32")
                            ? each_lane([](u64 a, u64 b) { return a * b; }, a, b)
                            : each_lane([](i32 a, i32 b) -> u64 { return i64{a} * b; }, a, b);
  const auto sums = each_lane(plus, products, s.wide_integer(3), carry);
  s.has("WIDE") ? s.set(0, sums)
                : s.set(0, each_lane([](u64 sum) -> u32 { return sum >> 32; }, sums));
  for (const Operand& out : s.instruction.carries)
    s.set_mask(out, mask_of(each_lane(std::less{}, sums, products)));
}

// d, a, b, shift: (a << shift) + b. With .HI it is the upper word, and a's own comes before the
// shift.
void shift_and_add(Step& s) {
  const bool has_upper = s.has("HI") && !s.has("SX32");
  const int at = has_upper ? 4 : 3, shift = s[at].value, dropped = s.has("HI") ? 32 : 0;
  const auto upper =
      has_upper ? s.bits(3) : each_lane([](i32 a) -> u32 { return a >> 31; }, s.bits(1));
  const auto shifted =
      each_lane([=](u64 low, u64 high) -> u32 { return (high << 32 | low) << shift >> dropped; },
                s.bits(1), upper);
  set_sum(s, each_lane(plus, Step::as_addend(shifted, s[1]), s.addend(2), carry_in(s, at + 1)));
}

// d, low, shift, high: one word of the shifted pair.
void funnel_shift(Step& s) {
  const u32 most = s.has("U64") || s.has("S64") ? 64 : 32, dropped = s.has("HI") ? 32 : 0;
  const bool left = s.has("L"), wraps = s.has("W"), is_signed = s.has("S32") || s.has("S64");
  const auto shifted = [=](u64 low, u32 by, u64 high) -> u32 {
    const u64 pair = high << 32 | low;
    by = wraps ? by % most : std::min(by, most);
    if (!left && is_signed) return static_cast<i64>(pair) >> std::min(by, 63u) >> dropped;
    return by > 63 ? 0 : (left ? pair << by : pair >> by) >> dropped;
  };
  s.set(0, each_lane(shifted, s.integer(1), s.integer(2), s.integer(3)));
}

// Bit 4a + 2b + c of the table is the result for those bits.
u32 look_up(u32 table, u32 a, u32 b, u32 c) {
  u32 bits = 0;
  for (int i = 0; i < 8; ++i)
    bits |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return bits;
}

// perhaps p, then d, a, b, c, table, q. p is whether d is not zero, or q.
void logic(Step& s) {
  const int d = s[0].is_predicate();
  const auto bits =
      each_lane(look_up, s.bits(d + 4), s.integer(d + 1), s.integer(d + 2), s.integer(d + 3));
  if (d) s.set_mask(s[0], mask_of(bits) | s.mask(6));
  s.set(d, bits);
}

// p, q, a, b, c, p's table, q's table
void predicate_logic(Step& s) {
  const Mask a = s.mask(2), b = s.mask(3), c = s.mask(4);
  for (int i : {0, 1}) s.set_mask(s[i], look_up(s[5 + i].value, a, b, c));
}

// d, low, selectors, high: a nibble picks each byte of d, or with its top bit that byte's sign.
void permute_bytes(Step& s) {
  const auto permuted = [](u64 low, u32 selectors, u64 high) {
    u32 word = 0;
    for (int i = 0; i < 4; ++i, selectors >>= 4) {
      const int8_t byte = (high << 32 | low) >> 8 * (selectors & 7);
      word |= u32{static_cast<uint8_t>(selectors & 8 ? byte >> 7 : byte)} << 8 * i;
    }
    return word;
  };
  s.set(0, each_lane(permuted, s.integer(1), s.integer(2), s.integer(3)));
}

// Signed numbers compare as unsigned ones do once this is flipped.
u32 sign_bit(const Step& s) { return s.has("U32") ? 0 : 1u << 31; }

// The lesser where the last operand holds, and otherwise the greater.
Lanes<u32> extreme(const Step& s, const Lanes<u32>& a, const Lanes<u32>& b) {
  const auto pick = [sign = sign_bit(s), rectifies = s.has("RELU")](u32 a, u32 b, u32 least) {
    const u32 picked = ((a ^ sign) < (b ^ sign)) == least ? a : b;
    return rectifies && picked >> 31 ? 0 : picked;
  };
  return each_lane(pick, a, b, s.flag(s.count() - 1));
}

// p, q, a, b, r. With .EX these are upper words, and one more predicate settles their ties.
void compare(Step& s) {
  const auto a = s.integer(2), b = s.integer(3);
  const Mask equal = mask_of(each_lane(std::equal_to{}, a, b));
  const Mask less = mask_of(
      each_lane([sign = sign_bit(s)](u32 a, u32 b) { return (a ^ sign) < (b ^ sign); }, a, b));
  Mask holds = s.has("EX")                                 ? equal & s.mask(5)
               : s.has("LE") || s.has("GE") || s.has("EQ") ? equal
                                                           : 0;
  if (s.has("LT") || s.has("LE") || s.has("NE")) holds |= less;
  if (s.has("GT") || s.has("GE") || s.has("NE")) holds |= ~(less | equal);
  s.set_outcome(holds, 4);
}

// d, PR, a, which: a, with those bits taken from the predicates.
void predicates_to_register(Step& s) {
  Lanes<u32> words = s.integer(2);
  for_lanes_in(s[3].value & ((1 << kTrue) - 1), [&](int p) {
    const auto with_bit = [p, set = s.mask({.number = p})](u32 word, u32 lane) {
      return (word & ~(1u << p)) | (set >> lane & 1) << p;
    };
    words = each_lane(with_bit, words, kLaneNumbers);
  });
  s.set(0, words);
}

// PR, a, which
void register_to_predicates(Step& s) {
  for_lanes_in(s[2].value & ((1 << kTrue) - 1), [&](int p) {
    s.set_mask({.number = p},
               mask_of(each_lane([p](u32 word) { return word >> p & 1; }, s.bits(1))));
  });
}

}  // namespace

const Actions kIntegerActions = {
    {"IADD3", add},
    {"IMAD", multiply_add},
    {"LEA", shift_and_add},
    {"SHF", funnel_shift},
    {"LOP3", logic},
    {"PLOP3", predicate_logic},
    {"PRMT", permute_bytes},
    {"ISETP", compare},
    {"P2R", predicates_to_register},
    {"R2P", register_to_predicates},
    {"VIADD", [](Step& s) { s.set(0, each_lane(plus, s.integer(1), s.integer(2))); }},
    {"VIMNMX", [](Step& s) { s.set(0, extreme(s, s.integer(1), s.integer(2))); }},
    {"VIMNMX3",
     [](Step& s) { s.set(0, extreme(s, extreme(s, s.integer(1), s.integer(2)), s.integer(3))); }},
    {"VIADDMNMX",
     [](Step& s) {
       s.set(0, extreme(s, each_lane(plus, s.integer(1), s.integer(2)), s.integer(3)));
     }},
    {"IABS",
     [](Step& s) { s.set(0, each_lane([](u32 a) { return a >> 31 ? -a : a; }, s.integer(1))); }},
    {"POPC", [](Step& s) { s.set(0, each_lane(std::popcount<u32>, s.integer(1))); }},
    {"SEL",
     [](Step& s) {
       s.set(0, each_lane([](u32 a, u32 b, u32 p) { return p ? a : b; }, s.integer(1), s.integer(2),
                          s.flag(3)));
     }},
};

}  // namespace jaxgrad::machine_code
